"""Pools, over sliding windows or whole images."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators import reductions, sliding
from preheat.compiler.frontend.onnx.operators.checks import (
    check_rank,
)
from preheat.compiler.frontend.onnx.operators.sliding import Slide
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim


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
) -> Value:
    """`storage_order` concerns only the second output, which is refused."""
    declared = sliding.declared_slides(x, kernel_shape, strides, dilations, pads, auto_pad)
    slides = [sliding.auto_padded(slide, auto_pad) for slide in declared]
    return _pool(context, Op.MAX, x, slides, ceil_mode)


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
    sums = _pool(context, Op.ADD, x.cast(x.dtype.arithmetic), slides, ceil_mode)
    size = sums.shape[2:]
    cells = dims.product(
        _cells_counted(slide, place, bool(count_include_pad))
        for slide, place in zip(slides, ir.axes(size), strict=True)
    )
    cells = dims.maximum(cells, 1)  # A dilated window can miss the input altogether.
    count = ir.constant(cells) if isinstance(cells, int) else ir.iota(size, cells)
    return (sums * ir.apply(Op.RECIPROCAL, count.cast(sums.dtype))).cast(x.dtype)


def _cells_counted(slide: Slide, place: Dim, include_pad: bool) -> Dim:
    """What `ceil_mode` lets a window overhang beyond the padding is never counted."""
    low, high = (0, slide.padded) if include_pad else (slide.before, slide.before + slide.extent)
    first, stop = (
        dims.ceildiv(edge - place * slide.stride, slide.dilation) for edge in (low, high)
    )
    return dims.minimum(stop, slide.window) - dims.maximum(first, 0)


def _pool(context: Context, op: Op, x: Value, slides: Sequence[Slide], ceil_mode: int) -> Value:
    slides = [_with_overhang(context, axis, s, ceil_mode) for axis, s in enumerate(slides, 2)]
    windows = ir.windows(
        sliding.pad_for(x, slides, ir.identity_of(op, x.dtype)),
        [slide.window for slide in slides],
        [slide.stride for slide in slides],
        [slide.dilation for slide in slides],
    )
    return ir.reduce(op, windows, range(x.rank, windows.rank), over_window=True)


def _with_overhang(context: Context, axis: int, slide: Slide, ceil_mode: int) -> Slide:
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
