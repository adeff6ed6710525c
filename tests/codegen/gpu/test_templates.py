"""Each template, in each float type and size class. This is the file to run under a sanitizer."""

import pytest

from preheat.compiler.schedule import schedule
from tests.support.layers import FLOATS, LAYERS
from tests.support.models import assert_close, reference
from tests.support.oracle import run_oracle
from tests.support.templates import ROUNDING, check
from tests.support.tuning import EXHAUSTIVE, session_with


@pytest.mark.parametrize("name", LAYERS)
def test_oracle_matches_onnx_runtime(name):
    model = LAYERS[name].model()
    for feeds in LAYERS[name].calls():
        assert_close(run_oracle(model, feeds), reference(model, feeds), ROUNDING["float32"])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LAYERS)
def test_kernels_match_oracle(cuda, name, dtype):
    check(name, dtype, ROUNDING[dtype])


@pytest.mark.parametrize(
    "name", ["dense", "batched-matmul", "conv", "sliced-conv", "stem-conv", "attention"]
)
def test_tf32_kernels_match_oracle(cuda, tf32_at_any_size, name):
    check(name, "float32", ROUNDING["tf32"], use_tf32=True)


@pytest.mark.parametrize("name", ["pointwise", "embedding", "long-softmax", "column-mean", "pool"])
def test_every_candidate_of_a_search_passes_its_check(cuda, name):
    model = LAYERS[name].model("float16")
    feeds = max(LAYERS[name].calls("float16"), key=lambda call: sum(x.size for x in call.values()))
    session = session_with(EXHAUSTIVE, cuda, model)
    session._backend.observe = (tasks := []).append
    assert_close(session.run(None, feeds), run_oracle(model, feeds), ROUNDING["float16"])
    assert max(len(task.outcome.seconds) for task in tasks) > 2
    assert not any(task.outcome.rejected for task in tasks)


@pytest.mark.parametrize("name", ["pointwise", "embedding", "long-softmax", "conv", "attention"])
def test_64_bit_offsets_match_oracle(cuda, name, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    check(name, "float32", ROUNDING["float32"])
