"""Steps that compute each element from its own position, or from a reduction."""

import math
from dataclasses import replace

from preheat.dtypes import DType
from tests.random_graphs.builder import SMALL, SPARSE, fixed


def convert(g, x):
    return g.cast(x, g.random.choice(g.style.types))


def unary(g, x):
    if x.dtype is DType.BOOL:
        return g.node("Not", [x])
    signed = ["Neg", "Relu"] if x.dtype.lowest else []
    return g.node(g.random.choice(["Abs", "Sign", *signed]), [x])


def binary(g, x):
    x = g.small(x)
    y = g.partner(x)
    if x.dtype is DType.BOOL:
        return g.node(g.random.choice(["And", "Or", "Xor"]), [x, y])
    bounds = dict.fromkeys(["Add", "Max", "Min"], x.bound + y.bound)
    bounds["Mul"] = x.bound * y.bound
    if x.dtype.lowest:
        bounds["Sub"] = x.bound + y.bound
    if x.dtype.is_integer and g.chance(0.3):
        divisor = g.constant(g.random.choice([2, 3, -3 if x.dtype.lowest else 1]), x.dtype)
        return g.node(g.random.choice(["Div", "Mod"]), [x, divisor])
    op_type = g.random.choice(list(bounds))
    return g.node(op_type, g.random.sample([x, y], 2), shape=x.shape, bound=bounds[op_type])


def select(g, x):
    if x.dtype is DType.BOOL:
        return None
    comparison = g.random.choice(["Less", "Equal", "GreaterOrEqual"])
    test = g.node(comparison, [x, g.partner(x)], dtype=DType.BOOL)
    if g.chance(0.2):
        return test
    options = g.random.sample([x, g.partner(x)], 2)
    return g.node("Where", [test, *options], dtype=x.dtype, bound=max(y.bound for y in options))


def clip(g, x):
    if x.dtype is DType.BOOL:
        return None
    low, high = g.random.choice([0, -2 if x.dtype.lowest else 1]), g.random.choice([2, 6])
    return g.node("Clip", [x, g.constant(low, x.dtype), g.constant(high, x.dtype)], bound=6)


def halve(g, x):
    if not x.dtype.is_float:
        return None
    op_type, by = g.random.choice([("Div", 2), ("Mul", 0.5), ("Mul", -0.25)])
    fraction = g.node(op_type, [x, g.constant(by, x.dtype)])
    return g.node(g.random.choice(["Floor", "Ceil", "Round"]), [fraction])


def mask_by_position(g, x):
    if not x.rank or x.dtype is DType.BOOL:
        return None
    at = g.random.randrange(x.rank)
    length = g.node("Squeeze", [g.length(x, at)])
    positions = g.node("Range", [g.constant(0), length, g.constant(1)])
    if trailing := list(range(1, x.rank - at)):
        positions = g.node("Unsqueeze", [positions, g.constant(trailing)])
    limit = g.random.choice([g.constant(2), g.node("Div", [length, g.constant(2)])])
    options = g.random.sample([x, g.partner(x)], 2)
    test, bound = g.node("Less", [positions, limit]), max(y.bound for y in options)
    return g.node("Where", [test, *options], shape=x.shape, dtype=x.dtype, bound=bound)


def requantise(g, x):
    if x.dtype is not DType.FLOAT32:
        return None
    x, codes = g.small(x), g.random.choice([DType.INT8, DType.UINT8])
    how = [g.constant(g.random.choice([1, 2]), x.dtype), g.constant(g.random.choice([0, 3]), codes)]
    return g.node("DequantizeLinear", [g.node("QuantizeLinear", [x, *how]), *how], bound=2 * SMALL)


def reduce(g, x, keep=None):
    if not x.rank:
        return None
    some = g.random.sample(range(x.rank), g.random.randint(1, min(x.rank, 3)))
    axes = g.random.choice([some, some, [x.rank - 1], list(range(max(1, x.rank - 1)))])
    keep = g.chance(0.5) if keep is None else keep
    count = math.prod(max(x.shape[number]) for number in axes)
    op_type = g.random.choice(["ReduceSum", "ReduceSum", "ReduceL1", "ReduceMax", "ReduceMin"])
    if op_type in ("ReduceSum", "ReduceL1"):
        if x.dtype.is_half and count > SPARSE and g.chance(0.6):
            x, count = g.thinned(x, axes), SPARSE
        x = g.summand(x, count)
        x = replace(x, bound=x.bound * max(1, count))
    elif x.dtype in (DType.INT16, DType.UINT16) or any(0 in x.shape[n] for n in axes):
        return None
    shape = [fixed(1) if n in axes else a for n, a in enumerate(x.shape) if keep or n not in axes]
    return g.node(op_type, [x, g.constant(axes)], shape=shape, keepdims=int(keep))


def centre(g, x):
    """The pattern of a norm: a row meets its own reduction."""
    if x.dtype is DType.BOOL or (folded := reduce(g, x, keep=True)) is None:
        return None
    x, folded = g.small(x), g.small(g.cast(folded, x.dtype))
    return g.node("Add", [x, folded], bound=x.bound + folded.bound)


def arg_max(g, x):
    if not x.rank or x.dtype is DType.BOOL or 0 in x.shape[at := g.random.randrange(x.rank)]:
        return None
    return g.node(
        g.random.choice(["ArgMax", "ArgMin"]),
        [x],
        shape=x.with_axis(at, fixed(1)),
        dtype=DType.INT64,
        bound=max(x.shape[at]),
        axis=at,
        select_last_index=g.random.randint(0, 1),
    )


def running_sum(g, x):
    if not x.rank:
        return None
    at = g.random.randrange(x.rank)
    x = g.summand(x, count := max(1, *x.shape[at]))
    flags = {name: g.random.randint(0, 1) for name in ("exclusive", "reverse")}
    return g.node("CumSum", [x, g.constant(at)], bound=x.bound * count, **flags)


def top(g, x):
    if not x.rank or x.dtype is DType.BOOL or 0 in x.shape[at := g.random.randrange(x.rank)]:
        return None
    if x.dtype is DType.BFLOAT16:
        x = g.cast(x, DType.FLOAT32)
    count = g.random.randint(1, min(*x.shape[at], 5))
    values = x.shaped(x.with_axis(at, fixed(count)))
    results = values, replace(values, dtype=DType.INT64, bound=max(x.shape[at]))
    how = {"axis": at, "largest": g.random.randint(0, 1)}
    return g.random.choice(g.node_of_many("TopK", [x, g.constant([count])], results, **how))


ELEMENTWISE = [convert, unary, binary, binary, binary, select, clip, halve, mask_by_position]
STEPS = [
    *ELEMENTWISE,
    requantise,
    reduce,
    reduce,
    reduce,
    centre,
    centre,
    arg_max,
    running_sum,
    top,
]
