"""Pad, in all its modes."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check_choice,
    check_length,
    normalize_axes,
)
from preheat.compiler.frontend.onnx.operators.creation import require_lengths
from preheat.compiler.frontend.onnx.registry import Dims, Ints, lowers
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import DType


@lowers("Pad")
def pad(
    context: Context,
    x: Value,
    pads: Dims,
    value: Value | float | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Value:
    check_choice("mode", mode, "constant", "edge", "reflect", "wrap")
    axes = normalize_axes(axes, x.rank)
    check_length("pads", pads, 2 * len(axes))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for position, axis in enumerate(axes):
        widths[axis] = pads[position], pads[position + len(axes)]
    require_lengths(context, (n + sum(width) for n, width in zip(x.shape, widths, strict=True)))
    if mode == "constant":
        return pad_with_value(context, x, widths, 0 if value is None else value)
    for axis in axes:
        x = _pad_from_within(context, x, axis, *widths[axis], mode)
    return x


def pad_with_value(
    context: Context, x: Value, widths: Sequence[tuple[Dim, Dim]], value: Value | float
) -> Value:
    if not isinstance(value, Value):
        return ir.pad(x, widths, value)
    if (fill := ir.uniform(value)) is not None:
        return ir.pad(x, widths, fill)
    inside = ir.pad(ir.full(x.shape, True, DType.BOOL), widths, False)
    return ir.where(inside, ir.pad(x, widths), context.scalar(value))


def _pad_from_within(
    context: Context, x: Value, axis: int, before: Dim, after: Dim, mode: str
) -> Value:
    # Cropping comes first, so what it removes is not mirrored or repeated.
    head, tail = context.maximum(-before, 0), context.maximum(-after, 0)
    extent, before, after = x.shape[axis] - head - tail, before + head, after + tail
    if before == 0 and after == 0:
        return ir.narrow(x, axis, head, extent)
    context.require(dims.at_least(extent, 1), "it cannot extend an axis of length {}", extent)
    shape = (*x.shape[:axis], before + extent + after, *x.shape[axis + 1 :])
    index = list(ir.axes(shape))
    position, last = index[axis] - before, extent - 1
    if mode == "wrap":
        position = dims.mod(position, extent)
    elif mode == "edge" or not context.assume(dims.at_least(last, 1)):
        position = dims.minimum(dims.maximum(position, 0), last)
    else:
        once = all(context.assume(dims.at_least(last, width)) for width in (before, after))
        position = dims.maximum(position, -position) if once else dims.mod(position, 2 * last)
        position = dims.minimum(position, 2 * last - position)
    index[axis] = head + position
    return ir.view(x, shape, index)
