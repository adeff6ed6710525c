"""Sizes that are worked out in floating point: one variant, which rounds as ONNX Runtime does."""

import itertools

import numpy as np
import onnx
import pytest

from preheat import dims, errors
from preheat.cache.encoding import decode, encode
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir import oracle
from tests.support.models import (
    CPU,
    assert_close,
    noise,
    open_session,
    parse_model,
    reference,
    reference_session,
)

NUMBERS = {
    **{f"f{n}": np.float32([n]) for n in (0, 1, 2, 3, 7, 50, 300)},
    **{name: np.float32([x]) for name, x in {"tenth": 0.1, "most": 0.7, "half": 0.5}.items()},
    "ones": np.float32([1, 1]),
    "wide": np.float64([0.7]),
}
FORMULAS = {
    "window": "q = Div(f, f7)  c = Ceil(q)  r = Mul(c, f7)",
    "halves": "a = Mul(f, half)  b = Add(a, half)  r = Floor(b)",
    "inexact": "r = Mul(f, most)",
    "there and back": "a = Mul(f, tenth)  r = Div(a, tenth)",
    "nested quotients": "a = Div(f, f7)  b = Mul(a, f7)  r = Ceil(b)",
    "ties": "a = Div(f, f2)  r = Round(a)",
    "double": "d = Cast<to=11>(f)  r = Mul(d, wide)",
    "root": "r = Sqrt(f)",
    "by a size": "a = Add(f, f1)  r = Div(f300, a)",
    "negative": "a = Sub(f, f50)  r = Div(a, f3)",
    "negative and inexact": "a = Sub(f50, f)  r = Mul(a, most)",
    "clipped": "a = Mul(f, most)  b = Min(a, f50)  r = Max(b, f3)",
    "chosen": "a = Mul(f, most)  low = Less(a, f50)  r = Where(low, a, f7)",
    "longest": "a = Mul(f, most)  b = Concat<axis=0>(a, f7)  r = ReduceMax(b)",
    "power of two": "a = Log(f)  b = Log(f2)  c = Div(a, b)  d = Ceil(c)  r = Pow(f2, d)",
}


def variants_for(model, calls):
    """Checks each call against ONNX Runtime, and gives the variants that they needed."""
    variants, parsed = [], read_model(model)
    peer = reference_session(model)
    for feeds in calls:
        lowered = next((x for x in variants if x.signature.bind(feeds) is not None), None)
        if lowered is None:
            variants.append(lowered := lower(parsed, feeds))
        got = oracle.run(lowered.graph, feeds, lowered.signature.bind(feeds))
        assert_close(got, peer.run(None, feeds), 1e-4)
    return variants


def sized_by(formula):
    nodes = f"""
        s = Shape(x)  f = Cast<to=1>(s)  {formula}  n = Cast<to=7>(r)
        shifted = Add(n, room)  y = ConstantOfShape(shifted)"""
    return parse_model(f"g (float[n] x) => (float[] y) {{ {nodes} }}", NUMBERS | {"room": [200]})


@pytest.mark.parametrize("name", FORMULAS)
def test_a_size_is_rounded_as_in_onnxruntime(name):
    calls = [{"x": np.zeros(n, np.float32)} for n in range(1, 150)]
    has_two_sides = name.startswith("negative") or name == "chosen"
    assert len(variants_for(sized_by(FORMULAS[name]), calls)) <= 1 + has_two_sides


def test_a_power_of_two_is_not_rounded_up_to_the_next():
    """On some CPUs, NumPy's float32 logarithm of 8192 is too large in its last bit."""
    calls = [{"x": np.zeros(2**n, np.float32)} for n in range(1, 21)]
    assert len(variants_for(sized_by(FORMULAS["power of two"]), calls)) == 1
    fixed = onnx.load_from_string(sized_by(FORMULAS["power of two"]))
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 8192
    assert variants_for(fixed.SerializeToString(), [{"x": np.zeros(8192, np.float32)}])


@pytest.mark.parametrize("function", ["Atan", "Cos", "Exp", "Log", "Sin", "Tanh"])
def test_a_size_is_the_same_whether_it_is_folded_or_computed(function):
    """The last bit of the function's result decides each size."""
    nodes = f"""
        s = Shape(x)  f = Cast<to=1>(s)  a = Div(f, f50)  b = {function}(a)
        c = Mul(b, bits)  y = Cast<to=7>(c)  z = ConstantOfShape(y)  n = Shape(z)"""
    constants = NUMBERS | {"bits": np.float32([2**30])}

    def length(axis, feeds):
        model = parse_model(f"g (float[{axis}] x) => (int64[] n) {{ {nodes} }}", constants)
        lowered = lower(read_model(model), feeds)
        return oracle.run(lowered.graph, feeds, lowered.signature.bind(feeds))[0]

    for n in range(51, 75):
        feeds = {"x": np.zeros(n, np.float32)}
        assert length(n, feeds) == length("m", feeds)


def test_exact_arithmetic_is_a_plain_formula_until_float32_rounds():
    model, parsed = sized_by(FORMULAS["window"]), read_model(sized_by(FORMULAS["window"]))
    small, large = ({"x": np.broadcast_to(np.float32(0), [n])} for n in (30, 2**24 + 7))
    lowered = lower(parsed, small)
    assert str(lowered.graph.outputs[0].shape[0]) == "7*((s0 + 6) // 7) + 200"
    assert lowered.signature.bind(large) is None
    (length,) = lower(parsed, large).graph.outputs[0].shape
    assert dims.evaluate(length, {"s0": 2**24 + 7}) == len(reference(model, large)[0])


def test_a_computed_size_survives_the_cache():
    (length,) = lower(read_model(sized_by(FORMULAS["clipped"])), None).graph.outputs[0].shape
    assert decode(encode(length)) == length


def test_a_size_that_is_not_finite_is_the_calls_fault():
    session = open_session(sized_by("a = Sub(f, f7)  r = Div(f300, a)"), CPU)
    assert session.run(None, {"x": noise(10)})[0].shape == (300,)
    with pytest.raises(errors.InvalidArgument, match="Check axis 0 of input 'x'"):
        session.run(None, {"x": noise(7)})


@pytest.mark.parametrize(
    "nodes",
    [
        "step = Div(f1, f)  y = Range(f0, most, step)",
        "stop = Mul(f, most)  y = Range(half, stop, f1)",
        "stop = Div(f, f2)  y = Range(f0, stop, f1)",
    ],
)
def test_a_range_of_floats_has_one_variant(nodes):
    scalars = {name: x.reshape(()) for name, x in NUMBERS.items() if x.size == 1}
    text = f"g (float[n] x) => (float[] y) {{ s = Size(x)  f = Cast<to=1>(s)  {nodes} }}"
    calls = [{"x": noise(n)} for n in range(1, 80)]
    assert len(variants_for(parse_model(text, scalars), calls)) == 1


def resize(nodes, attributes, operands='"", scales', **constants):
    nodes += f" y = Resize<{attributes}>(x, {operands})"
    text = f"g (float[1, 2, h, w] x) => (float[] y) {{ {nodes} }}"
    return parse_model(text, NUMBERS | constants, opset=19)


def images(heights, widths):
    return [{"x": noise(1, 2, h, w)} for h, w in itertools.product(heights, widths)]


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 1.1, 2**0.5])
def test_resize_by_any_constant_has_one_variant(scale):
    model = resize("", 'mode="linear"', scales=np.float32([1, 1, scale, scale]))
    assert len(variants_for(model, images(range(10, 70), [20, 30]))) == 1


TO_FIT = """
    s = Shape<start=2>(x)  f = Cast<to=1>(s)  longest = ReduceMax(f)  r = Div(f50, longest)
    scales = Concat<axis=0>(ones, r, r)"""
RULES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_a_computed_scale_has_one_variant(mode, rule):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{rule}", nearest_mode="floor"'
    assert len(variants_for(resize(TO_FIT, attributes), images(range(9, 80, 3), [13, 35]))) == 1


def test_the_first_resize_rounds_by_whether_it_shrinks():
    model = parse_model(
        """g (float[1, 2, h, w] x) => (float[] y) {
            s = Shape(x)  f = Cast<to=1>(s)  scales = Div(wanted, f)  y = Resize(x, scales) }""",
        {"wanted": np.float32([1, 2, 31, 23])},
        opset=10,
    )
    assert len(variants_for(model, images(range(9, 60, 2), [13, 35]))) <= 6


def test_a_computed_scale_that_is_whole_is_a_constant():
    nodes = "s = Shape(x)  f = Cast<to=1>(s)  g = Mul(f, by)  scales = Div(g, f)"
    model = resize(nodes, 'mode="nearest"', by=np.float32([1, 1, 2, 2]))
    (lowered,) = variants_for(model, images(range(3, 9), [5]))
    assert list(map(str, lowered.graph.outputs[0].shape)) == ["1", "2", "2*s0", "2*s1"]


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio_has_a_variant_for_each_orientation(policy):
    attributes = f'mode="linear", axes=[2, 3], keep_aspect_ratio_policy="{policy}"'
    model = resize("", attributes, '"", "", sizes', sizes=[21, 30])
    assert len(variants_for(model, images(range(8, 50), [12, 28, 45]))) == 2


@pytest.mark.parametrize(
    "model",
    [
        resize("", 'mode="linear"', scales=np.float32([1, 1, 0.7, 1 / 3])),
        resize(TO_FIT, 'mode="linear"'),
        resize(TO_FIT, 'mode="nearest"'),
    ],
    ids=["constant", "linear", "nearest"],
)
def test_kernels_take_computed_sizes(model, provider):
    session = open_session(model, provider)
    for feeds in images([9, 30, 77], [13, 60]):
        assert_close(session.run(None, feeds), reference(model, feeds), 1e-4)
    assert len(session._engine.variants) == 1


def test_kernels_take_the_hosts_scale_bit_for_bit(provider):
    """A kernel that worked it out again would fuse the multiply and add, and break ties anew."""
    nodes = """s = Shape<start=2>(x)  f = Cast<to=1>(s)  a = Mul(f, tenth)  r = Add(a, most)
        scales = Concat<axis=0>(ones, r)"""
    mode = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
    model = resize(nodes, mode)
    session, peer = open_session(model, provider), reference_session(model)
    for feeds in images(range(4, 40 if provider == CPU else 16), [5]):
        np.testing.assert_array_equal(session.run(None, feeds)[0], peer.run(None, feeds)[0])
