"""Slice pushdown keeps the meaning of any graph, and skips the rows that a model does not read."""

import numpy as np
import pytest

from preheat import dims
from preheat.compiler import ir, pipeline
from preheat.compiler.frontend.onnx import NeedsHost, lower, read_model
from preheat.compiler.ir import oracle
from preheat.compiler.passes import slice_pushdown
from preheat.compiler.passes.slice_pushdown import push_down_all_slices, push_down_slices
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.options import CompileOptions
from preheat.plan import GpuTarget
from tests.random_graphs.generate import generate
from tests.support.models import (
    CPU,
    assert_close,
    noise,
    open_session,
    parse_model,
    plan_for,
    random_feeds,
    reference,
)


def some_part(x, random):
    """One run or two of each static axis, and an end or every third of each free one."""
    for axis, extent in enumerate(x.shape):
        if not isinstance(extent, int):
            one = dims.minimum(extent, 1)
            choices = (0, one), (extent - one, one), (0, dims.ceildiv(extent, 3), 3), (0, extent)
            x = ir.narrow(x, axis, *choices[random.integers(len(choices))])
        elif extent > 1:
            count = random.choice([2, 4]) if extent > 3 else 2
            runs = np.sort(random.choice(extent + 1, count, replace=False)).reshape(-1, 2).tolist()
            x = ir.concat([ir.narrow(x, axis, start, stop - start) for start, stop in runs], axis)
    return x


def test_parts_of_random_graphs_are_as_they_were(monkeypatch):
    monkeypatch.setattr(slice_pushdown, "_LEAST_WORK", 0)
    changed = 0
    for seed in range(30):
        case, random = generate(seed, family="any"), np.random.default_rng(seed)
        feeds = case.calls[0]
        try:
            lowered = lower(read_model(case.model.SerializeToString()), feeds)
        except NeedsHost:
            continue
        sizes = lowered.signature.bind(feeds)
        graph = ir.Graph(tuple(some_part(x, random) for x in lowered.graph.outputs))
        for pushed in (push_down_all_slices(graph, {}), push_down_slices(graph)):
            assert_close(oracle.run(pushed, feeds, sizes), oracle.run(graph, feeds, sizes))
            changed += pushed.outputs != graph.outputs
    assert changed > 10


HALF = DType.FLOAT16
CONSTANTS = {
    **{name: noise(16, 16, seed=n, scale=0.3) for n, name in enumerate(["wq", "wk", "wv", "wo"])},
    "up": noise(16, 48, scale=0.3),
    "down": noise(48, 16, scale=0.3),
    "gain": noise(16),
    "table": noise(5, 16),
    "codes": noise(16, 16, scale=40).clip(-127, 127).astype(np.int8),
    "step": np.float32(1 / 64),
    "zero": np.uint8(128),
    "first": 0,
    "last": -1,
    "start": [0],
    "one": [1],
    "end": [-1],
    "beyond": [2**62],
    "heads": [0, 0, 2, 8],
    "joined": [0, 0, 16],
    "flat": [-1, 16],
}
LAYER = """layer (float[batch, length, 16] x) => (float[] y) {{
    q1 = MatMul(x, wq)  q2 = Reshape(q1, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k1 = MatMul(x, wk)  k2 = Reshape(k1, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v1 = MatMul(x, wv)  v2 = Reshape(v1, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
    scores = MatMul(q, k)  weights = Softmax(scores)  mixed = MatMul(weights, v)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)  a = Reshape(by_token, joined)
    {projection}
    sum = Add(o, x)  n = LayerNormalization(sum, gain)
    wide = MatMul(n, up)  active = Relu(wide)  narrow = MatMul(active, down)  h = Add(narrow, n)
    {ending}
}}"""
PLAIN = "o = MatMul(a, wo)"
FLATTENED = "rows = Reshape(a, flat)  p = Gemm(rows, wo)  shape = Shape(x)  o = Reshape(p, shape)"
QUANTISED = """c = QuantizeLinear(a, step, zero)  r = DequantizeLinear(c, step, zero)
    w = DequantizeLinear(codes, step)  o = MatMul(r, w)"""
FIRST, LAST = "y = Gather<axis = 1>(h, first)", "y = Gather<axis = 1>(h, last)"


def layer(projection, ending):
    return parse_model(LAYER.format(projection=projection, ending=ending), CONSTANTS)


def matmuls(model):
    """The rows and columns of each, with a batch of 3 and a length of 7."""
    lowered = lower(read_model(model), None)
    graph = pipeline.run_passes(lowered.graph, pipeline.portable_passes(DType.INT8))
    sizes = lowered.signature.bind(random_feeds(model, batch=3, length=7))
    found = (x for x in graph.values if isinstance(x.op, ir.Heavy) and x.op.tile_operands)
    return [(dims.evaluate(dims.product(x.shape[:-1]), sizes), x.shape[-1]) for x in found]


@pytest.mark.parametrize("projection", [PLAIN, FLATTENED, QUANTISED], ids=["3d", "2d", "int8"])
@pytest.mark.parametrize(
    "ending",
    [FIRST, LAST, "y = Slice(h, start, one, one)", "y = Slice(h, end, beyond, one)"],
    ids=["first", "last", "[:1]", "[-1:]"],
)
def test_all_after_the_keys_and_values_runs_for_one_token(projection, ending):
    assert matmuls(layer(projection, ending)) == [(21, 48), (6, 8), (3, 16), (3, 48), (3, 16)]


@pytest.mark.parametrize(("projection", "ending"), [(PLAIN, FIRST), (FLATTENED, LAST)])
def test_one_token_is_as_it_was_with_no_more_kernels(provider, projection, ending):
    model = layer(projection, ending)
    session = open_session(model, provider)
    for batch, length in [(3, 7), (1, 1)]:
        feeds = random_feeds(model, batch=batch, length=length)
        assert_close(session.run(None, feeds), reference(model, feeds))
    assert len(plan_for(model).steps) <= len(plan_for(layer(projection, "y = Relu(h)")).steps)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Gather<axis = 2>(h, first)",
        "y = Slice(h, one, beyond, one)",
        "mean = ReduceMean(h, one)  token = Slice(h, start, one, one)  y = Add(mean, token)",
        """c, scale, offset = DynamicQuantizeLinear(h)  r = DequantizeLinear(c, scale, offset)
        y = Gather<axis = 1>(r, first)""",
    ],
    ids=["a column", "nearly every row", "another reader", "a range over all rows"],
)
def test_a_graph_with_nothing_to_gain_is_left_alone(ending):
    graph = lower(read_model(layer(PLAIN, ending)), None).graph
    assert push_down_slices(graph) is graph


def test_a_tiny_matmul_is_left_alone():
    text = "g (float[2, 9, 16] x) => (float[] y) { h = MatMul(x, up)  " + FIRST + " }"
    graph = lower(read_model(parse_model(text, CONSTANTS)), None).graph
    assert push_down_slices(graph) is graph


def test_an_index_out_of_range_fails_though_its_row_is_not_read():
    text = """g (float[batch, length, 16] x, int64[batch, length] ids) => (float[] y) {
        p = MatMul(x, wq)  e = Gather(table, ids)  sum = Add(p, e)
        h = MatMul(sum, up)  y = Gather<axis = 1>(h, first)
    }"""
    model = parse_model(text, CONSTANTS)
    assert matmuls(model) == [(21, 16), (3, 48)]
    feeds = random_feeds(model, batch=3, length=7)
    feeds["ids"][2, 5] = 5
    with pytest.raises(InvalidArgument, match="Gather"):
        open_session(model, CPU).run(None, feeds)


def test_in_half_precision_the_residual_needs_no_second_copy():
    text = LAYER.format(projection=PLAIN, ending=FIRST).replace(
        "x) => (float[] y) {", "given) => (float[] y) { p = MatMul(given, wo)  x = Relu(p)"
    )
    lowered = lower(read_model(parse_model(text, CONSTANTS)), None)
    draft = pipeline.draft_for(lowered, GpuTarget.named("sm_90"), CompileOptions(precision=HALF))
    first = next(group for group in draft.schedule.groups if group.is_template)
    assert [x.dtype for x in first.stores] == [HALF]
