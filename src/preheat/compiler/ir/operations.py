"""Type rules for the primitives that combine many elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from preheat import dims
from preheat.compiler.ir.primitives import (
    Attention,
    Concat,
    Conv,
    Gather,
    Iota,
    Matmul,
    PartialReduce,
    Reduce,
    Scan,
    Scatter,
    ScoreStep,
    TopK,
    WalkTrees,
)
from preheat.compiler.ir.value import Value, apply, axes, broadcast, iota
from preheat.compiler.ir.views import insert_axes, window_count
from preheat.dims import Dim
from preheat.dtypes import DType, Scalar
from preheat.reference.elementwise import Op
from preheat.reference.forest import Forest


def concat(parts: Sequence[Value], axis: int) -> Value:
    shapes = {(*x.shape[:axis], *x.shape[axis + 1 :], x.dtype) for x in parts}
    assert len(shapes) == 1, f"cannot join {parts}"
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return Value(Concat(axis), tuple(parts), parts[0].dtype, tuple(shape))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([insert_axes(x, [axis]) for x in parts], axis)


def gather(source: Value, coordinates: Sequence[Value], site: str) -> Value:
    (shape,) = {along.shape for along in coordinates}
    assert len(coordinates) == source.rank
    wide = [along.cast(DType.INT64) for along in coordinates]
    return Value(Gather(site), (source, *wide), source.dtype, shape)


def take(source: Value, picks: Value, axis: int, site: str) -> Value:
    """Replace `axis` by the axes of `picks`, which says where along it to read."""
    shape = (*source.shape[:axis], *picks.shape, *source.shape[axis + 1 :])
    passed = [iota(shape, position) for position in axes(shape)]
    stop = axis + picks.rank
    picked = broadcast(picks, shape, range(axis, stop))
    return gather(source, [*passed[:axis], picked, *passed[stop:]], site)


def reduce(op: Op, x: Value, over: Iterable[int], *, over_window: bool = False) -> Value:
    folded = tuple(sorted(over))
    shape = tuple(extent for axis, extent in enumerate(x.shape) if axis not in folded)
    return Value(Reduce(op, folded, over_window), (x,), x.dtype, shape)


def partial_reduce(op: Op, x: Value, over: Iterable[int], most_parts: int, step: int) -> Value:
    """The runs are the shortest multiple of `step` that is enough. The last may be empty."""
    folded = tuple(sorted(over))
    count = dims.product(x.shape[axis] for axis in folded)
    parts = dims.minimum(most_parts, dims.ceildiv(count, step))
    partial = PartialReduce(op, folded, dims.ceildiv(count, most_parts * step) * step)
    return Value(partial, (x,), x.dtype, (parts, *reduce(op, x, folded).shape))


def unreduce(reduced: Value, like: Value, over: Sequence[int]) -> Value:
    """Repeat the result of a reduction over the axes that it removed from `like`."""
    return broadcast(reduced, like.shape, [axis for axis in range(like.rank) if axis not in over])


def identity_of(op: Op, dtype: DType) -> Scalar:
    """What a reduction of no elements gives."""
    return {Op.ADD: 0, Op.MUL: 1, Op.MAX: dtype.lowest, Op.MIN: dtype.highest}[op]


def scatter(
    base: Value, updates: Value, coordinates: Sequence[Value], op: Op | None, site: str
) -> Value:
    """`base` must have elements, if `updates` does."""
    assert (base.dtype, base.rank) == (updates.dtype, len(coordinates))
    assert all(along.shape == updates.shape for along in coordinates)
    if 0 in updates.shape:
        return base
    wide = [along.cast(DType.INT64) for along in coordinates]
    return Value(Scatter(op, site), (base, updates, *wide), base.dtype, base.shape)


def passed_axes(scatter: Value) -> list[int]:
    """Axes of the updates that are also coordinates, so that along them no two can collide."""
    _, updates, *coordinates = scatter.inputs
    return [
        axis
        for axis, position in enumerate(axes(updates.shape))
        if position != 0 and any(along.op == Iota(position) for along in coordinates)
    ]


def scan(op: Op, x: Value, axis: int) -> Value:
    return x if x.shape[axis] in (0, 1) else Value(Scan(op, axis), (x,), x.dtype, x.shape)


def top_k(keys: Value, count: Dim) -> Value:
    """`count` must be from 1 to the length of the last axis. The keys are read many times."""
    assert keys.dtype in (DType.UINT32, DType.UINT64)
    return Value(TopK(), (apply(Op.COPY, keys),), DType.INT64, (*keys.shape[:-1], count))


def walk_trees(keys: Value, forest: Forest) -> Value:
    """The keys are read many times."""
    assert (keys.rank, keys.dtype.numpy) == (2, forest.nodes.low.dtype)
    shape = (len(forest.roots), keys.shape[0], forest.weights.shape[1])
    return Value(WalkTrees(forest), (apply(Op.COPY, keys),), DType.FLOAT64, shape)


def matmul(a: Value, b: Value) -> Value:
    groups = b.shape[:-2]
    assert (a.shape[: len(groups)], a.shape[-1]) == (groups, b.shape[-2])
    return Value(Matmul(), (a, b), _product_type(a, b), (*a.shape[:-1], b.shape[-1]))


def _product_type(a: Value, b: Value) -> DType:
    if {a.dtype, b.dtype} <= {DType.INT8, DType.UINT8}:
        return DType.INT32
    assert a.dtype is b.dtype
    return a.dtype


def conv(
    x: Value, weights: Value, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Value:
    assert x.shape[1] == weights.shape[1] * groups
    geometry = zip(x.shape[2:], weights.shape[2:], strides, dilations, strict=True)
    shape = (x.shape[0], weights.shape[0], *(window_count(*along) for along in geometry))
    op = Conv(tuple(strides), tuple(dilations), groups)
    return Value(op, (x, weights), _product_type(x, weights), shape)


def attention(
    q: Value,
    k: Value,
    v: Value,
    steps: Sequence[ScoreStep],
    extras: Sequence[Value],
    *,
    nan_to_zero: bool,
) -> Value:
    assert k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1])
    assert all(extra.shape == (*q.shape[:-1], k.shape[-2]) for extra in extras)
    op = Attention(tuple(steps), nan_to_zero)
    return Value(op, (q, k, v, *extras), v.dtype, (*q.shape[:-1], v.shape[-1]))
