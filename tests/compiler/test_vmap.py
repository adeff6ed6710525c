"""A batched graph gives each row what the graph gives it alone, at its own size."""

import numpy as np
import pytest

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir import oracle
from preheat.compiler.passes.masks import fold_masks
from preheat.compiler.passes.simplify import simplifier
from preheat.compiler.passes.vmap import Ragged, Vmap
from preheat.dtypes import DType
from tests.support.models import noise, parse_model

LENGTHS, CAPACITY = [0, 5, 1, 3], 12
_CONSTANTS = {"table": noise(7, 4), "w": noise(4, 4), "stack": noise(2, 2, 3), "index": [[2, 0]]}
_CONSTANTS |= {"zero": [0], "one": [1], "last": [-1], "far": [99], "halves": [2, 1, 2]}
_CONSTANTS |= {"nought": 0, "unit": 1, "two": 2, "sixty": 60}
_PREAMBLE = """
    p = Shape<end = 1>(past)  n = Add(p, one)  count = Squeeze(n)  keys = Range(nought, count, unit)
    ones = Expand(unit, n)  rows = Slice(table, zero, n)
"""
"""`x` is a row's data. `keys`, `ones` and `rows` are as long as its past, and one more."""
BODIES = {
    "a slice of a table": "row = Slice(table, p, n)  y = Add(x, row)",
    "a size as data": "f = Cast<to = 1>(n)  y = Div(x, f)",
    "a sum along a ragged axis": "z = Mul(rows, x)  y = ReduceSum(z, zero)",
    "a softmax along one": """z = Mul(rows, x)  s = Softmax<axis = 0>(z)
        t = Mul(s, rows)  y = ReduceMax(t, zero)""",
    "a ragged concat": """j = Concat<axis = 0>(rows, x, rows)  c = CumSum(j, nought)
        y = ReduceMin(c, zero)""",
    "a gather from the end": """z = Mul(rows, x)  i = ArgMax<axis = 1, keepdims = 0>(x)
        m = Min(i, p)  b = Sub(last, m)  y = Gather(z, b)""",
    "a gather that fails in the padding": "g = Gather(table, keys)  y = ReduceSum(g, zero)",
    "a divisor that is 0 there": """d = Sub(n, keys)  q = Div(sixty, d)  s = ReduceSum(q)
        y = Cast<to = 1>(s)""",
    "a reshape that mixes in the length": """t = Transpose(rows)  f = Reshape(t, last)
        c = CumSum(f, nought)  y = ReduceMax(c)""",
    "a bias for each pair": """k = Unsqueeze(keys, one)  d = Sub(k, keys)  a = Abs(d)
        b = Gather(table, a)  r = Slice(b, last, far)  m = Mul(r, x)  y = ReduceSum(m, one)""",
    "positions from a mask": """c = CumSum(ones, nought)  e = Slice(c, last, far)
        s = ReduceSum(ones)  i = Add(e, s)  h = Div(i, two)  y = Gather(table, h)""",
    "dynamic quantisation": "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
    "matmuls": """a = MatMul(x, w)  t = Transpose(a)  o = MatMul(t, x)  u = MatMul(x, o)
        v = Reshape(u, halves)  y = MatMul(v, stack)""",
    "top-k and a scatter": """k = Add(one, one)  v, i = TopK(x, k)
        y = ScatterElements<axis = 1>(x, index, v)""",
}


def one_row(body):
    text = f"g (float[1, 4] x, float[p] past) => (float[] y) {{ {_PREAMBLE} {body} }}"
    return lower(read_model(parse_model(text, _CONSTANTS)), None, {"past": (2,)})


def batch_of(graph, lowered):
    rows = dims.Symbol("s0").expr  # The row's own symbol has this name too.
    lengths = ir.Value(ir.Input("lengths"), (), DType.INT64, (rows,))
    each = Vmap(rows, {dims.as_atom(lowered.assumptions.sizes["s0"]): Ragged(lengths, CAPACITY)})
    for value in (x for x in graph.values if x.op == ir.Input("x")):
        each.bind(value, ir.Value(value.op, (), value.dtype, (rows, *value.shape)))
    return simplifier().graph(ir.Graph((each(*graph.outputs),)))


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_each_row_gets_its_own_result(name, folds):
    lowered = one_row(BODIES[name])
    batched = batch_of(fold_masks(lowered.graph) if folds else lowered.graph, lowered)
    xs = noise(len(LENGTHS), 1, 4) * np.float32([1, 9, 0.1, 3])[:, None, None]
    (got,) = oracle.run(batched, {"x": xs, "lengths": np.array(LENGTHS)}, {"s0": len(xs)})
    for found, x, length in zip(got, xs, LENGTHS, strict=True):
        (want,) = oracle.run(lowered.graph, {"x": x}, {"s0": length})
        np.testing.assert_allclose(found, want, 1e-5, 1e-6, strict=True)


def test_a_bias_for_each_pair_is_computed_for_the_last_query_alone():
    graph = fold_masks(one_row(BODIES["a bias for each pair"]).graph)
    assert max(sum(not isinstance(n, int) for n in x.shape) for x in graph.values) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ReduceSum(past)", "this use of the input 'past'"),
        ("t = Transpose(rows)  y = MatMul(t, rows)", "a batch of the Matmul"),
    ],
)
def test_what_cannot_be_batched_is_refused(body, message):
    lowered = one_row(body)
    with pytest.raises(errors.NotImplemented, match=message):
        batch_of(lowered.graph, lowered)
