"""Linear and cubic interpolation, as a weighted sum of the nearby pixels (the taps)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType


class Taps(NamedTuple):
    """The pixels that each sample reads along one axis, and their weights: both `[..., taps]`."""

    cells: Value
    weights: Value

    def within(self, extent: Dim) -> Taps:
        """These taps, with a weight of 0 for any that is outside the axis."""
        inside = (self.cells >= 0) & (self.cells < length_as(extent, DType.INT64))
        return Taps(self.cells, ir.where(inside, self.weights, 0))


def length_as(extent: Dim, dtype: DType) -> Value:
    return ir.sizes([extent], []).cast(dtype)


def tent(distance: Value) -> Value:
    """The kernel of linear interpolation."""
    return (1 - distance).at_least(0)


def cubic(distance: Value, a: float = -0.75) -> Value:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ir.where(distance < 1, near, ir.where(distance >= 2, 0, far))


def split(position: Value) -> tuple[Value, Value]:
    """The cell at or before `position`, and the fraction that is left."""
    whole = ir.apply(Op.FLOOR, position)
    return cell_of(whole), position - whole


def cell_of(whole: Value) -> Value:
    """A whole float as an int64 index. NaN and huge values stay out of range, with no overflow."""
    return ir.where(whole > -(2.0**30), whole, -(2.0**30)).at_most(2.0**30).cast(DType.INT64)


def taps_around(
    cell: Value, fraction: Value, radius: Dim, weight: Callable[[Value], Value]
) -> Taps:
    """`radius` taps on either side of `cell + fraction`, each weighted by its distance."""
    steps = ir.iota([2 * radius], ir.axes([2 * radius])[0] - radius + 1)
    cell, fraction = (ir.insert_axes(x, [x.rank]) for x in (cell, fraction))
    return Taps(cell + steps, weight(abs(steps.cast(fraction.dtype) - fraction)))


def clamped(cells: Value, extent: Dim) -> Value:
    return cells.at_least(0).at_most(length_as(extent - 1, DType.INT64))


def sample(
    context: Context,
    x: Value,
    shape: Sequence[Dim],
    leading: Sequence[Value],
    taps: Sequence[Taps],
    fold: Op = Op.ADD,
) -> Value:
    """Interpolates `x`. `leading` indexes its first axes, and `taps` each of the rest.

    All of them broadcast to `shape`, which is the result's.
    """
    rank, extents = len(shape), x.shape[len(leading) :]
    for extent in extents:
        context.require(dims.at_least(extent, 1), "it samples an axis of length {}", extent)
    whole = (*shape, *(along.cells.shape[-1] for along in taps))
    coordinates = [ir.broadcast(along, whole, range(rank)) for along in leading]
    factors = []
    for axis, (along, extent) in enumerate(zip(taps, extents, strict=True), rank):
        coordinates.append(ir.broadcast(clamped(along.cells, extent), whole, [*range(rank), axis]))
        factors.append(ir.broadcast(along.weights, whole, [*range(rank), axis]))
    weights = functools.reduce(Value.__mul__, factors)
    cells = ir.gather(x, coordinates, str(context.origin)).cast(weights.dtype)
    terms = ir.where(weights.equals(0), 0, cells * weights)
    return ir.reduce(fold, terms, range(rank, len(whole)), over_window=True)
