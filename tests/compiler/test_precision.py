"""A float32 model on request multiplies in half precision, where that is safe."""

import numpy as np
import pytest

from preheat.compiler import ir, pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import GpuTarget
from tests.support.isolated import run_every_size_class
from tests.support.layers import LAYERS
from tests.support.models import assert_close, noise, parse_model
from tests.support.oracle import run_oracle

HALVES = [DType.FLOAT16, DType.BFLOAT16]
ROUNDING = {DType.FLOAT16: 8e-3, DType.BFLOAT16: 6e-2}


def groups_of(model, precision=DType.FLOAT16):
    lowered, options = lower(read_model(model), None), CompileOptions(precision=precision)
    return pipeline.draft_for(lowered, GpuTarget.named("sm_90"), options).schedule.groups


def matmul_types(model, precision=DType.FLOAT16):
    anchors = (group.anchor for group in groups_of(model, precision))
    return [x.inputs[0].dtype for x in anchors if isinstance(x.op, ir.Matmul | ir.Attention)]


def check(model, calls, precision):
    for feeds, outputs in run_every_size_class(model, calls, precision=precision):
        assert_close(outputs, run_oracle(model, feeds), ROUNDING[precision])


@pytest.mark.parametrize("precision", HALVES, ids=str)
@pytest.mark.parametrize("name", ["dense", "stem-conv", "transposed-conv", "masked-attention"])
def test_matmuls_are_rounded_and_the_interface_is_not(cuda, name, precision):
    assert matmul_types(LAYERS[name].model(), precision) == [precision]
    check(LAYERS[name].model(), LAYERS[name].calls()[:1], precision)


@pytest.mark.parametrize("precision", HALVES, ids=str)
@pytest.mark.parametrize("results", ["float[4, 16] y", "float[4, 16] y, float[4, 8] p"])
def test_the_lowest_float_masks_even_a_whole_row_without_nan(cuda, results, precision):
    """When the weights are an output, the attention is not fused."""
    model = parse_model(
        f"""f (float[4, 16] q, float[16, 8] k, float[8, 16] v, bool[4, 8] keep) => ({results}) {{
            mask = Where(keep, zero, lowest)  s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)
            y = MatMul(p, v)
        }}""",
        {"zero": np.float32(0), "lowest": np.finfo(np.float32).min},
    )
    assert set(matmul_types(model, precision)) == {precision}
    feeds = {"q": noise(4, 16, scale=0.2), "k": noise(16, 8), "v": noise(8, 16)}
    check(model, [feeds | {"keep": np.tri(4, 8, -1, bool)}], precision)


def test_a_norm_takes_sums_that_float16_could_not_hold(cuda):
    model = parse_model(
        """f (float[4, 32] x) => (float[4, 32] y) {
            p = MatMul(x, w)  s = Add(p, x)  n = LayerNormalization(s, gain)  y = MatMul(n, v)
        }""",
        {"w": noise(32, 32, scale=300), "v": noise(32, 32), "gain": noise(32)},
    )
    assert matmul_types(model) == [DType.FLOAT16] * 2
    check(model, [{"x": noise(4, 32, scale=300)}], DType.FLOAT16)


@pytest.mark.parametrize(
    ("operand", "scale"),
    [("Exp(x)", 1), ("Mul(x, x)", 1), ("Mul(x, big)", 1), ("Relu(x)", 1e6), ("Relu(x)", 1e-7)],
)
def test_what_could_leave_the_range_of_float16_stays_float32(operand, scale):
    model = parse_model(
        f"f (float[4, 32] x) => (float[4, 32] y) {{ a = {operand}  y = MatMul(a, w) }}",
        {"w": noise(32, 32, scale=scale), "big": np.float32(1e5)},
    )
    assert matmul_types(model) == [DType.FLOAT32]
    assert matmul_types(model, DType.BFLOAT16) == [DType.BFLOAT16]


def test_integers_are_unsafe_as_numbers_but_not_as_indices_or_codes():
    model = parse_model(
        """f (int64[4, 32] counts, int64[4] ids, float[4, 32] x)
            => (float[4, 32] a, float[4, 32] b, float[4, 32] c) {
            numbers = Cast<to=1>(counts)  a = MatMul(numbers, w)
            rows = Gather(w, ids)  b = MatMul(rows, w)
            codes = QuantizeLinear(x, step)  real = DequantizeLinear(codes, step)
            shifted = Add(real, step)  c = MatMul(shifted, w)
        }""",
        {"w": noise(32, 32), "step": np.float32(0.1)},
    )
    assert matmul_types(model) == [DType.FLOAT32, DType.FLOAT16, DType.FLOAT16]


def test_a_residual_network_stores_each_map_once_and_in_half():
    model = parse_model(
        """f (float[n, 16, 8, 8] x) => (float[n, 16, 4, 4] y) {
            c = Conv(x, w)  r = Relu(c)  m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
            d = Conv(m, w)  a = Relu(d)  e = Conv(a, w)  b = Relu(e)  f = Conv(b, w)
            s = Add(f, a)  t = Relu(s)  y = Conv(t, w)
        }""",
        {"w": noise(16, 16, 1, 1)},
    )
    stored = [[x.dtype for x in group.stores] for group in groups_of(model)]
    assert stored == [[DType.FLOAT16]] * 6 + [[DType.FLOAT32]]
