"""Scatter and its relatives, which write at indices given by another tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators import sliding
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_choice,
    check_length,
    check_rank,
    normalize_axis,
)
from preheat.compiler.frontend.onnx.operators.creation import require_lengths
from preheat.compiler.frontend.onnx.operators.gathering import below, checked, coordinate
from preheat.compiler.frontend.onnx.operators.top_k import floats_from, ordered
from preheat.compiler.frontend.onnx.registry import Dims, lowers
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType

_FOLDS = {"none": None, "add": Op.ADD, "mean": Op.ADD, "mul": Op.MUL, "max": Op.MAX, "min": Op.MIN}


@lowers("Scatter")
@lowers("ScatterElements")
def scatter_elements(
    context: Context,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Value:
    check(indices.rank == x.rank, "its data and indices differ in rank")
    updates = context.conform(updates, indices.shape, "the updates")
    coordinates = [ir.positions(indices.shape, n) for n in range(x.rank)]
    coordinates[normalize_axis(axis, x.rank)] = indices
    return scatter(context, x, updates, coordinates, reduction)


@lowers("ScatterND")
def scatter_nd(
    context: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    check_rank(indices, 1)
    depth = context.specialize(indices.shape[-1])
    check(depth <= x.rank, f"it has {depth} coordinates for rank {x.rank}")
    shape = (*indices.shape[:-1], *x.shape[depth:])
    picked = [coordinate(indices, which, shape) for which in range(depth)]
    passed = [ir.positions(shape, axis) for axis in range(indices.rank - 1, len(shape))]
    updates = context.conform(updates, shape, "the updates")
    return scatter(context, x, updates, [*picked, *passed], reduction)


@lowers("MaxUnpool")
def max_unpool(
    context: Context,
    x: Value,
    indices: Value,
    output_shape: Dims | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    slides = sliding.declared_slides(x, kernel_shape, strides, None, pads, "NOTSET")
    size = [(s.extent - 1) * s.stride + s.window - s.before - s.after for s in slides]
    shape = output_shape or (*x.shape[:2], *size)
    check_length("output_shape", shape, x.rank)
    require_lengths(context, shape)
    flat = checked(context.conform(indices, x.shape, "the indices"))
    return ir.reshape(
        scatter(context, ir.full([dims.product(shape)], 0, x.dtype), x, [flat]), shape
    )


@lowers("TensorScatter")
def tensor_scatter(
    context: Context,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    check_choice("mode", mode, "linear", "circular")
    axis = normalize_axis(axis, cache.rank)
    check(axis > 0 and update.rank == cache.rank, "its axis or its ranks do not fit")
    room, count = cache.shape[axis], update.shape[axis]
    context.require(dims.at_least(room, count), "it writes {} rows to a cache of {}", count, room)
    shape = (*cache.shape[:axis], count, *cache.shape[axis + 1 :])
    coordinates = [ir.positions(shape, n) for n in range(cache.rank)]
    if starts is not None:
        starts = context.conform(starts, shape[:1], "write_indices")
        if mode == "linear":
            coordinates[axis] += ir.broadcast(below(context, starts, room - count + 1), shape, [0])
        else:
            unwrapped = coordinates[axis] + ir.broadcast(starts, shape, [0])
            coordinates[axis] = ir.apply(Op.REM, unwrapped, ir.sizes([room], []))
    return scatter(context, cache, context.conform(update, shape, "the update"), coordinates)


def scatter(
    context: Context,
    base: Value,
    updates: Value,
    coordinates: Sequence[Value],
    reduction: str = "none",
) -> Value:
    def fold(op: Op | None, base: Value, updates: Value) -> Value:
        return ir.scatter(base, updates, coordinates, op, str(context.origin))

    check_choice("reduction", reduction, *_FOLDS)
    if not all(context.assume(dims.at_least(extent, 1)) for extent in base.shape):
        reason = "it writes {} elements into an empty tensor"
        context.require(dims.equal(updates.size, 0), reason, updates.size)
        return base
    op, dtype = _FOLDS[reduction], base.dtype
    if op is None:
        return fold(None, base, updates)
    check(not dtype.is_narrow, f"it cannot reduce {dtype}")
    if reduction == "mean":
        return _mean(fold, base, updates)
    if dtype.is_float and op in (Op.MAX, Op.MIN):
        keys = (ordered(x, nan_is_greatest=op is Op.MAX) for x in (base, updates))
        return floats_from(fold(op, *keys), dtype)
    # Devices have atomic instructions only for the wider types.
    wide = dtype.arithmetic if dtype.is_float or dtype.itemsize >= 4 else DType.INT32
    return fold(op, base.cast(wide), updates.cast(wide)).cast(dtype)


def _mean(fold: Callable[[Op, Value, Value], Value], base: Value, updates: Value) -> Value:
    check(base.dtype is not DType.BOOL, "it cannot average truth values")
    counts = fold(Op.ADD, *(ir.full(x.shape, 1, DType.INT64) for x in (base, updates)))
    if base.dtype.is_float:
        sums = fold(Op.ADD, base.cast(DType.FLOAT64), updates.cast(DType.FLOAT64))
        return (sums / counts.cast(DType.FLOAT64)).cast(base.dtype)
    # Summed as two halves, so that nothing overflows, and divided by long division.
    wide = [x.cast(DType.INT64 if x.dtype.lowest else DType.UINT64) for x in (base, updates)]
    high = fold(Op.ADD, *((x >> 32).cast(DType.INT64) for x in wide))
    low = fold(Op.ADD, *((x & 2**32 - 1).cast(DType.INT64) for x in wide))
    upper = high / counts - (ir.apply(Op.REM, high, counts) < 0).cast(DType.INT64)
    return ((upper << 32) + ((high - upper * counts << 32) + low) / counts).cast(base.dtype)
