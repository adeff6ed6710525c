"""Quantised models stay in their integers from layer to layer."""

import numpy as np
import pytest

from preheat.compiler import ir, pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget
from tests.support.models import assert_close, noise, open_session, parse_model, reference, run
from tests.support.oracle import run_oracle
from tests.support.quantized import DYNAMIC, codes, residual_block

TARGETS = [GpuTarget.named("sm_90"), CPU_TARGETS["avx2"], CPU_TARGETS["neon-dot"]]


def groups_of(model, target):
    lowered = lower(read_model(model), None)
    return pipeline.draft_for(lowered, target, CompileOptions()).schedule.groups


def operand_types(groups):
    matmuls = (group.anchor for group in groups if isinstance(group.anchor.op, ir.Matmul))
    return [matmul.inputs[1].dtype for matmul in matmuls]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_block_matches_onnx_runtime_but_for_a_rare_rounding(provider, dtype):
    block = residual_block(dtype)
    session = open_session(block.model(), provider)
    for feeds in block.calls():
        (logits, out), (want_logits, want) = (
            session.run(None, feeds),
            reference(block.model(), feeds),
        )
        assert len(np.unique(want)) > 50
        assert np.mean(out != want) < 0.005
        assert_close(logits, want_logits, 0.02)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_block_stores_only_codes_and_has_a_kernel_for_each_layer(dtype, target):
    groups = groups_of(residual_block(dtype).model(), target)
    assert operand_types(groups) == [DType.INT8] * 4
    assert len(groups) == 4 + len(["quantise the image", "maximum pool", "average pool"])
    wide = [x for group in groups for x in group.stores if x.dtype.itemsize > 1]
    assert len(wide) == len(["y", "out"])


def test_dynamic_quantisation_matches_oracle(provider):
    session = open_session(DYNAMIC.model(), provider)
    for feeds in DYNAMIC.calls():
        assert_close(session.run(None, feeds), run_oracle(DYNAMIC.model(), feeds))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_dynamic_quantisation_finds_both_extremes_at_once(target):
    groups = groups_of(DYNAMIC.model(), target)
    assert len(groups) == len(["rows", "range", "codes", "matmul"])
    assert operand_types(groups[-1:]) == [DType.INT8]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("zero", [0, 1, 127])
def test_codes_round_to_even_and_saturate(provider, dtype, zero):
    model = parse_model(
        f"f (float[n] x) => ({dtype.__name__}[n] y) {{ y = QuantizeLinear(x, scale, zero) }}",
        {"scale": np.float32(0.5), "zero": dtype(zero)},
        opset=21,
    )
    x = np.float32(
        [
            *np.arange(-140, 140, 0.25),
            3e38,
            -3e38,
            2e7,
            -2e7,
            -1e29,
            np.inf,
            -np.inf,
            np.nan,
            -np.nan,
        ]
    )
    with np.errstate(over="ignore"):
        want = np.fmax(np.rint(x * 2) + zero, np.iinfo(dtype).min).clip(max=np.iinfo(dtype).max)
    assert_close(run(model, {"x": x}, provider), [want.astype(dtype)])


@pytest.mark.parametrize(
    ("depth", "axis", "dtype"),
    [(24, 1, DType.INT8), (24, 0, DType.FLOAT32), (33100, 1, DType.FLOAT32)],
)
def test_floats_remain_where_scales_vary_along_the_sum_or_it_could_overflow(depth, axis, dtype):
    weights = codes(depth, 24)
    model = parse_model(
        f"""f (uint8[2, {depth}] x) => (float[2, 24] y) {{
            a = DequantizeLinear(x, step)  b = DequantizeLinear<axis={axis}>(w, scales)
            y = MatMul(a, b)
        }}""",
        {"w": weights, "step": np.float32(0.1), "scales": noise(24)},
    )
    assert operand_types(groups_of(model, TARGETS[1])) == [dtype]
    feeds = {"x": codes(2, depth, dtype=np.uint8)}
    assert_close(run(model, feeds, "CPUExecutionProvider"), run_oracle(model, feeds), 1e-4)


def test_padding_with_real_zeros_and_with_codes_are_not_confused(provider):
    model = parse_model(
        """f (uint8[1, 16, 5, 5] x) => (float[1, 4, 7, 7] y) {
            padded = Pad(x, pads)  a = DequantizeLinear(padded, step, zero)
            b = DequantizeLinear(w, step)  y = Conv<pads=[1, 1, 1, 1]>(a, b)
        }""",
        {"w": codes(4, 16, 3, 3), "step": np.float32(0.25), "zero": np.uint8(9)}
        | {"pads": [0, 0, 1, 1] * 2},
    )
    feeds = {"x": codes(1, 16, 5, 5, dtype=np.uint8)}
    assert_close(run(model, feeds, provider), reference(model, feeds))


@pytest.mark.parametrize(
    "layer",
    [
        "y = Conv<pads=[1, 0, 1, 2]>(real, given)",
        "padded = Pad(real, pads)  y = Conv(padded, given)",
        "padded = Pad(real, pads)  y = Conv(given, padded)",
        "padded = Pad(real, pads)  y = MatMul(padded, given)",
        "padded = Pad(real, pads)  y = MatMul(given, padded)",
    ],
)
def test_constant_codes_are_padded_with_their_zero_point(layer):
    model = parse_model(
        f"""f (int8[2, 16, 6, 6] x) => (float[?, ?, ?, ?] y) {{
            real = DequantizeLinear(fixed, step, zero)  given = DequantizeLinear(x, step)  {layer}
        }}""",
        {"fixed": codes(2, 16, 5, 5, dtype=np.uint8), "pads": [0, 0, 1, 0, 0, 0, 0, 1]}
        | {"step": np.float32(0.25), "zero": np.uint8(9)},
    )
    feeds = {"x": codes(2, 16, 6, 6)}
    assert_close(run(model, feeds, "CPUExecutionProvider"), run_oracle(model, feeds))


@pytest.mark.parametrize("dynamic", [False, True])
def test_queries_keys_and_values_are_one_matmul(provider, dynamic):
    def projection(n):
        if dynamic:
            return f"""s{n} = MatMulInteger(a, w{n}, zero)  r{n} = Cast<to=1>(s{n})
                f{n} = Mul(scale, scales{n})  d{n} = Mul(r{n}, f{n})"""
        return f"""r{n} = DequantizeLinear(w{n}, scales{n})  s{n} = MatMul(a, r{n})
            c{n} = QuantizeLinear(s{n}, step{n}, zero{n})
            d{n} = DequantizeLinear(c{n}, step{n}, zero{n})"""

    static = "c = QuantizeLinear(x, step0, zero0)  a = DequantizeLinear(c, step0, zero0)"
    constants = {}
    for n in range(3):
        constants |= {f"w{n}": codes(32, 16, seed=n), f"b{n}": noise(16, seed=n)}
        constants |= {f"step{n}": np.float32(2.0 ** (n - 5)), f"zero{n}": np.uint8(120 + n)}
        constants[f"scales{n}"] = np.float32(2.0 ** -(10 + (np.arange(16) + n) % 3))
    model = parse_model(
        f"""f (float[s, 32] x) => (float[s, 16] y) {{
            {"a, scale, zero = DynamicQuantizeLinear(x)" if dynamic else static}
            {" ".join(f"{projection(n)}  p{n} = Add(d{n}, b{n})" for n in range(3))}
            k = Transpose(p1)  scores = MatMul(p0, k)  weights = Softmax(scores)
            y = MatMul(weights, p2)
        }}""",
        constants,
    )
    assert operand_types(groups_of(model, TARGETS[0])) == [DType.INT8]
    feeds = {"x": noise(19, 32)}
    assert_close(run(model, feeds, provider), run_oracle(model, feeds))


@pytest.mark.parametrize(("kind", "dtype"), [("int8", np.int8), ("uint8", np.uint8)])
def test_matmul_of_repeated_codes_compiles(provider, kind, dtype):
    """One rule sinks a change of sign below a view, and another lifts it above a broadcast."""
    text = f"""g ({kind}[n, 1, 1] x, int8[2, n] w) => (int32[n, 1, n] y) {{
        e = Expand(x, shape)  y = MatMulInteger(e, w)
    }}"""
    x, w = np.array([[[1]], [[100]], [[7]]], dtype), np.arange(-3, 3, dtype=np.int8).reshape(2, 3)
    got = run(parse_model(text, {"shape": [2]}), {"x": x, "w": w}, provider)
    assert_close(got, [x.astype(np.int32).repeat(2, 2) @ w])
