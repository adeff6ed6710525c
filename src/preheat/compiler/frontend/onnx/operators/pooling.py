"""Max, average and Lp pooling, over sliding windows or whole images."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators import reductions, sliding
from preheat.compiler.frontend.onnx.operators.checks import check, check_rank
from preheat.compiler.frontend.onnx.operators.sliding import WindowAxis
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim, Shape
from preheat.dtypes import DType, Scalar

_NOWHERE = DType.INT64.highest
_WIDEST_USUAL_WINDOW = 16


@lowers("MaxPool")
def max_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Sequence[Value]:
    declared = sliding.declared_slides(x, kernel_shape, strides, dilations, pads, auto_pad)
    slides = [sliding.auto_padded(slide, auto_pad) for slide in declared]
    peaks = y = _pooled(context, Op.MAX, x, slides, ceil_mode)
    if x.dtype.is_float and any(map(_may_miss, slides)):
        # A window that is all padding gives the least finite number, as in ONNX Runtime.
        size = y.shape[2:]
        cells = dims.product(
            dims.maximum(_cells_counted(slide, place, include_pad=False), 0)
            for slide, place in zip(slides, ir.axes(size), strict=True)
        )
        y = ir.where(ir.iota(size, cells) > 0, y, -x.dtype.largest_finite)
    if not context.wants(1):
        return [y]
    offsets = ir.iota(x.shape, dims.flatten(ir.axes(x.shape), x.shape))
    fitted = _fitted(context, slides, ceil_mode)
    windows, candidates = _windows(x, fitted, x.dtype.lowest), _windows(offsets, fitted, _NOWHERE)
    is_peak = windows.equals(ir.broadcast(peaks, windows.shape, range(x.rank)))
    is_peak |= ~windows.equals(windows)
    found = ir.where(is_peak, candidates, _NOWHERE)
    first = ir.reduce(Op.MIN, found, range(x.rank, windows.rank), over_window=True)
    return y, ir.where(
        first < _NOWHERE, _by_columns(first, x.shape[2:]) if storage_order else first, -1
    )


def _may_miss(slide: WindowAxis) -> bool:
    """Whether a window can step over the whole axis, or lie within the padding."""
    padding = dims.maximum(slide.before, slide.after)
    return slide.dilation > 1 or dims.proves_at_least(padding, slide.reach)


def _by_columns(offsets: Value, size: Shape) -> Value:
    """Converts row-major indices to column-major within each image, for `storage_order=1`."""
    within = ir.full((), 0, DType.INT64)
    for extent in (ir.sizes([n], []) for n in reversed(size)):
        within = within * extent + ir.apply(Op.REM, offsets, extent)
        offsets /= extent
    return offsets * ir.sizes([dims.product(size)], []) + within


@lowers("LpPool", since=2)
def lp_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    declared = sliding.declared_slides(x, kernel_shape, strides, dilations, pads, auto_pad)
    slides = [sliding.auto_padded(slide, auto_pad) for slide in declared]
    return _lp_norm(x, p, lambda powers: _pooled(context, Op.ADD, powers, slides, ceil_mode))


def _lp_norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    check(p > 0, f"p is {p}")
    sums = total(ir.apply(Op.POW, abs(x.widened()), p))
    return (ir.apply(Op.SQRT, sums) if p == 2 else ir.apply(Op.POW, sums, 1 / p)).cast(x.dtype)


@lowers("AveragePool")
def average_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    declared = sliding.declared_slides(x, kernel_shape, strides, dilations, pads, auto_pad)
    slides = [sliding.auto_padded(slide, auto_pad) for slide in declared]
    sums = _pooled(context, Op.ADD, x.widened(), slides, ceil_mode)
    size = sums.shape[2:]
    counts, ranges = [], list[Sequence[int]]()
    for slide, place, window in zip(slides, ir.axes(size), kernel_shape, strict=True):
        # A dilated window can miss the input altogether.
        cells = dims.maximum(_cells_counted(slide, place, bool(count_include_pad)), 1)
        count = ir.constant(cells) if isinstance(cells, int) else ir.iota(size, cells)
        counts.append(count.cast(sums.dtype))  # Vectors of int64 are slow to multiply.
        ranges.append([cells] if isinstance(cells, int) else range(1, window + 1))
    possible = map(math.prod, itertools.product(*ranges))
    return reductions.divided(sums, reduce(operator.mul, counts), possible).cast(x.dtype)


def _cells_counted(slide: WindowAxis, place: Dim, include_pad: bool) -> Dim:
    """AveragePool's divisor along one axis. A `ceil_mode` overhang is never counted."""
    low, high = (0, slide.padded) if include_pad else (slide.before, slide.before + slide.extent)
    first, stop = (
        dims.ceildiv(edge - place * slide.stride, slide.dilation) for edge in (low, high)
    )
    return dims.minimum(stop, slide.window) - dims.maximum(first, 0)


def _pooled(
    context: Context, op: Op, x: Value, slides: Sequence[WindowAxis], ceil_mode: int
) -> Value:
    """Reduces each window. Wide overlapping ones are separated by axis, to share the work."""
    slides = _fitted(context, slides, ceil_mode)
    is_shared = all(dims.proves_at_least(s.window, 2 * s.stride + 4) for s in slides)
    for axes in [[n] for n in range(len(slides))] if is_shared else [range(len(slides))]:
        moving = [
            slide if axis in axes else WindowAxis(x.shape[2 + axis], 1, 1, 1, 0, 0)
            for axis, slide in enumerate(slides)
        ]
        windows = _windows(x, moving, ir.identity_of(op, x.dtype))
        x = ir.reduce(op, windows, range(x.rank, windows.rank), over_window=True)
    return x


def _fitted(context: Context, slides: Sequence[WindowAxis], ceil_mode: int) -> list[WindowAxis]:
    return [
        _without_idle_taps(context, _with_overhang(context, axis, slide, ceil_mode))
        for axis, slide in enumerate(slides, 2)
    ]


def _windows(x: Value, slides: Sequence[WindowAxis], fill: Scalar) -> Value:
    return ir.windows(
        sliding.pad_for(x, slides, fill),
        [slide.window for slide in slides],
        [slide.stride for slide in slides],
        [slide.dilation for slide in slides],
    )


def _with_overhang(context: Context, axis: int, slide: WindowAxis, ceil_mode: int) -> WindowAxis:
    """Make room for a last, partial window, unless it would start in the padding.

    ONNX Runtime rounds towards zero, so it also rounds up when the input is smaller than a window.
    """
    if not ceil_mode and context.assume(dims.at_least(slide.padded, slide.reach)):
        return slide
    sliding.require_room(context, axis, slide, overhang=2 * slide.stride - 1)
    last_start = dims.minimum(
        slide.padded - slide.reach + slide.stride - 1, slide.before + slide.extent - 1
    )
    return slide.stopping_after(dims.floordiv(last_start, slide.stride) + 1)


def _without_idle_taps(context: Context, slide: WindowAxis) -> WindowAxis:
    """Shrinks a window that is far larger than the map, and so covers mostly padding."""
    useful = dims.ceildiv(slide.before + slide.extent, slide.dilation)
    if dims.proves_at_least(_WIDEST_USUAL_WINDOW, slide.window):
        return slide
    if context.assume(dims.at_least(useful, slide.window)):
        return slide
    count = ir.window_count(slide.padded, slide.window, slide.stride, slide.dilation)
    return replace(slide, window=dims.maximum(useful, 1)).stopping_after(count)


@lowers("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    check_rank(x, 2)
    axes = range(2, x.rank)
    return ir.insert_axes(reductions.mean(x.cast(x.dtype.arithmetic), axes).cast(x.dtype), axes)


@lowers("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    check_rank(x, 2)
    axes = range(2, x.rank)
    return ir.insert_axes(reductions.largest(x, axes), axes)


@lowers("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    check_rank(x, 2)
    axes = range(2, x.rank)
    return ir.insert_axes(_lp_norm(x, p, lambda powers: reductions.total(powers, axes)), axes)
