"""Each CPU template, for each instruction set that this processor runs or can emulate."""

import re

import numpy as np
import pytest

from preheat import jit
from preheat.compiler import pipeline
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.schedule import schedule
from preheat.errors import EPFail, InvalidArgument
from preheat.plan import CPU_TARGETS
from preheat.runtime import cpu
from tests.support import isolated_cpu
from tests.support.fakes.x86 import compile_emulated
from tests.support.isolated_cpu import ARM_TOOLS, can_emulate_arm, run_guarded, run_on_arm
from tests.support.layers import BLOCKED_LAYERS, LAYERS, Layer, block_weights
from tests.support.models import CPU, assert_close, noise, open_session, parse_model, reference, run
from tests.support.oracle import run_oracle
from tests.support.templates import ROUNDING, candidate_plans

SPECIAL_LAYERS = {
    "winograd-from-input": Layer(
        """conv (real[n, 17, h, w] x) => (real[n, 21, ?, ?] y) {
            c = Conv(x, w)  y = Tanh(c)
        }""",
        [{"n": 3, "h": 7, "w": 23}, {"n": 1, "h": 3, "w": 3}],
        {"w": noise(21, 17, 3, 3, scale=0.05)},
    ),
    "grouped-winograd": Layer(
        """conv (real[n, 48, 9, 11] x) => (real[n, 51, 9, 11] y) {
            r = Relu(x)  y = Conv<group=3, pads=[1, 1, 1, 1]>(r, w, b)
        }""",
        [{"n": 1}, {"n": 3}],
        {"w": noise(51, 16, 3, 3, scale=0.1), "b": noise(51)},
    ),
    "small-winograd": Layer(
        """conv (real[n, 176, 9, 10] x) => (real[n, 170, 9, 10] y) {
            y = Conv<pads=[1, 1, 1, 1]>(x, w)
        }""",
        [{"n": 2}],
        {"w": noise(170, 176, 3, 3, scale=0.02)},
    ),
    "reflected-conv": Layer(
        """conv (real[n, 16, 13, 18] x) => (real[n, 16, 13, 18] y) {
            r = Relu(x)  p = Pad<mode="reflect">(r, pads)  y = Conv(p, w)
        }""",
        [{"n": 2}],
        {"w": noise(16, 16, 3, 3, scale=0.1), "pads": [0, 0, 1, 1, 0, 0, 1, 1]},
    ),
    "few-columns": Layer(
        "head (real[m, 1101] x) => (real[m, 4] y) { p = MatMul(x, w)  y = Sigmoid(p) }",
        [{"m": 11}, {"m": 1}],
        {"w": noise(1101, 4, scale=0.03)},
    ),
    "copied-parts": Layer(
        """join (real[n, 40, k] x, real[n, 1, k] u, real[n, m, k] v)
            => (real[n, ?, k] y, real[?, 40, k] z, real[n, 80, ?] t) {
            y = Concat<axis=1>(x, u, v, x)  z = Concat<axis=0>(x, x)  t = Tile(x, repeats)
        }""",
        [{"n": 3, "m": 5, "k": 7}, {"n": 2, "m": 1, "k": 1}, {"n": 2, "m": 3, "k": 1001}],
        {"repeats": [1, 2, 3]},
    ),
    "copied-channels": Layer(
        """join (real[n, 8, 5, 7] x) => (real[n, 16, 5, 7] y) {
            a = Conv(x, w)  b = Conv(a, v)  c = Concat<axis=1>(a, b)  y = Conv(c, u)
        }""",
        [{"n": 2}],
        {"w": noise(19, 8, 1, 1), "v": noise(21, 19, 1, 1), "u": noise(16, 40, 1, 1)},
    ),
    "tall-pools": Layer(
        """pools (real[1, 2, h, w] x) => (real[1, 2, ?, ?] y, real[1, 2, ?, ?] z) {
            y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)
            z = AveragePool<kernel_shape=[3, 2], dilations=[1, 2], pads=[2, 1, 0, 1]>(x)
        }""",
        [{"h": 70, "w": 37}, {"h": 32, "w": 4}],
    ),
    "short-strides": Layer(
        """pick (real[n, k, 3] x) => (real[3, n, k] y, real[n, 3, ?] z) {
            y = Transpose<perm=[2, 0, 1]>(x)  t = Transpose<perm=[1, 0, 2]>(y)
            z = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(t)
        }""",
        [{"n": 2, "k": 64}, {"n": 1, "k": 37}, {"n": 1, "k": 2}],
    ),
}
VECTOR_LAYERS = {
    "wide-rows": Layer(
        """rows (real[n, 128] x, real[n, 1] gain) => (real[n, 128] y, real[n, 96] z) {
            y = Softmax(x)  s = Slice(x, start, stop, axis)  t = Sigmoid(s)  z = Mul(t, gain)
        }""",
        [{"n": 3}],
        {"start": [5], "stop": [101], "axis": [1]},
    ),
    "wide-epilogue": Layer(
        """dense (real[5, 9] x, real[5, 1] gain) => (real[5, 141] y) {
            p = MatMul(x, w)  r = Range(zero, count, one)  s = Add(p, r)  y = Mul(s, gain)
        }""",
        [{}],
        {"w": noise(9, 141), "zero": 0.0, "count": 141.0, "one": 1.0},
    ),
    "wide-window": Layer(
        """filter (real[1, h, 4, 128] x) => (real[1, h, 4, 128] y) {
            t = Transpose<perm=[0, 3, 1, 2]>(x)  c = Conv<group=128, pads=[1, 1, 1, 1]>(t, w)
            y = Transpose<perm=[0, 2, 3, 1]>(c)
        }""",
        [{"h": 3}],
        {"w": noise(128, 1, 3, 3)},
    ),
    "padded-rows": Layer(
        """filter (real[1, 3, h, w] x) => (real[1, 3, h, w] y, real[1, 3, ?, ?] z) {
            y = Conv<group=3, pads=[1, 2, 0, 0]>(x, w)
            z = MaxPool<kernel_shape=[1, 3], strides=[1, 2], pads=[0, 1, 0, 1]>(x)
        }""",
        [{"h": 9, "w": 19}, {"h": 30, "w": 1}],
        {"w": noise(3, 1, 2, 3)},
    ),
    "joined-padded-rows": Layer(
        """pool (real[1, 9, 7, 5] x) => (real[1, 9, 7, 5] y) {
            y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)
        }""",
        [{}],
    ),
    "one-padded-row": Layer(
        "pad (real[2, n] x) => (real[?] y) { row = Gather(x, first)  y = Pad(row, pads) }",
        [{"n": 21}, {"n": 1}],
        {"first": 0, "pads": [0, 1]},
    ),
    "long-strides": Layer(
        """flip (real[21, 13] x) => (real[13, 21] y, real[17, 21] z) {
            y = Transpose(x)  p = MatMul(x, w)  z = Transpose(p)
        }""",
        [{}],
        {"w": noise(13, 17)},
    ),
    "transposed-blocks": Layer(
        """flip (real[2, m, n] x, real[2, n, m] b) => (real[2, n, m] y) {
            t = Transpose<perm=[0, 2, 1]>(x)  y = Sub(t, b)
        }""",
        [{"m": 149, "n": 70}, {"m": 1, "n": 3}, {"m": 32, "n": 16}],
    ),
    "channels-last": Layer(
        """flip (real[1, 45, 11, 9] x) => (real[1, 11, 9, 45] y) {
            y = Transpose<perm=[0, 2, 3, 1]>(x)
        }""",
        [{}],
    ),
    "sliding-windows": Layer(
        """filter (real[1, 2, h, w] x) => (real[1, 2, ?, ?] y, real[1, 2, ?, ?] z) {
            c = Conv<group=2>(x, w)  y = Relu(c)
            z = MaxPool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 0]>(x)
        }""",
        [{"h": 23, "w": 21}, {"h": 5, "w": 2}],
        {"w": noise(2, 1, 5, 2)},
    ),
    "backward-windows": Layer(
        """filter (real[1, 2, h, 16] x) => (real[1, 2, ?, 16] y, real[1, 2, ?, 16] z) {
            flipped = Slice(x, back, stop, axis, back)
            y = Conv<group=2, pads=[1, 0, 0, 0]>(flipped, w)
            z = Conv<group=2, pads=[0, 0, 1, 0]>(flipped, w)
        }""",
        [{"h": 32}],
        {"w": noise(2, 1, 3, 1), "back": [-1], "stop": [-99], "axis": [2]},
    ),
    "short-pieces": Layer(
        """up (real[1, 5, h, w] x) => (real[1, ?, ?, 24] y, real[1, 1, ?, ?] z) {
            c = ConvTranspose<strides=[2, 2]>(x, w, b)  y = Transpose<perm=[0, 2, 3, 1]>(c)
            z = ConvTranspose<strides=[2, 2]>(x, v)
        }""",
        [{"h": 3, "w": 19}],
        {"w": noise(5, 24, 2, 2), "b": noise(24), "v": noise(5, 1, 2, 2)},
    ),
    "lane-patterns": Layer(
        """zoom (real[1, 1, 3, 21] x) => (real[1, 1, 6, 42] y, real[1, 1, 3, 21] z) {
            y = Resize<mode="nearest">(x, "", scales)  z = Slice(x, back, stop, back, back)
        }""",
        [{}],
        {"scales": np.float32([1, 1, 2, 2]), "back": [-1], "stop": [-99]},
    ),
    "invariant-gathers": Layer(
        """spread (real[h, w] x) => (real[h, ?] y, real[h, ?] z) {
            y = Pad<mode="reflect">(x, pads)  t = Tile(x, repeats)  z = Pad(t, pads)
        }""",
        [{"h": 18, "w": 41}, {"h": 2, "w": 4}],
        {"pads": [0, 3, 0, 2], "repeats": [1, 2]},
    ),
    "far-gathers": Layer(
        'shrink (real[1, 1, h, w] x) => (real[1, 1, h, ?] y) { y = Resize(x, "", scales) }',
        [{"h": 3, "w": 101}],
        {"scales": np.float32([1, 1, 1, 0.375])},
    ),
    "blocks-of-rows": Layer(
        """rows (real[m, n] x) => (real[m, n] y, real[m, 1] z) {
            y = Softmax(x)  top = ReduceMax(x, axis)  d = Sub(x, top)  z = ReduceL2(d, axis)
        }""",
        [{"m": 101, "n": 37}, {"m": 23, "n": 1400}, {"m": 3, "n": 4100}, {"m": 0, "n": 5}],
        {"axis": [1]},
    ),
    "wide-scan": Layer(
        "sums (real[2, 3, n] x) => (real[2, 3, n] y) { y = CumSum(x, axis) }",
        [{"n": 531}, {"n": 1}],
        {"axis": 1},
    ),
    "widest-scan": Layer(
        """sums (real[2, n, 597] x) => (real[2, n, 597] y) {
            r = Abs(x)  y = CumSum<exclusive=1>(r, axis)
        }""",
        [{"n": 7}, {"n": 1}],
        {"axis": 1},
    ),
    "padded-runs": Layer(
        "norm (real[2, 3, n] x) => (real[2, 3, n] y) { y = InstanceNormalization(x, s, s) }",
        [{"n": 300}, {"n": 127}, {"n": 128}, {"n": 129}, {"n": 256}],
        {"s": noise(3)},
    ),
    "padded-both-ends": Layer(
        """rows (real[3, n] x) => (real[3, ?] y) {
            p = Pad(x, pads)  r = Reshape(p, shape)  y = ReduceMax<keepdims=0>(r, axis)
        }""",
        [{"n": 100}, {"n": 26}],
        {"pads": [0, 38, 0, 47], "shape": [3, -1, 37], "axis": [2]},
    ),
}
"""Each way that a vector reaches memory."""
ALL_LAYERS = LAYERS | BLOCKED_LAYERS | SPECIAL_LAYERS | VECTOR_LAYERS


@pytest.fixture(params=[name for name, target in CPU_TARGETS.items() if not target.has_byte_dot])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("PREHEAT_TARGET", request.param)
    try:
        return cpu.host_target()
    except (EPFail, InvalidArgument) as error:
        pytest.skip(str(error))


def draft_of(name, target, dtype="float32"):
    layer = ALL_LAYERS[name]
    model, calls = layer.model(dtype), layer.calls(dtype)
    draft = pipeline.draft_for(lower(read_model(model), calls[0]), target)
    return draft, calls, [run_oracle(model, feeds) for feeds in calls]


def assert_all_close(results, expected, dtype="float32"):
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, ROUNDING[dtype])


def check(name, dtype):
    model = ALL_LAYERS[name].model(dtype)
    session = open_session(model, CPU)
    for feeds in ALL_LAYERS[name].calls(dtype):
        assert_close(session.run(None, feeds), run_oracle(model, feeds), ROUNDING[dtype])


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_kernels_match_oracle_and_stay_inside_their_buffers(instruction_set, name):
    draft, calls, expected = draft_of(name, instruction_set)
    assert_all_close(run_guarded(assemble(draft), calls), expected)


@pytest.mark.integration
@pytest.mark.skipif(not can_emulate_arm(), reason=f"needs {', '.join(ARM_TOOLS)}")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in ALL_LAYERS), ("dense", "float16"), ("pointwise", "bfloat16")],
)
def test_neon_kernels_match_oracle_under_emulation(name, dtype, tmp_path):
    draft, calls, expected = draft_of(name, CPU_TARGETS["neon"], dtype)
    assert_all_close(run_on_arm(assemble(draft), calls, tmp_path), expected, dtype)


@pytest.mark.parametrize("name", VECTOR_LAYERS)
def test_avx512_kernels_match_oracle_on_any_processor(name, monkeypatch):
    monkeypatch.setattr(isolated_cpu, "compile_object", compile_emulated)
    draft, calls, expected = draft_of(name, CPU_TARGETS["avx512"])
    assert_all_close(run_guarded(assemble(draft), calls), expected)


@pytest.mark.parametrize(
    ("name", "target", "spelling", "is_used"),
    [
        ("wide-rows", "avx2", "<32 x float>", True),
        ("wide-window", "avx512", "<32 x float>", True),
        ("transposed-blocks", "avx2", "llvm.masked.gather", False),
        ("channels-last", "avx512", "llvm.masked.gather", False),
        ("lane-patterns", "avx512", "llvm.masked.gather", False),
        ("invariant-gathers", "avx512", "vpermi2var", True),
        ("wide-epilogue", "avx2", "<24 x float>", True),
        ("long-strides", "avx2", "llvm.masked", False),
        ("long-strides", "avx512", "llvm.masked", True),
        ("widest-scan", "avx512", "<128 x double>", True),
    ],
)
def test_vectors_reach_memory_in_the_way_that_suits_the_target(name, target, spelling, is_used):
    draft, _, _ = draft_of(name, CPU_TARGETS[target])
    assert {spelling in kernel.source for kernel in assemble(draft).kernels} == {is_used}


def test_only_the_padded_run_of_a_row_is_read_through_a_mask():
    draft, _, _ = draft_of("padded-runs", CPU_TARGETS["avx512"])
    source = assemble(draft).kernels[0].source
    assert re.search(r"load <16 x float>, ptr %v\d", source)
    assert "llvm.masked.load" in source


@pytest.mark.integration
@pytest.mark.parametrize("name", ["deep-dense", "square-conv", "few-columns", "attention"])
def test_every_candidate_serves_every_size(name):
    draft, calls, expected = draft_of(name, cpu.host_target())
    for plan in candidate_plans(draft):
        assert_all_close(run_guarded(plan, calls), expected)


@pytest.mark.integration
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_kernels_match_oracle(name, dtype):
    check(name, dtype)


@pytest.mark.parametrize("name", ["pointwise", "embedding", "long-softmax", "conv", "attention"])
def test_64_bit_offsets_match_oracle(name, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    check(name, "float32")


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("square-conv", "Winograd"),
        ("winograd-from-input", "Winograd"),
        ("upsampled-conv", "Winograd"),
        ("grouped-winograd", "Winograd"),
        ("reflected-conv", "Winograd"),
        ("small-winograd", "Winograd F(2, 3)"),
        ("deep-conv", "tiles"),
        ("one-filter-conv", "dot products"),
        ("few-columns", "dot products"),
    ],
)
def test_the_rule_chooses_the_algorithm(name, algorithm):
    draft, _, _ = draft_of(name, CPU_TARGETS["avx2"])
    assert f"; {algorithm}" in assemble(draft).steps[-1].launches[-1].summary


@pytest.mark.parametrize(("name", "count"), [("copied-parts", 3), ("copied-channels", 1)])
def test_lone_concats_and_tiles_are_copies(name, count):
    draft, _, _ = draft_of(name, CPU_TARGETS["avx2"])
    assert sum("; copies" in step.launches[0].summary for step in assemble(draft).steps) == count


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantised_weights_keep_an_infinite_activation(bits, has_zeros):
    constants, product = block_weights("w", 64, 21, bits, 32, has_zeros)
    text = f"f (real[2, 64] x) => (real[2, 21] y) {{ y = {product.format('x')} }}"
    model, x = Layer(text, [{}], constants).model(), noise(2, 64)
    x[1, 37] = -np.inf
    (got,), (want,) = run(model, {"x": x}, CPU), run_oracle(model, {"x": x})
    assert np.isinf(want[1]).any()
    assert_close(got, want, ROUNDING["float32"])


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_rounding_activations_neither_loses_nor_spreads_a_special_value(special):
    constants, product = block_weights("w", 64, 21, 4, 32)
    node = product.format("x").replace("<", "<accuracy_level=4, ")
    text = f"f (real[2, 64] x) => (real[2, 21] y) {{ y = {node} }}"
    x = noise(2, 64)
    x[1, 37] = special
    (got,) = run(Layer(text, [{}], constants).model(), {"x": x}, CPU)
    assert np.isfinite(got[0]).all()
    assert not np.isfinite(got[1]).any()


@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
def test_winograd_keeps_an_overflow_within_its_window(special):
    model = ALL_LAYERS["winograd-from-input"].model()
    x = noise(1, 17, 14, 14)
    x[0, 3, 5, 6] = special
    (got,), (want,) = run(model, {"x": x}, CPU), reference(model, {"x": x})
    assert np.isnan(got).sum() == (9 * 21 if np.isnan(special) else 0)
    assert_close(got, want, ROUNDING["float32"])


def test_winograd_redoes_an_overflow_with_the_filters_of_its_own_group():
    model, x = ALL_LAYERS["grouped-winograd"].model(), noise(1, 48, 9, 11)
    x[0, 40, 5, 6] = 3e38
    (got,), (want,) = run(model, {"x": x}, CPU), reference(model, {"x": x})
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_every_count_of_rows_gives_the_same_rows():
    """Tiles, parts and blocks all divide the rows, and some counts leave one of them empty."""
    layer = LAYERS["dense"]
    session, (feeds, *_) = open_session(layer.model(), CPU), layer.calls()
    (whole,) = session.run(None, feeds)
    for rows in range(len(whole)):
        (part,) = session.run(None, {name: x[:rows] for name, x in feeds.items()})
        np.testing.assert_array_equal(part, whole[:rows])


@pytest.mark.parametrize(("kind", "dtype"), [("double", np.float64), ("int64", np.int64)])
def test_last_vector_of_wide_elements_stops_at_the_end(instruction_set, kind, dtype):
    """Half of its mask is false, and a constant."""
    text = f"g ({kind}[9, 3] x) => ({kind}[9, 1] y) {{ y = ReduceMax(x, axes) }}"
    lowered = lower(read_model(parse_model(text, {"axes": [1]})), None)
    x = noise(9, 3, dtype=dtype, scale=9)
    (got,) = run_guarded(pipeline.plan_by_rule(lowered, instruction_set), [{"x": x}])
    assert_close(got, [x.max(1, keepdims=True)])


def test_exponentials_keep_their_digits_and_are_never_subnormal():
    x = np.concatenate([np.linspace(-110, 90, 40001), [-np.inf, np.inf, np.nan]], dtype="f")
    (y,) = run(parse_model("grow (float[n] x) => (float[n] y) { y = Exp(x) }"), {"x": x}, CPU)
    with np.errstate(over="ignore"):
        want = np.exp(x.astype(np.float64)).astype(np.float32)
    least = np.finfo(np.float32).smallest_normal
    np.testing.assert_allclose(y, want, rtol=2.5e-7, atol=1.5 * least)
    assert not np.any((y > 0) & (y < least))


@pytest.mark.parametrize(("operator", "exact"), [("Sin", np.sin), ("Cos", np.cos)])
def test_waves_keep_their_digits_near_a_root_and_far_from_zero(operator, exact):
    roots = np.arange(-4000, 4000) * (np.pi / 2)
    x = np.concatenate([roots, np.geomspace(1e-30, 3e38, 4000), [-0.0, np.inf, np.nan]], dtype="f")
    model = parse_model(f"wave (float[n] x) => (float[n] y) {{ y = {operator}(x) }}")
    (y,) = run(model, {"x": x}, CPU)
    with np.errstate(invalid="ignore"):
        want = exact(x.astype(np.float64))
    np.testing.assert_allclose(y, want, rtol=4e-7)
    assert np.array_equal(np.signbit(y[:-2]), np.signbit(want[:-2]))


@pytest.mark.parametrize(
    ("wide", "narrow", "code"), [("float", "float16", 10), ("int64", "int32", 6)]
)
def test_narrowed_store_of_one_lane_stays_narrow(wide, narrow, code):
    """Under a mask, LLVM writes it at its old width, past the end. It needs no AVX-512 to show."""
    text = f"g ({wide}[17] x) => ({narrow}[17] y) {{ y = Cast<to = {code}>(x) }}"
    target = CPU_TARGETS["avx512"]
    (kernel,) = pipeline.plan_by_rule(lower(read_model(parse_model(text)), None), target).kernels
    assembly = jit._machine(target).emit_assembly(jit.llvm.parse_assembly(kernel.source))
    assert re.search(r"(movw|vpextrw).*, 32\(|(movl|vmovd)\s.*, 64\(", assembly)


def test_powers_are_within_an_ulp_and_keep_their_special_cases():
    numbers = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, 10, 1e-45, 3e38, 128, -149, 1.0000001, 1e9]
    special = np.float32([*numbers, np.inf, -np.inf, np.nan])
    a = np.concatenate([special.repeat(len(special)), np.exp(noise(2000, scale=5))])
    b = np.concatenate([np.tile(special, len(special)), noise(2000, scale=5, seed=1)])
    model = parse_model("power (float[n] a, float[n] b) => (float[n] y) { y = Pow(a, b) }")
    (got,) = run(model, {"a": a, "b": b}, CPU)
    with np.errstate(all="ignore"):
        want = (a.astype(np.float64) ** b).astype(np.float32)
    np.testing.assert_array_equal(got[: special.size**2], want[: special.size**2])
    np.testing.assert_allclose(got, want, rtol=2**-23, atol=2**-149)
