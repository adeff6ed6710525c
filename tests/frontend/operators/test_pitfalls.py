"""Graphs that tempt an optimiser into a wrong answer, with answers worked out from the standard.

Each runs with fixed sizes, with free sizes, and with its inputs as constants to be folded.
"""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import np_dtype_to_tensor_dtype

from tests.frontend.operators.test_operators import Case, f32, i64, on
from tests.support.models import assert_close, noise, open_session, parse_model, reference, run


@pytest.fixture(params=["fixed", "free", "folded"])
def outputs_of(request, provider):
    def compute(case):
        if request.param == "folded":
            case = Case(case.nodes, {}, case.constants | case.feeds(), case.opset, case.outputs)
        return run(case.model(symbolic=request.param == "free"), case.feeds(), provider)

    return compute


def convolve(x, weights):
    patches = sliding_window_view(x.astype(np.float64), weights.shape[2:], axis=(2, 3))
    return np.einsum("ncyxij,fcij->nfyx", patches, weights)


def softmax(x):
    weights = np.exp(x.astype(np.float64))
    return f32(weights / weights.sum(-1, keepdims=True))


def test_zero_padding_can_win_a_max_pool(outputs_of):
    x = -1 - abs(noise(1, 2, 4, 5))
    nodes = "p = Pad(x, pads)  y = MaxPool<kernel_shape=[2, 2], pads=[1, 1, 1, 1]>(p)"
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)])
    padded = np.pad(padded, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    want = sliding_window_view(padded, (2, 2), axis=(2, 3)).max((4, 5))
    assert_close(outputs_of(on(x, nodes, pads=i64([0, 0, 1, 0, 0, 0, 0, 2]))), [want])


@pytest.mark.parametrize("middle", [np.int32, np.bool_, np.float16])
def test_a_lossy_cast_is_not_skipped(outputs_of, middle):
    x = f32([-3.5, -0.25, 0, 0.75, 1.0004, 2049.5])
    nodes = f"t = Cast<to={np_dtype_to_tensor_dtype(np.dtype(middle))}>(x)  y = Cast<to=1>(t)"
    assert_close(outputs_of(on(x, nodes)), [f32(x.astype(middle))], tolerance=0)


def test_mod_takes_the_right_sign_and_keeps_large_integers(outputs_of):
    a, b = i64([-13, 13, -13, 13, -8, 2**61 + 5]), i64([4, -4, -4, 4, 4, 9])
    for fmod, want in enumerate([np.mod(a, b), np.fmod(a, b)]):
        case = Case(f"y = Mod<fmod={fmod}>(a, b)", {"a": a, "b": b}, outputs="int64[] y")
        assert_close(outputs_of(case), [want])


def test_layer_norm_survives_a_large_mean(outputs_of):
    steps = f32([[-2, 1, 0, 3, -1, 4, -4, -1] * 2])
    case = on(steps + 32768, "y = LayerNormalization(x, scale)", scale=np.ones(16, np.float32))
    assert_close(outputs_of(case), [steps / np.sqrt(steps.var() + 1e-5)])


def test_a_fully_masked_attention_row_is_zero(outputs_of):
    q, k, v = (noise(1, 2, 3, 4, seed=seed) for seed in range(3))
    keep = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]], bool)
    nodes = """
        keys = Transpose<perm=[0, 1, 3, 2]>(k)  scores = MatMul(q, keys)
        masked = Where(keep, scores, never)  weights = Softmax(masked)
        undefined = IsNaN(weights)  defined = Where(undefined, zero, weights)
        y = MatMul(defined, v)"""
    case = Case(
        nodes, {"q": q, "k": k, "v": v, "keep": keep}, {"never": f32(-np.inf), "zero": f32(0)}
    )
    with np.errstate(invalid="ignore"):
        want = np.nan_to_num(softmax(np.where(keep, q @ k.mT, -np.inf))) @ v
    assert_close(outputs_of(case), [want])


def test_attention_gives_zeros_only_where_its_mask_hides_every_key(outputs_of):
    q, k, v = (noise(1, 1, 3, 4, seed=seed) for seed in range(3))
    q[..., 2, 0] = np.nan
    bias = f32([[0, -np.inf, 1], [-np.inf] * 3, [0, 0, 0]])
    with np.errstate(invalid="ignore"):
        want = softmax(q @ k.mT / 2 + bias) @ v
    want[..., 1, :] = 0
    case = Case("y = Attention(q, k, v, m)", {"q": q, "k": k, "v": v, "m": bias}, opset=23)
    assert_close(outputs_of(case), [want])


def test_a_scatter_leaves_its_base_alone(outputs_of):
    x, rows, updates = noise(4, 2), i64([[3], [3], [0]]), noise(3, 2)
    nodes = """r = Relu(x)  y = ScatterND<reduction="add">(r, i, u)
        s = ScatterND<reduction="max">(r, i, u)  z = Sub(s, r)"""
    case = Case(nodes, {"x": x, "i": rows, "u": updates}, outputs="float[] y, float[] z")
    sums, peaks = x.clip(0), x.clip(0)
    np.add.at(sums, rows[:, 0], updates)
    np.maximum.at(peaks, rows[:, 0], updates)
    assert_close(outputs_of(case), [sums, peaks - x.clip(0)])


def test_a_scatter_in_a_loop_starts_afresh_on_every_turn(outputs_of):
    x = noise(3)
    nodes = """y = Loop<body = turn (int64 i, bool go) => (bool on, float[3] row) {
        on = Identity(go)  at = Reshape(i, one)  row = ScatterElements(x, at, nine)
    }>(three, "")"""
    case = on(x, nodes, one=i64([1]), three=i64(3), nine=f32([9]))
    assert_close(outputs_of(case), [np.where(np.eye(3), f32(9), x)])


def test_top_k_ranks_nan_highest_and_ties_by_position(outputs_of):
    x = f32([0, -np.nan, np.inf, -0.0, np.nan, -1, 0])
    case = on(x, "y, z = TopK(x, k)", outputs="float[] y, int64[] z", k=i64([6]))
    order = i64([1, 4, 2, 0, 3, 6])
    assert_close(outputs_of(case), [x[order], order])


def test_integer_products_do_not_saturate_or_round(outputs_of):
    a, b = np.full((2, 1031), 255, np.uint8), np.full((1031, 3), -127, np.int8)
    inputs = {"a": a, "b": b, "p": np.array(1, np.uint8), "q": np.int8([127, 0, -128])}
    case = Case("y = MatMulInteger(a, b, p, q)", inputs, outputs="int32[] y")
    want = (np.int32(a) - 1) @ (np.int32(b) - inputs["q"])
    assert_close(outputs_of(case), [want])


def test_a_max_pool_tells_padding_from_minus_infinity(outputs_of):
    x = f32([[[-np.inf, -np.inf]]])
    nodes = "y, z = MaxPool<kernel_shape=[2], dilations=[3], pads=[2, 1]>(x)"
    want = f32([[[-np.inf, np.finfo(np.float32).min]]]), i64([[[1, -1]]])
    assert_close(outputs_of(on(x, nodes, outputs="float[] y, int64[] z")), want)


@pytest.mark.parametrize("opset", [17, 19])
def test_average_pool_does_not_count_cells_beyond_the_padding(outputs_of, opset):
    x = 3 + noise(1, 2, 8)
    nodes = """y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1,
        count_include_pad=1>(x)"""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    want = np.stack([padded[..., start : start + 3].mean(-1) for start in range(0, 10, 2)], -1)
    assert_close(outputs_of(on(x, nodes, opset)), [want])


@pytest.mark.parametrize(
    ("start", "end", "step", "rows"),
    [(-1, -(2**63), -2, [4, 2, 0]), (50, 0, -3, [4, 1]), (1, 3, -1, []), (-8, -8, -1, [0])],
)
def test_a_backward_slice_clamps_by_the_rules_of_onnx(outputs_of, start, end, step, rows):
    x = noise(5, 2)
    bounds = {"start": i64([start]), "end": i64([end]), "step": i64([step])}
    assert_close(outputs_of(on(x, "y = Slice(x, start, end, , step)", **bounds)), [x[rows]])


def test_an_initializer_that_is_an_input_can_be_overridden(provider):
    text = "g (float[3] x, float[3] gain) => (float[3] y) { g2 = Mul(gain, gain)  y = Mul(x, g2) }"
    session = open_session(parse_model(text, {"gain": f32([2, 2, 2])}), provider)
    x, gain = noise(3), noise(3, seed=1)
    assert_close(session.run(None, {"x": x}), [x * 4])
    assert_close(session.run(None, {"x": x, "gain": gain}), [x * gain**2])
    assert_close(session.run(None, {"x": x}), [x * 4])


def test_softmax_keeps_the_meaning_of_its_opset(outputs_of):
    x = noise(2, 3, 4)
    assert_close(
        outputs_of(on(x, "y = Softmax(x)", 11)), [softmax(x.reshape(2, 12)).reshape(x.shape)]
    )
    assert_close(outputs_of(on(x, "y = Softmax(x)", 13)), [softmax(x)])


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [1, 0, 2], [2, 0, 1]])
def test_a_product_respects_the_order_of_a_transpose(outputs_of, order):
    a, b = noise(3, 3, 3), noise(3, 3, 3, seed=1)
    case = Case(f"t = Transpose<perm={order}>(a)  y = MatMul(t, b)", {"a": a, "b": b})
    assert_close(outputs_of(case), [a.transpose(order) @ b])


def test_batch_norm_leaves_shared_weights_and_results_alone(outputs_of):
    x, w, gain, var = noise(1, 2, 4, 4), noise(3, 2, 3, 3), noise(3), 0.5 + abs(noise(3, seed=1))
    nodes = """
        raw = Conv(x, w)  first = BatchNormalization(raw, gain, var, gain, var)
        r = Relu(x)  c = Conv(r, w)  second = BatchNormalization(c, var, var, gain, var)"""
    case = on(
        x, nodes, outputs="float[] raw, float[] first, float[] second", w=w, gain=gain, var=var
    )
    gain, var = gain[:, None, None], var[:, None, None]
    first = (convolve(x, w) - gain) / np.sqrt(var + 1e-5) * gain + var
    second = (convolve(x.clip(0), w) - gain) / np.sqrt(var + 1e-5) * var + var
    assert_close(outputs_of(case), [f32(convolve(x, w)), f32(first), f32(second)])


@pytest.mark.parametrize(("old", "new"), [(28, 6), (26, 22)])
@pytest.mark.parametrize("preference", ["ceil", "floor"])
def test_nearest_resize_breaks_exact_ties_as_told(outputs_of, old, new, preference):
    half = Fraction(1, 2)
    exact = [(i + half) * old / new - half for i in range(new)]
    want = [math.floor(at + half) if preference == "ceil" else math.ceil(at - half) for at in exact]
    nodes = f'y = Resize<nearest_mode="round_prefer_{preference}">(x, , , sizes)'
    assert_close(outputs_of(on(f32(range(old)), nodes, sizes=i64([new]))), [f32(want)])


def test_products_too_small_for_tensor_cores_keep_full_precision(cuda):
    model = parse_model("g (float[m, k] a, float[k, n] b) => (float[] y) { y = MatMul(a, b) }")
    session = open_session(model, cuda, use_tf32=True)
    errors = []
    for depth in (32, 6, 32):
        a, b = noise(5, depth), noise(depth, 8)
        errors.append(np.abs(session.run(None, {"a": a, "b": b})[0] - a @ b).max())
    assert errors[1] < 1e-5
    assert 1e-4 < errors[0] == errors[2]


def test_a_pad_keeps_the_sign_of_its_zero(outputs_of):
    nodes = """a = Pad(x, pads, plus)  b = Pad(x, pads, minus)  c = Pad(b, pads, plus)
        y = Reciprocal(a)  z = Reciprocal(b)  w = Reciprocal(c)"""
    constants = {"pads": i64([0, 1]), "plus": f32(0), "minus": f32(-0.0)}
    case = on(f32([2]), nodes, outputs="float[] y, float[] z, float[] w", **constants)
    want = [[0.5, np.inf], [0.5, -np.inf], [0.5, -np.inf, np.inf]]
    assert [x.tolist() for x in outputs_of(case)] == want


def test_an_input_that_is_compiled_in_keeps_the_sign_of_its_zero(provider):
    text = """g (float start) => (float[?] steps, float y) {
        steps = Range(start, limit, delta)  y = Reciprocal(start) }"""
    session = open_session(parse_model(text, {"limit": f32(3), "delta": f32(1)}), provider)
    inverses = [session.run(None, {"start": f32(zero)})[1] for zero in (0.0, -0.0)]
    assert inverses == [np.inf, -np.inf]


# As PyTorch's exporters write it.
ATAN2 = """slope = Div(im, re)  angle = Atan(slope)  up = Add(angle, pi)  down = Sub(angle, pi)
    above = Greater(im, zero)  turned = Where(above, up, down)
    left = Less(re, zero)  y = Where(left, turned, angle)"""
ANGLES = {"zero": f32(0), "pi": f32(np.pi)}


def test_an_exported_atan2_is_zero_at_the_origin_and_otherwise_as_written(provider):
    im, re = (x.ravel() for x in np.meshgrid(*[f32([-2, -0.0, 0, 3, np.inf, np.nan])] * 2))
    case = Case(ATAN2, {"im": im, "re": re}, ANGLES, outputs="float[] y, float[] angle")
    y, angle = reference(case.model(True), case.feeds())
    want = np.where((im == 0) & (re == 0), f32(0), y)
    assert_close(run(case.model(True), case.feeds(), provider), [want, angle])


def test_the_phase_of_a_spectrum_is_finite_and_pi_for_a_negative_mean(provider):
    nodes = f"""s = STFT(x, step, window)
        re = Gather<axis=3>(s, first)  im = Gather<axis=3>(s, second)  {ATAN2}"""
    constants = {"step": 5, "window": f32(np.hanning(21)[:20]), "first": 0, "second": 1}
    signal = f32([[0], [-0.03], [0.03]]).repeat(100, 1)[..., None]
    case = on(signal, nodes, **constants, **ANGLES)
    (phase,) = run(case.model(False), case.feeds(), provider)
    assert np.isfinite(phase).all()
    assert not phase[0].any()
    assert_close(phase[1:, :, 0], f32([[np.pi], [0]]).repeat(17, 1))
