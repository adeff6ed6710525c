"""An integer divisor of 0 fails the call, and a 0 that is no element of the divisor does not."""

import numpy as np
import onnx
import pytest

from preheat import errors
from tests.support.layers import LAYERS
from tests.support.models import (
    CPU,
    assert_close,
    open_session,
    parse_model,
    plan_for,
    reference,
    run,
)
from tests.support.operators import Case, i64


def fails():
    message = r"Integer division by zero: the divisor of node .*\((Div|Mod)\)"
    return pytest.raises(errors.Fail, match=message)


def counting(*shape, dtype=np.int32):
    return (np.arange(np.prod(shape)).reshape(shape) % 5 + 1).astype(dtype)


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod=1>"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_a_zero_anywhere_fails_only_that_call(provider, operator, dtype):
    feeds = {"a": 7 * counting(37, dtype=dtype), "b": counting(37, dtype=dtype)}
    model = Case(f"y = {operator}(a, b)", feeds, outputs=f"{dtype.__name__}[] y").model(True)
    session = open_session(model, provider)
    for place in (0, 36):
        with fails():
            session.run(None, feeds | {"b": feeds["b"] * (np.arange(37) != place)})
        assert_close(session.run(None, feeds), reference(model, feeds))


# Each has `a` and `b` of [rows, 19]. Masked loads give zeros, which must not count.
FUSED = {
    "padded": "q = Div(a, b)  y = Pad(q, pads)",
    "joined": "q = Div(a, b)  y = Concat<axis=1>(a, q, b)",
    "stacked": "q = Mod(a, b)  y = Concat<axis=0>(a, q)",
    "transposed": "q = Div(a, b)  y = Transpose(q)",
    "gathered": "q = Div(a, b)  y = Gather<axis=1>(q, picks)",
    "summed along rows": "q = Div(a, b)  y = ReduceSum(q, one)",
    "summed along columns": "q = Div(a, b)  y = ReduceSum(q, zero)",
    "by a row's sum": "s = ReduceSum(b, one)  y = Div(a, s)",
    "by a column's sum": "s = ReduceSum(b, zero)  y = Div(a, s)",
    "by one number": "s = Gather(b, zero)  t = Gather<axis=1>(s, zero)  y = Mod(a, t)",
    "scanned": "q = Div(a, b)  y = CumSum(q, axis)",
    "ranked": "q = Div(a, b)  y, places = TopK(q, one)",
    "as coordinates": "q = Mod(a, b)  y = GatherElements<axis=1>(a, q)",
    "scattered": 'q = Mod(a, b)  y = ScatterElements<axis=1, reduction="add">(a, q, q)',
    "by a matmul": "c = Cast<to=2>(b)  p = MatMulInteger(c, codes)  y = Div(a, p)",
    "after a matmul": "c = Cast<to=2>(a)  p = MatMulInteger(c, codes)  y = Div(p, b)",
    "after a float matmul": """f = Cast<to=1>(a)  p = MatMul(f, weights)  n = Cast<to=6>(p)
        y = Div(n, b)""",
    "in attention's scores": """f = Cast<to=1>(a)  s = MatMul(f, weights)
        q = Div(a, b)  bias = Cast<to=1>(q)  t = Add(s, bias)  p = Softmax(t)
        o = MatMul(p, weights)  r = Round(o)  y = Cast<to=6>(r)""",
}
CONSTANTS = {
    "pads": i64([1, 2, 3, 4]),
    "picks": i64([18, 0, 0, 7]),
    "zero": i64([0]),
    "one": i64([1]),
    "axis": i64(1),
    "codes": np.ones((19, 19), np.uint8),
    "weights": np.ones((19, 19), np.float32),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_division_checks_only_real_elements(provider, name):
    text = f"g (int32[n, 19] a, int32[n, 19] b) => (int32[?, ?] y) {{ {FUSED[name]} }}"
    model = parse_model(text, CONSTANTS)
    session = open_session(model, provider)
    for rows in (1, 7, *[1031] * (provider == CPU)):
        feeds = {"a": counting(rows, 19) + 6, "b": counting(rows, 19)}
        assert_close(session.run(None, feeds), reference(model, feeds))
        with fails():
            session.run(None, feeds | {"b": 0 * feeds["b"]})


@pytest.mark.parametrize("name", LAYERS)
def test_no_template_checks_the_lanes_that_overhang_its_tiles(provider, name):
    layer = LAYERS[name]
    model, feeds = onnx.load_from_string(layer.model()), layer.calls()[0]
    graph, divisor = model.graph, np.ones(reference(layer.model(), feeds)[0].shape, np.int32)
    int32, declare = onnx.TensorProto.INT32, onnx.helper.make_tensor_value_info
    graph.node.append(onnx.helper.make_node("Cast", [graph.output[0].name], ["whole"], to=int32))
    graph.node.append(onnx.helper.make_node("Div", ["whole", "divisor"], ["quotient"]))
    graph.input.append(declare("divisor", int32, [None] * divisor.ndim))
    graph.output[0].CopyFrom(declare("quotient", int32, None))
    session = open_session(model.SerializeToString(), provider)
    session.run(None, feeds | {"divisor": divisor})
    divisor.flat[-1] = 0
    with fails():
        session.run(None, feeds | {"divisor": divisor})


def test_a_bad_index_is_blamed_and_not_the_zero_that_stands_in_for_its_element(provider):
    feeds = {"a": i64([1, 2]), "picks": i64([0, 5])}
    case = Case("b = Gather(a, picks)  y = Div(a, b)", feeds, outputs="int64[] y")
    with pytest.raises(errors.InvalidArgument, match=r"out of range in .*Gather"):
        run(case.model(True), feeds, provider)


@pytest.mark.parametrize(
    "use", ["y = ReduceSum(q)", "y = ReduceSum(q, zero)", "y = Concat<axis=0>(q, a)"]
)
@pytest.mark.parametrize("divisor", ["b", "zero"])
def test_a_zero_that_is_expanded_to_no_elements_does_not_fail(provider, divisor, use):
    text = f"""g (int64[n, 40] x, int64[1, 40] a, int64[1, 40] b) => (int64[?, ?] y) {{
        s = Shape(x)  p = Expand(a, s)  d = Expand({divisor}, s)  q = Div(p, d)  {use} }}"""
    model, ones = parse_model(text, {"zero": i64([0])}), np.ones((1, 40), np.int64)
    session, feeds = open_session(model, provider), {"x": ones[:0], "a": ones, "b": 0 * ones}
    assert_close(session.run(None, feeds), reference(model, feeds))
    with fails():
        session.run(None, feeds | {"x": ones})


def test_a_zero_in_a_branch_that_data_avoids_does_not_fail(provider):
    text = """g (int64[n] a, int64[n] b) => (int64[?] y) {
        least = ReduceMin<keepdims=0>(b)  safe = Greater(least, zero)
        y = If<then_branch = t () => (int64[?] p) { p = Div(a, b) },
               else_branch = e () => (int64[?] r) { r = Neg(a) }>(safe) }"""
    session = open_session(parse_model(text, {"zero": i64(0)}), provider)
    for b, want in [([2, 3], [3, 2]), ([2, 0], [-6, -6])]:
        assert_close(session.run(None, {"a": i64([6, 6]), "b": i64(b)}), [i64(want)])


@pytest.mark.parametrize("fed", ["", "a"])
def test_a_constant_zero_fails(provider, fed):
    tensors = {"a": i64([4, 5]), "b": i64([2, 0])}
    feeds = {name: tensors.pop(name) for name in fed}
    with fails():
        run(
            Case("y = Div(a, b)", feeds, tensors, outputs="int64[] y").model(False), feeds, provider
        )


def test_a_zero_in_a_branch_that_is_not_taken_does_not_fail(provider):
    text = """g (int64[n] x) => (int64[?] y) {
        n = Size(x)  long = Greater(n, one)
        y = If<then_branch = a () => (int64[?] p) { q = Div(one, zero)  p = Add(x, q) },
               else_branch = b () => (int64[?] r) { r = Neg(x) }>(long) }"""
    session = open_session(parse_model(text, {"one": i64(1), "zero": i64(0)}), provider)
    assert_close(session.run(None, {"x": i64([3])}), [i64([-3])])
    with fails():
        session.run(None, {"x": i64([3, 4])})


@pytest.mark.parametrize("use", ["y = Identity(q)", "y = Expand(twelve, q)"])
def test_a_size_of_zero_fails(provider, use):
    text = f"g (float[n] x) => (int64[?] y) {{ n = Shape(x)  q = Div(twelve, n)  {use} }}"
    model = parse_model(text, {"twelve": i64([12])})
    session, feeds = open_session(model, provider), {"x": np.ones(4, np.float32)}
    assert_close(session.run(None, feeds), reference(model, feeds))
    with fails():
        session.run(None, {"x": np.ones(0, np.float32)})


@pytest.mark.parametrize(
    "divisor",
    ["d = Identity(steps)", "n = Shape<end=1>(x)  d = Add(n, two)", "d = Expand(two, three)"],
)
def test_a_divisor_that_cannot_be_zero_is_not_checked(divisor):
    text = f"g (int64[n, 3] x) => (int64[?, ?] y) {{ {divisor}  y = Div(x, d) }}"
    constants = {"steps": i64([2, -3, 4]), "two": i64([2]), "three": i64([3])}
    assert plan_for(parse_model(text, constants)).error_sites == ()
