"""No intermediate of an address overflows, at the sizes that real tensors have."""

import numpy as np
import pytest

from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.dims import algebra
from preheat.plan import CPU_TARGETS
from tests.support.models import CPU, noise, open_session, parse_model, plan_for, run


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
def test_a_guard_sends_larger_sizes_to_a_wider_variant(builds):
    model = transposed_and_flattened("1, 3, h, w")
    small, large = noise(1, 3, 8, 8), noise(1, 3, 224, 224)
    plan = pipeline.plan_by_rule(lower(read_model(model), {"x": small}), CPU_TARGETS["avx2"])
    assert plan.signature.bind({"x": small})
    assert plan.signature.bind({"x": large}) is None
    session = open_session(model, CPU)
    for x in (small, large, small):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected(x))
    assert len(builds) <= 2
