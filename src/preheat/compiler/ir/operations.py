"""Concats, gathers, reductions, scatters, scans and top-k."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from preheat import dims
from preheat.compiler.ir import indexing
from preheat.compiler.ir.elementwise import DEFINITIONS, Op
from preheat.compiler.ir.heavy import Alias, Heavy
from preheat.compiler.ir.primitives import Concat, Gather, Iota, PartialReduce, Reduce
from preheat.compiler.ir.value import Value, apply, axes, broadcast, iota
from preheat.compiler.ir.views import insert_axes
from preheat.dims import Dim
from preheat.dtypes import Array, DType, Scalar


def concat(parts: Sequence[Value], axis: int) -> Value:
    shapes = {(*x.shape[:axis], *x.shape[axis + 1 :], x.dtype) for x in parts}
    assert len(shapes) == 1, f"cannot join {parts}"
    shape = list(parts[0].shape)
    shape[axis] = dims.total(x.shape[axis] for x in parts)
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
    """A `PartialReduce` in up to `most_parts` runs, of the least multiple of `step` that serves.

    The last runs may be empty.
    """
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


@dataclass(frozen=True)
class Scatter(Heavy):
    """A copy of the first operand, with the second written at the coordinates that follow it.

    Updates to one element are folded with `op`. With none, any one of them may win.
    """

    op: Op | None
    site: str

    aliases = (Alias(0, is_required=True),)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        base, updates, *coordinates = operands
        indexing.check(coordinates, shape, self.site)
        result = np.array(base)
        if self.op is None:
            result[tuple(coordinates)] = updates
        else:
            combine = DEFINITIONS[self.op]
            assert isinstance(combine, np.ufunc)
            combine.at(result, tuple(coordinates), updates)
        return result


def scatter(
    base: Value, updates: Value, coordinates: Sequence[Value], op: Op | None, site: str
) -> Value:
    """A `Scatter`. `base` must have elements, if `updates` does."""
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


@dataclass(frozen=True)
class Scan(Heavy):
    """The inclusive prefix sum (ADD) or product (MUL) along `axis`."""

    op: Op
    axis: int

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        (x,) = operands
        if self.op is Op.MUL:
            return np.cumprod(x, self.axis, x.dtype)
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        return np.cumsum(x, self.axis, wide).astype(x.dtype)


def scan(op: Op, x: Value, axis: int) -> Value:
    return x if x.shape[axis] in (0, 1) else Value(Scan(op, axis), (x,), x.dtype, x.shape)


@dataclass(frozen=True)
class TopK(Heavy):
    """The positions of the least keys along the last axis, least first, and the earlier of equals.

    The keys are uint32 or uint64.
    """

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        return np.argsort(operands[0], kind="stable")[..., : shape[-1]].astype(np.int64)


def top_k(keys: Value, count: Dim) -> Value:
    """A `TopK`, where `1 <= count <= keys.shape[-1]`. The keys are stored, as they are reread."""
    assert keys.dtype in (DType.UINT32, DType.UINT64)
    return Value(TopK(), (apply(Op.COPY, keys),), DType.INT64, (*keys.shape[:-1], count))
