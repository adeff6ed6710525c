"""Sizes that only the data can tell become symbols, so new values compile nothing."""

import numpy as np
import pytest

from preheat import errors
from preheat.compiler.frontend.onnx import NeedsHost, cut, lower, read_model
from preheat.plan import Segment
from tests.support.models import CPU, assert_close, noise, open_session, parse_model, reference, run

CONSTANTS = {
    "first": np.array([0]),
    "second": np.array([1]),
    "third": np.array([2]),
    "back": np.array([-1]),
    "four": np.array([4]),
    "zero": np.int64(0),
    "one": np.int64(1),
    "naught": np.float32(0),
    "half": np.float32(0.5),
    "w": noise(4, 4),
}
COUNT = "above = Greater(x, naught)  ones = Cast<to=7>(above)  n = ReduceSum<keepdims=0>(ones)"
LISTED = f"{COUNT}  k = Unsqueeze(n, first)"
BY_DATA = {
    "nonzero": "r = Relu(x)  at = NonZero(r)  t = Transpose(at)  g = GatherND(x, t)  y = Exp(g)",
    "compress": """s = ReduceMax<keepdims=0>(x, second)  keep = Greater(s, naught)
        rows = Compress<axis=0>(x, keep)  y = MatMul(rows, w)""",
    "unique": "r = Relu(x)  u, i, j, c = Unique<sorted=0>(r)  f = Cast<to=1>(c)  y = Mul(u, f)",
    "range": f"{COUNT}  r = Range(zero, n, one)  y = Cast<to=1>(r)",
    "fractional range": "r = Relu(x)  top = ReduceSum<keepdims=0>(r)  y = Range(naught, top, half)",
    "top k": f"{LISTED}  flat = Reshape(x, back)  y, i = TopK(flat, k)",
    "slice": f"{LISTED}  y = Slice(x, first, k)",
    "slice from the end": f"{LISTED}  start = Neg(k)  y = Slice(x, start, far)",
    "constant of shape": f"{LISTED}  s = Concat<axis=0>(k, four)  y = ConstantOfShape(s)",
    "expand": f"{LISTED}  s = Concat<axis=0>(k, second, second)  y = Expand(w, s)",
    "tile": f"{LISTED}  s = Concat<axis=0>(k, second)  y = Tile(x, s)",
    "pad": f"{LISTED}  s = Concat<axis=0>(k, first, second, first)  y = Pad(x, s)",
    "reshape": f"""{LISTED}  s = Concat<axis=0>(k, second)  t = Tile(x, s)
        shape = Concat<axis=0>(k, back)  y = Reshape(t, shape)""",
    "through floats": f"""{LISTED}  f = Cast<to=1>(k)  h = Add(f, half)  c = Ceil(h)
        stop = Cast<to=7>(c)  y = Slice(x, first, stop)""",
}


def model_of(body, inputs="float[rows, 4] x", outputs="float[] y", **more):
    words = set("".join(c if c.isalnum() else " " for c in body).split())
    known = CONSTANTS | {"far": np.array([2**63 - 1])} | more
    constants = {name: value for name, value in known.items() if name in words}
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", constants)


def with_positives(count, rows=20):
    x = -np.abs(noise(rows, 4))
    x[:count, 1] *= -1
    return {"x": x}


def assert_compiles_once(model, provider, calls, builds):
    session, counts = open_session(model, provider), []
    for feeds in calls:
        assert_close(session.run(None, feeds), reference(model, feeds))
        counts.append(len(builds))
    assert counts == counts[:1] * len(calls)
    return session


@pytest.mark.parametrize("name", BY_DATA)
def test_a_length_from_data_compiles_once(provider, name, builds):
    calls = [with_positives(5), with_positives(9, rows=12), with_positives(2)]
    assert_compiles_once(model_of(BY_DATA[name]), provider, calls, builds)


@pytest.mark.parametrize("name", sorted(BY_DATA.keys() - {"reshape"}))
def test_a_length_of_nought_or_one(name):
    model = model_of(BY_DATA[name])
    session = open_session(model, CPU)
    for feeds in map(with_positives, (0, 1, 3)):
        assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_length_in_an_input_needs_no_cut(provider, builds):
    body = "stop = Add(k, second)  top = Slice(x, first, stop)  y = MatMul(top, w)"
    model = model_of(body, "float[rows, 4] x, int64[1] k")
    calls = [{"x": noise(9, 4), "k": np.array([k])} for k in (3, 5, 2)]
    assert_compiles_once(model, provider, calls, builds)
    assert len(builds) == 1


def test_a_length_from_an_input_may_pass_through_shapes_and_floats(builds):
    body = """top = Slice(x, first, k)  s = Shape<end=1>(top)  f = Cast<to=1>(s)  h = Mul(f, half)
        stop = Cast<to=7>(h)  y = Slice(top, first, stop)"""
    calls = [{"x": noise(20, 4), "k": np.array([k])} for k in (9, 14, 5)]
    assert_compiles_once(model_of(body, "float[rows, 4] x, int64[1] k"), CPU, calls, builds)


def test_a_length_that_changes_sign_is_another_variant():
    model = model_of("y = Slice(x, first, k)", "float[rows, 4] x, int64[1] k")
    session = open_session(model, CPU)
    for k in (3, -2, 0, 2**63 - 1, -(2**63), 40, -40, 4):
        feeds = {"x": noise(9, 4), "k": np.array([k])}
        assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_length_that_does_not_fit_names_its_input():
    model = model_of("y, i = TopK(x, k)", "float[rows, 4] x, int64[1] k")
    with pytest.raises(errors.InvalidArgument, match=r"TopK.* 5 elements.* 'k' is \[5\]"):
        run(model, {"x": noise(2, 4), "k": np.array([5])}, CPU)


def test_computed_axes_compile_for_each_value_and_not_for_each_input(builds):
    body = f"{LISTED}  axes = Mod(k, third)  y = ReduceSum(x, axes)"
    model = model_of(body)
    session = open_session(model, CPU)
    for feeds in map(with_positives, range(6)):
        assert_close(session.run(None, feeds), reference(model, feeds))
    assert len(builds) == 3


DETECTOR = model_of(
    """map = Conv(image, filters)  cells = Reshape(map, grid)
    rows = Transpose<perm=[0, 2, 1]>(cells)
    squashed = Sigmoid(rows)  corners, chances = Split<axis=2>(squashed, parts)
    scores = Transpose<perm=[0, 2, 1]>(chances)
    picks = NonMaxSuppression(corners, scores, quota, half, floor)
    which = Gather<axis=1>(picks, two)  labels = Gather<axis=1>(picks, one)
    all = Squeeze(corners, first)  boxes = Gather(all, which)""",
    "float[1, 3, 8, 8] image",
    "float[] boxes, int64[] labels",
    filters=noise(6, 3, 3, 3, scale=0.3),
    grid=np.array([1, 6, -1]),
    parts=np.array([4, 2]),
    quota=np.array([30]),
    floor=np.float32(0.7),
    two=np.int64(2),
)


def test_a_detector_compiles_once(provider, builds):
    calls = [{"image": noise(1, 3, 8, 8, seed=seed)} for seed in range(4)]
    session = assert_compiles_once(DETECTOR, provider, calls, builds)
    assert len({len(session.run(None, feeds)[1]) for feeds in calls}) > 1
    assert len(builds) == 2


def test_lengths_that_never_change_are_compiled_into_later_segments(builds):
    run(DETECTOR, {"image": noise(1, 3, 8, 8)}, CPU)
    shapes = {"picks": (5, 3), "all": (36, 4)}
    fits = [
        builds[1].bind({name: np.zeros(shape) for name, shape in (shapes | change).items()})
        for change in ({}, {"picks": (7, 3)}, {"all": (37, 4)})
    ]
    assert [sizes is not None for sizes in fits] == [True, True, False]


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", [(500, 0.3, 0.1), (7, 0.5, -1), (500, 0.0, 0.5), (0, 0.5, 0)])
def test_suppression_matches_onnxruntime(centred, limits):
    model = model_of(
        f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, iou, floor)",
        "float[] boxes, float[] scores, int64 most, float iou, float floor",
        "int64[] y",
    )
    random = np.random.default_rng(0)
    feeds = {
        "boxes": random.integers(0, 30, (2, 400, 4)).astype(np.float32),
        "scores": random.integers(0, 200, (2, 3, 400)).astype(np.float32) / 200,
        "most": np.array(limits[0]),
        "iou": np.array(limits[1], np.float32),
        "floor": np.array(limits[2], np.float32),
    }
    assert_close(run(model, feeds, CPU), reference(model, feeds))


def test_regions_of_any_size_and_number_compile_once(builds):
    model = model_of(
        "y = RoiAlign<output_height=2, output_width=2>(x, rois, images)",
        "float[1, 2, 16, 16] x, float[n, 4] rois, int64[n] images",
    )
    calls = []
    for count, reach in [(20, 6), (3, 9), (17, 4)]:
        corner = np.abs(noise(count, 2))
        rois = np.concatenate([corner, corner + reach], 1)
        calls.append({"x": noise(1, 2, 16, 16), "rois": rois, "images": np.zeros(count, np.int64)})
    assert_compiles_once(model, CPU, calls, builds)


def test_many_cuts_make_one_flat_list_of_stages():
    steps = 300
    body = " ".join(
        f"""keep{n} = Greater(x{n}, naught)  some{n} = Compress(x{n}, keep{n})
        total{n} = ReduceSum(some{n})  k{n} = Cast<to=7>(total{n})
        x{n + 1} = Slice(some{n}, first, k{n})"""
        for n in range(steps)
    )
    model = read_model(model_of(body, "float[n] x0", f"float[] x{steps}"))
    with pytest.raises(NeedsHost) as need:
        lower(model, None)
    stages = cut(model, need.value).stages
    assert len(stages) == 3 * steps + 1
    assert max(len(x.inputs) for x in stages if isinstance(x, Segment)) <= 2
