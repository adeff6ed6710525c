"""Rarer ways to move elements, some of which are graph breaks."""

import numpy as np

from preheat.dtypes import DType
from tests.random_graphs.builder import CALLS, SMALL, each, fixed, is_fixed
from tests.random_graphs.views import picks


def depth_to_space(g, x):
    if x.rank != 4 or not x.dtype.is_float or any(n % 4 for n in x.shape[1]):
        return None
    batch, channels, *image = x.shape
    shape = batch, each(lambda n: n // 4, channels), *(each(lambda n: 2 * n, a) for a in image)
    return g.node(
        "DepthToSpace", [x], shape=shape, blocksize=2, mode=g.random.choice(["DCR", "CRD"])
    )


def space_to_depth(g, x):
    if x.rank != 4 or not x.dtype.is_float or any(n % 2 for axis in x.shape[2:] for n in axis):
        return None
    batch, channels, *image = x.shape
    shape = batch, each(lambda n: 4 * n, channels), *(each(lambda n: n // 2, a) for a in image)
    return g.node("SpaceToDepth", [x], shape=shape, blocksize=2)


def reshape_by_inference(g, x):
    """Zeros copy the leading axes, and -1 takes what they and the last one leave."""
    if not x.rank or any(0 in axis for axis in x.shape):
        return None
    kept, last = g.random.randrange(x.rank), g.random.choice([1, 2, 3, 4, 8])
    rest = each(lambda *lengths: int(np.prod(lengths)), *x.shape[kept:])
    if any(n % last for n in rest):
        return None
    shape = (*x.shape[:kept], each(lambda n: n // last, rest), fixed(last))
    return g.node("Reshape", [x, g.constant([0] * kept + [-1, last])], shape=shape)


def swap_halves(g, x):
    if not (even := [at for at, axis in enumerate(x.shape) if all(n and n % 2 == 0 for n in axis)]):
        return None
    at = g.random.choice(even)
    half = x.shaped(x.with_axis(at, each(lambda n: n // 2, x.shape[at])))
    halves = g.node_of_many("Split", [x], [half, half], axis=at, num_outputs=2)
    g.tensors += halves
    return g.node("Concat", halves[::-1], shape=x.shape, axis=at)


def gather_rows(g, x):
    batch = g.random.randint(0, 1)
    if x.rank <= batch or 0 in x.shape[batch]:
        return None
    leading = (*x.shape[:batch], g.axis())
    chosen = g.cast(picks(g, x.shape[batch], [*leading, fixed(1)]), DType.INT64)
    shape = (*leading, *x.shape[batch + 1 :])
    return g.node("GatherND", [x, chosen], shape=shape, batch_dims=batch)


def overwrite_rows(g, x):
    if not x.rank or not (shortest := min(x.shape[0])):
        return None
    rows = g.random.sample(range(shortest), g.random.randint(1, min(shortest, 5)))
    places = g.fresh(DType.INT64, [fixed(len(rows)), fixed(1)], lambda *_: np.c_[rows])
    updates = g.fresh(x.dtype, x.with_axis(0, fixed(len(rows))))
    return g.node("ScatterND", [x, places, updates], bound=max(x.bound, SMALL))


def scatter_extreme(g, x):
    if not x.rank or 0 in x.shape[at := g.random.randrange(x.rank)]:
        return None
    x = g.summand(x, 1, [DType.FLOAT32, DType.INT32, DType.INT64])
    shape = x.with_axis(at, g.axis())
    operands = [x, picks(g, x.shape[at], shape), g.fresh(x.dtype, shape)]
    if not g.has_room_for(operands[-1]):
        return None
    how = {"axis": at, "reduction": g.random.choice(["max", "min"])}
    return g.node("ScatterElements", operands, bound=2 * SMALL, **how)


def one_hot(g, x):
    at, depth = g.random.randint(0, x.rank), g.random.choice([3, 9])
    values = g.constant(g.random.choice([[0, 1], [-1, 2]]), DType.FLOAT32)
    operands = [g.cast(g.small(x), DType.INT64), g.constant(depth), values]
    shape = (*x.shape[:at], fixed(depth), *x.shape[at:])
    return g.node("OneHot", operands, shape=shape, dtype=values.dtype, bound=2, axis=at)


def reverse_sequences(g, x):
    if x.rank < 2 or 0 in x.shape[time := g.random.randint(0, 1)]:
        return None

    def make(call, lengths):
        steps = x.shape[time]
        return g.numbers.integers(1, 1 + (min(steps) if call is None else steps[call]), lengths)

    lengths = g.fresh(DType.INT64, [x.shape[1 - time]], make)
    x = g.summand(x, 1, [DType.FLOAT32, DType.INT32, DType.INT64])
    return g.node("ReverseSequence", [x, lengths], time_axis=time, batch_axis=1 - time)


def restack(g, x):
    """Through a sequence."""
    if not x.rank or x.dtype is DType.BFLOAT16:
        return None
    at, to = g.random.randrange(x.rank), g.random.randrange(x.rank)
    if (
        not (is_fixed(axis := x.shape[at]) or g.style.steers_by_data)
        or not 0 < min(axis) <= max(axis) <= 9
    ):
        return None
    pieces = g.node("SplitToSequence", [x], axis=at, keepdims=0)
    shape = [*x.shape[:at], *x.shape[at + 1 :]]
    shape.insert(to, axis)
    return g.node("ConcatFromSequence", [pieces], shape=shape, axis=to, new_axis=1)


def keep_some(g, x):
    """The result's length depends on data."""
    if not (g.style.steers_by_data and x.rank) or g.depth:
        return None
    axis = x.shape[at := g.random.randrange(x.rank)]
    kept = tuple(g.random.randint(min(n, call < CALLS - 1), n) for call, n in enumerate(axis))
    mask = g.input(DType.BOOL, [axis], lambda call, n: g.numbers.permutation(n[0]) < kept[call])
    if g.chance(0.5):
        return g.node("Compress", [x, mask], shape=x.with_axis(at, kept), axis=at)
    found = g.node("Squeeze", [g.node("NonZero", [mask]), g.constant([0])])
    return g.node("Gather", [x, found], shape=x.with_axis(at, kept), axis=at)


STEPS = [depth_to_space, space_to_depth, reshape_by_inference, swap_halves, gather_rows]
STEPS += [overwrite_rows, scatter_extreme, one_hot, reverse_sequences, restack, keep_some]
