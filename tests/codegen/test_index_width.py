"""No intermediate of an address overflows, at the sizes that real tensors have."""

import re

import numpy as np
import pytest

from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.schedule import schedule
from preheat.dims import algebra
from preheat.engine import Backend
from preheat.plan import CPU_TARGETS
from tests.support.layers import LAYERS
from tests.support.models import CPU, CUDA, noise, open_session, parse_model, plan_for, run


def transposed_and_flattened(shape):
    return parse_model(f"""g (float[{shape}] x) => (float[a, b] y) {{
        t = Transpose<perm = [0, 2, 3, 1]>(x)  y = Flatten(t)
    }}""")


def expected(x):
    return x.transpose(0, 2, 3, 1).reshape(len(x), -1)


@pytest.fixture
def cancelling_terms(monkeypatch):
    """Lets the simplifier write an address as the difference of two huge terms."""
    caches = algebra.recombine, algebra._substitute
    monkeypatch.setattr(algebra, "_MOST_GROWTH", float("inf"))
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@pytest.mark.parametrize("shape", ["1, 3, 224, 224", "n, 3, h, w"])
def test_an_image_is_transposed_and_flattened(provider, shape):
    x = noise(1, 3, 224, 224)
    (y,) = run(transposed_and_flattened(shape), {"x": x}, provider)
    np.testing.assert_array_equal(y, expected(x))


def test_a_plain_view_keeps_32_bit_offsets():
    (kernel,) = plan_for(transposed_and_flattened("1, 3, 224, 224")).kernels
    assert "int64" not in kernel.source


@pytest.mark.usefixtures("cancelling_terms")
def test_a_kernel_whose_terms_would_overflow_is_widened(provider):
    model, x = transposed_and_flattened("1, 3, 224, 224"), noise(1, 3, 224, 224)
    assert "int64" in plan_for(model).kernels[0].source
    np.testing.assert_array_equal(run(model, {"x": x}, provider)[0], expected(x))


@pytest.mark.usefixtures("cancelling_terms")
def test_a_guard_sends_larger_sizes_to_a_wider_variant(builds, monkeypatch):
    monkeypatch.setattr(Backend, "needs_example", True)  # Guessed sizes may be wide already.
    model = transposed_and_flattened("1, 3, h, w")
    small, large = noise(1, 3, 8, 8), noise(1, 3, 224, 224)
    plan = pipeline.plan_by_rule(lower(read_model(model), {"x": small}), CPU_TARGETS["avx2"])
    assert plan.signature.bind({"x": small})
    assert plan.signature.bind({"x": large}) is None
    session = open_session(model, CPU)
    for x in (small, large, small):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected(x))
    assert len(builds) == 2


def narrow_counters(source):
    """Triton's interpreter counts in Python's integers, so only the source shows these."""
    body = source.rpartition("@triton.jit")[2]
    counters = re.findall(r"for (\w+) in range\(", body)
    return [x for x in counters if re.search(rf"\b{x} \*|\* {x}\b", body)]


@pytest.mark.parametrize("name", LAYERS)
def test_a_wide_kernel_never_multiplies_a_32_bit_counter(name, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    for kernel in plan_for(LAYERS[name].model()).kernels:
        assert not narrow_counters(kernel.source)


HUGE_MATMUL = "g (float16[16, 40000] x, float16[40000, 65536] w) => (float16[16, 65536] y)"
HUGE_MATMUL = parse_model(HUGE_MATMUL + "{ y = MatMul(x, w) }")


def test_a_static_k_loop_over_a_huge_matrix_steps_in_64_bits():
    (kernel,) = plan_for(HUGE_MATMUL).kernels
    assert "for step in range(" in kernel.source
    assert not narrow_counters(kernel.source)


@pytest.mark.gpu
def test_a_matmul_reads_past_element_2_to_the_31():
    x, w = np.zeros((16, 40000), np.float16), np.zeros((40000, 65536), np.float16)
    x[:, -1], w[-1] = 1, np.arange(65536) % 1000
    (y,) = run(HUGE_MATMUL, {"x": x, "w": w}, CUDA)
    np.testing.assert_array_equal(y, np.broadcast_to(w[-1], y.shape))
