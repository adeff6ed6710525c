"""Choosing an execution provider, and its options."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from preheat import InferenceSession, errors, get_available_providers
from preheat.engine import GpuBackend
from preheat.runtime import gpu as gpu_runtime
from tests.support.models import CPU, CUDA, parse_model

TENSORRT = "TensorrtExecutionProvider"
NEGATE = parse_model("negate (float[n] x) => (float[n] y) { y = Neg(x) }")


@pytest.fixture
def no_driver(monkeypatch):
    def fail(ordinal):
        raise errors.EPFail(f"Device {ordinal} has no driver.")

    monkeypatch.setattr(gpu_runtime.discovery, "open_driver", fail)
    monkeypatch.setattr(gpu_runtime, "open_gpu", fail)


@pytest.fixture
def tf32_choices(cuda, monkeypatch):
    """Whether each plan was compiled with TF32."""
    choices, load = [], GpuBackend.load

    def spy(backend, compiled):
        choices.append(backend.options.use_tf32)
        return load(backend, compiled)

    monkeypatch.setattr(GpuBackend, "load", spy)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    return choices


@pytest.mark.parametrize(
    ("providers", "expected"),
    [
        (None, [CPU]),
        ([], [CPU]),
        ([CPU, CUDA], [CPU]),
        ([CUDA], [CUDA, CPU]),
        ([TENSORRT, CUDA, CPU], [TENSORRT, CUDA, CPU]),
        ([TENSORRT], [TENSORRT, CPU]),
        ((CUDA, CUDA, CPU), [CUDA, CPU]),
        ([(CUDA, {"device_id": 0}), (CPU, {})], [CUDA, CPU]),
    ],
)
def test_the_first_provider_runs_the_model(cuda, providers, expected):
    session = InferenceSession(NEGATE, providers=providers)
    assert session.get_providers() == expected
    assert_array_equal(session.run(None, {"x": np.float32([1, -2])}), [[-1, 2]])


def test_cuda_is_available_where_it_starts(cuda):
    assert get_available_providers() == [CUDA, TENSORRT, CPU]


def test_cuda_is_not_available_where_it_cannot_start(no_driver):
    assert get_available_providers() == [CPU]


def test_cuda_alone_fails_with_the_reason(no_driver):
    with pytest.raises(errors.EPFail, match=f"{CUDA} cannot start. Device 0 has no driver"):
        InferenceSession(NEGATE, providers=[CUDA])


def test_cuda_with_the_cpu_warns_once_with_the_reason(no_driver):
    with pytest.warns(UserWarning, match="Device 0 has no driver") as caught:
        session = InferenceSession(NEGATE, providers=[CUDA, CPU])
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_providers() == [CPU]


def test_cuda_cannot_start_without_triton(fake_driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(errors.EPFail, match="Triton is not installed"):
        InferenceSession(NEGATE, providers=[CUDA])


@pytest.mark.parametrize("options", [{}, {"cudnn_conv_algo_search": "EXHAUSTIVE"}])
def test_without_triton_the_cpu_takes_over_with_one_warning(fake_driver, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="Triton is not installed") as caught:
        session = InferenceSession(NEGATE, providers=[(CUDA, options), CPU])
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_providers() == [CPU]
    assert_array_equal(session.run(None, {"x": np.float32([1, -2])}), [[-1, 2]])


def test_the_cpu_takes_over_with_its_stored_plan_under_never(fake_driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for mode in ("wait", "never"):
        monkeypatch.setenv("PREHEAT_COMPILE", mode)
        with pytest.warns(UserWarning, match="Triton is not installed"):
            assert InferenceSession(NEGATE, providers=[CUDA, CPU]).get_providers() == [CPU]


def test_an_unknown_provider_warns_and_is_passed_over():
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = InferenceSession(NEGATE, providers=["CoreMLExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [(CUDA, {"device_id": 3})]},
        {"providers": [CUDA], "provider_options": [{"device_id": "3"}]},
    ],
)
def test_device_id_picks_the_device(no_driver, arguments):
    with pytest.raises(errors.EPFail, match="Device 3"):
        InferenceSession(NEGATE, **arguments)


def test_tf32_is_on_unless_turned_off(tf32_choices):
    InferenceSession(NEGATE, providers=[CUDA])
    for value in (1, "True", 0, "0", False):
        InferenceSession(NEGATE, providers=[(CUDA, {"use_tf32": value})])
    assert tf32_choices == [True, True, True, False, False, False]


def test_the_environment_overrides_tf32(tf32_choices, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    InferenceSession(NEGATE, providers=[(CUDA, {"use_tf32": 1})])
    assert tf32_choices == [False]


def test_options_that_only_tune_onnxruntime_are_accepted(cuda):
    options = {"cudnn_conv_algo_search": "HEURISTIC", "prefer_nhwc": 1, "gpu_mem_limit": 2**64 - 1}
    assert InferenceSession(NEGATE, providers=[(CUDA, options)]).get_providers()[0] == CUDA


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("device_id", -1),
        ("device_id", "first"),
        ("use_tf32", "maybe"),
        ("gpu_external_alloc", "140000000"),
        ("gpu_mem_limit", "2GB"),
        ("gpu_external_alloc", 140000000),
        ("arena_extend_strategy", "kDouble"),
        ("cudnn_conv_algo_search", "FAST"),
        ("tunable_op_max_tuning_duration_ms", -5),
        ("use_tf23", 0),
    ],
)
def test_a_bad_option_raises_even_with_a_fallback(no_driver, key, value):
    with pytest.raises(errors.InvalidArgument, match=key):
        InferenceSession(NEGATE, providers=[(CUDA, {key: value}), CPU])


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": CPU},
        {"providers": [(CPU, "fast")]},
        {"providers": [CPU], "provider_options": [{}, {}]},
        {"providers": [(CPU, {})], "provider_options": [{}]},
    ],
)
def test_malformed_provider_lists_are_refused(arguments):
    with pytest.raises(errors.InvalidArgument, match="provider"):
        InferenceSession(NEGATE, **arguments)
