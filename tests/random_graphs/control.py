"""If, Loop and Scan, whose bodies are made of the same steps as the graph around them."""

from dataclasses import replace

from onnx import helper

from preheat.dtypes import DType
from tests.random_graphs.builder import SMALL, Tensor, fixed

_DEEPEST, _MOST_TRIPS = 2, 9


def branch(g, x):
    if g.depth == _DEEPEST or not (condition := _test(g, x)):
        return None
    bodies = {}
    for name in ("then_branch", "else_branch"):
        with g.subgraph() as nodes:
            bodies[name] = _body(g, nodes, [], [_changed(g, x)])
    return g.node_of_many("If", [condition], [_state(x)], **bodies)[0]


def loop(g, x):
    if g.depth == _DEEPEST:
        return None
    trips = fixed(g.random.randint(1, 3))
    count = g.constant(trips[0])
    short = [n for n, axis in enumerate(x.shape) if max(axis) <= _MOST_TRIPS]
    if short and g.chance(0.5):
        at = g.random.choice(short)
        trips, count = x.shape[at], g.node("Squeeze", [g.length(x, at)])
    may_stop = g.style.steers_by_data and g.chance(0.4)
    with g.subgraph() as nodes:
        counter = Tensor(g.name(), DType.INT64, (), _MOST_TRIPS)
        going, state = Tensor(g.name(), DType.BOOL, (), 1), replace(_state(x), name=g.name())
        g.tensors += counter, state
        changed = _changed(g, state)
        rows = [] if may_stop or 0 in trips or g.chance(0.5) else [g.grow(changed)]
        goes_on = _is_positive(g, changed) if may_stop else going
        body = _body(g, nodes, [counter, going, state], [goes_on, changed, *rows])
    results = [state, *(row.shaped((trips, *row.shape)) for row in rows)]
    operands = [count, g.constant(True, DType.BOOL), g.small(x)]
    return _last(g, g.node_of_many("Loop", operands, results, body=body))


def scan(g, x):
    if g.depth == _DEEPEST or not x.rank:
        return None
    trips = x.shape[at := g.random.randrange(x.rank)]
    if max(trips) > _MOST_TRIPS or 0 in trips:
        return None
    x = g.summand(x, 4)
    with g.subgraph() as nodes:
        like = _state(x).shaped((*x.shape[:at], *x.shape[at + 1 :]))
        state, item = (replace(like, name=g.name()) for _ in range(2))
        g.tensors += state, item
        changed = _changed(g, g.node("Add", [state, item], bound=4 * SMALL))
        row = g.grow(changed)
        body = _body(g, nodes, [state, item], [changed, row])
    to = g.random.randint(0, row.rank)
    results = [state, row.shaped((*row.shape[:to], trips, *row.shape[to:]))]
    how = {f"scan_{side}_directions": [g.random.randint(0, 1)] for side in ("input", "output")}
    how |= {"scan_input_axes": [at], "scan_output_axes": [to], "num_scan_inputs": 1}
    operands = [g.fresh(x.dtype, state.shape), x]
    return _last(g, g.node_of_many("Scan", operands, results, body=body, **how))


def _test(g, x):
    if g.style.steers_by_data and g.chance(0.5):
        return _is_positive(g, x)
    if not x.rank:
        return None
    at = g.random.randrange(x.rank)
    limit = g.constant([g.random.choice(x.shape[at])])
    return g.node(g.random.choice(["Less", "Equal"]), [g.length(x, at), limit], dtype=DType.BOOL)


def _is_positive(g, x):
    total = g.node("ReduceSum", [g.cast(g.small(x), DType.FLOAT32)], shape=(), keepdims=0)
    return g.node("Greater", [total, g.constant(0, total.dtype)], dtype=DType.BOOL)


def _state(x):
    return replace(x, bound=2 * SMALL)


def _changed(g, x):
    """A small tensor of the same type and shape, a few steps on."""
    y = x
    for _ in range(g.random.randint(1, 3)):
        y = g.grow(y, lambda z: z.shape == x.shape)
    return g.cast(g.small(y), x.dtype)


def _body(g, nodes, inputs, results):
    def declare(x):
        return helper.make_tensor_value_info(x.name, x.dtype.value, [None] * x.rank)

    outputs = [declare(g.node("Identity", [x])) for x in results]
    return helper.make_graph(nodes, g.name("body"), list(map(declare, inputs)), outputs)


def _last(g, results):
    g.tensors += results[:-1]
    return results[-1]


STEPS = [branch, loop, scan]
