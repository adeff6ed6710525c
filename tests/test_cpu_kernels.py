"""Each CPU template, for each instruction set that this processor runs."""

import pytest

from preheat.compiler.schedule import schedule
from preheat.errors import EPFail, InvalidArgument
from preheat.plan import CPU_TARGETS
from preheat.runtime import cpu
from tests.support.layers import BLOCKED_LAYERS, LAYERS
from tests.support.models import CPU, assert_close, open_session
from tests.support.oracle import run_oracle

ROUNDING = {"float32": 2e-5, "float16": 8e-3, "bfloat16": 6e-2}
ALL_LAYERS = LAYERS | BLOCKED_LAYERS


@pytest.fixture(params=CPU_TARGETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("PREHEAT_TARGET", request.param)
    try:
        cpu.host_target()
    except (EPFail, InvalidArgument) as error:
        pytest.skip(str(error))


def check(name, dtype):
    model = ALL_LAYERS[name].model(dtype)
    session = open_session(model, CPU)
    for feeds in ALL_LAYERS[name].calls(dtype):
        assert_close(session.run(None, feeds), run_oracle(model, feeds), ROUNDING[dtype])


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_kernels_match_oracle(instruction_set, name):
    check(name, "float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_kernels_match_oracle(name, dtype):
    check(name, dtype)


@pytest.mark.parametrize("name", ["pointwise", "embedding", "long-softmax", "conv", "attention"])
def test_64_bit_offsets_match_oracle(name, monkeypatch):
    monkeypatch.setattr(schedule, "_LARGEST_32_BIT_TENSOR", -1)
    check(name, "float32")
