"""The common views, each as a `Reindex`."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler.ir.primitives import Reindex
from preheat.compiler.ir.value import Value, axes, view
from preheat.dims import Dim, Shape
from preheat.dtypes import Scalar


def transpose(x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    new, old = axes(shape), axes(x.shape)
    index = tuple(new[list(order).index(axis)] for axis in range(x.rank))
    return Value(Reindex(index, inverse=tuple(old[axis] for axis in order)), (x,), x.dtype, shape)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """The same elements in row-major order. The caller answers for the sizes being equal."""
    shape = tuple(shape)
    # Sizes that are equal only under a guard do not cancel, so then no inverse can be trusted.
    inverse = _regroup(x.shape, shape) if dims.product(shape) == x.size else None
    return Value(Reindex(_regroup(shape, x.shape), inverse=inverse), (x,), x.dtype, shape)


def _regroup(shape: Shape, other: Shape) -> Shape:
    """The position in `other` that has the row-major offset of `axes(shape)`."""
    position = axes(shape)
    index: list[Dim] = []
    start = 0
    # Runs of axes with equal products map to each other, which keeps most formulas trivial.
    for stop in range(1, len(shape)):
        for end in range(len(index) + 1, len(other)):
            run = other[len(index) : end]
            if dims.product(shape[start:stop]) == dims.product(run):
                index += dims.unflatten(dims.flatten(position[start:stop], shape[start:stop]), run)
                start = stop
                break
    offset = dims.flatten(position[start:], shape[start:])
    return (*index, *dims.unflatten(offset, other[len(index) :]))


def insert_axes(x: Value, new_axes: Sequence[int]) -> Value:
    extents = iter(x.shape)
    rank = x.rank + len(new_axes)
    return reshape(x, [1 if axis in new_axes else next(extents) for axis in range(rank)])


def narrow(x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    shape = list(x.shape)
    shape[axis] = length
    index = list(axes(shape))
    index[axis] = start + index[axis] * step
    return view(x, shape, index)


def select(x: Value, axis: int, position: Dim) -> Value:
    """The slice at `position`, without `axis`."""
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    index = axes(shape)
    return view(x, shape, (*index[:axis], position, *index[axis:]))


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pad(x: Value, widths: Sequence[tuple[Dim, Dim]], fill: Scalar = 0) -> Value:
    """Surround the last axes with `fill`. A negative width crops."""
    widths = [*[(0, 0)] * (x.rank - len(widths)), *widths]
    shape = tuple(before + n + after for n, (before, after) in zip(x.shape, widths, strict=True))
    index = tuple(i - before for i, (before, _) in zip(axes(shape), widths, strict=True))
    valid = tuple(test for i, n in zip(index, x.shape, strict=True) for test in (i, n - 1 - i))
    return Value(Reindex(index, valid, fill), (x,), x.dtype, shape)


def spread(x: Value, axis: int, step: int) -> Value:
    """Put `step - 1` zeros between neighbours."""
    shape = list(x.shape)
    shape[axis] = (shape[axis] - 1) * step + 1
    index = list(axes(shape))
    on_element = -dims.mod(index[axis], step)
    index[axis] = dims.floordiv(index[axis], step)
    return Value(Reindex(tuple(index), (on_element,)), (x,), x.dtype, tuple(shape))


def window_count(extent: Dim, window: Dim, stride: int, dilation: int) -> Dim:
    return dims.floordiv(extent - (window - 1) * dilation - 1, stride) + 1


def windows(
    x: Value, window: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """Sliding windows over the last axes: `[..., *size]` gives `[..., *count, *window]`."""
    lead = x.rank - len(window)
    geometry = zip(x.shape[lead:], window, strides, dilations, strict=True)
    shape = (*x.shape[:lead], *(window_count(*along) for along in geometry), *window)
    position = axes(shape)
    slides = zip(position[lead : x.rank], position[x.rank :], strides, dilations, strict=True)
    index = [place * stride + tap * dilation for place, tap, stride, dilation in slides]
    return view(x, shape, (*position[:lead], *index))
