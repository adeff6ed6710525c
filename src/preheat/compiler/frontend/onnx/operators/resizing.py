"""Resize and Upsample. Source positions are exact fractions, so ties always break one way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_choice,
    check_length,
    normalize_axes,
)
from preheat.compiler.frontend.onnx.operators.interpolation import length_as
from preheat.compiler.frontend.onnx.operators.resize_filters import (
    AxisResize,
    Filter,
    as_real,
    crop_and_resize,
    rounded_to,
)
from preheat.compiler.frontend.onnx.registry import Dims, Floats, lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim, Shape
from preheat.dtypes import DType

_LARGEST_DENOMINATOR = 1024


@lowers("Upsample", since=7)
@lowers("Resize", since=10)
def upsample(context: Context, x: Value, scales: Floats, *, mode: str = "nearest") -> Value:
    """Before opset 11 there is one coordinate rule, and shrinking rounds the other way."""
    check_choice("mode", mode, "nearest", "linear")
    for stretch in _by_scales(context, x, range(x.rank), scales):
        rounding = "ceil" if scales[stretch.axis] < 1 else "floor"
        x = _resample(context, x, [stretch], mode, "asymmetric", rounding)
    return x


@lowers("Resize", since=11)
def resize(
    context: Context,
    x: Value,
    roi: Value | None = None,
    scales: Floats | None = None,
    sizes: Dims | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    check_choice("mode", mode, "nearest", "linear", "cubic")
    check(bool(scales) != bool(sizes), "it needs either scales or sizes")
    axes = normalize_axes(axes, x.rank)
    if scales:
        stretches = _by_scales(context, x, axes, scales)
    else:
        stretches = _by_sizes(context, x, axes, sizes or (), keep_aspect_ratio_policy)
    rule = coordinate_transformation_mode
    kernel = Filter(mode, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    if rule == "tf_crop_and_resize":
        return crop_and_resize(context, x, stretches, roi, kernel, extrapolation_value)
    if mode == "nearest" or (mode == "linear" and not antialias):
        return _resample(context, x, stretches, mode, rule, nearest_mode)
    y = as_real(x)
    for stretch in (stretch for stretch in stretches if stretch.up != stretch.down):
        top, bottom = _source_position(context, stretch, ir.axes([stretch.new])[0], rule)
        cell, rest = (ir.iota([stretch.new], f(top, bottom)) for f in (dims.floordiv, dims.mod))
        y = kernel.apply(context, y, stretch, cell, rest.cast(y.dtype) / length_as(bottom, y.dtype))
    return rounded_to(y, x.dtype)


def _by_scales(
    context: Context, x: Value, axes: Sequence[int], scales: Sequence[float]
) -> list[AxisResize]:
    check_length("scales", scales, len(axes))
    stretches = []
    for axis, scale in zip(axes, scales, strict=True):
        check(0 < scale < math.inf, f"a scale is {scale}")
        old, ratio = x.shape[axis], Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
        if ratio == scale:
            new = dims.floordiv(old * ratio.numerator, ratio.denominator)
        else:
            # The length depends on float32 rounding, which no formula over sizes can state.
            new = int(np.float32(scale) * np.float32(context.specialize(old)))
            ratio = ratio if np.float32(float(ratio)) == scale else Fraction(scale)
        stretches.append(AxisResize(axis, old, new, ratio.numerator, ratio.denominator))
    return stretches


def _by_sizes(
    context: Context, x: Value, axes: Sequence[int], sizes: Sequence[Dim], policy: str
) -> list[AxisResize]:
    check_length("sizes", sizes, len(axes))
    check_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    stretches = []
    for axis, new in zip(axes, sizes, strict=True):
        old = x.shape[axis]
        if old != new or policy != "stretch":
            for size in (old, new):
                context.require(dims.at_least(size, 1), "it resizes {} cells to {}", old, new)
        stretches.append(AxisResize(axis, old, new, *_lowest_terms(new, old)))
    if policy == "stretch":
        return stretches
    ratios = [Fraction(context.specialize(s.up), context.specialize(s.down)) for s in stretches]
    up, down = (min if policy == "not_larger" else max)(ratios).as_integer_ratio()
    return [
        AxisResize(s.axis, s.old, dims.floordiv(2 * s.old * up + down, 2 * down), up, down)
        for s in stretches
    ]


def _lowest_terms(up: Dim, down: Dim) -> tuple[Dim, Dim]:
    if up == down:
        return 1, 1
    a, b = dims.content(up), dims.content(down)
    if up * b == down * a:
        up, down = a, b
    common = math.gcd(a, b)
    return dims.floordiv(up, common), dims.floordiv(down, common)


def _resample(
    context: Context, x: Value, stretches: Sequence[AxisResize], mode: str, rule: str, rounding: str
) -> Value:
    if mode == "linear" and not x.dtype.is_float:
        # ONNX Runtime truncates. The nudge keeps a whole number from falling to the one below.
        real = _resample(context, x.cast(DType.FLOAT64), stretches, mode, rule, rounding)
        return (real * (1 + 2.0**-44)).cast(x.dtype)
    for stretch in stretches:
        if stretch.up == stretch.down:
            continue
        shape = (*x.shape[: stretch.axis], stretch.new, *x.shape[stretch.axis + 1 :])
        top, bottom = _source_position(context, stretch, ir.axes(shape)[stretch.axis], rule)
        if mode == "nearest":
            x = _sample(x, shape, stretch, _round(top, bottom, rounding))
            continue
        top = dims.maximum(top, 0)
        left, right = (_sample(x, shape, stretch, dims.floordiv(top, bottom) + i) for i in (0, 1))
        wide = x.dtype.arithmetic
        unit = ir.apply(Op.RECIPROCAL, ir.sizes([bottom], []).cast(wide))
        share = ir.iota(shape, dims.mod(top, bottom)).cast(wide) * unit
        x = (left.cast(wide) * (1 - share) + right.cast(wide) * share).cast(x.dtype)
    return x


def _sample(x: Value, shape: Shape, stretch: AxisResize, position: Dim) -> Value:
    index = list(ir.axes(shape))
    index[stretch.axis] = dims.minimum(dims.maximum(position, 0), stretch.old - 1)
    return ir.view(x, shape, index)


def _source_position(
    context: Context, stretch: AxisResize, place: Dim, rule: str
) -> tuple[Dim, Dim]:
    """Where `place` in the result lies in the source, as a numerator and a denominator."""
    old, new, up, down = stretch.old, stretch.new, stretch.up, stretch.down
    centre = (2 * place + 1) * down
    match rule:
        case "align_corners" | "pytorch_half_pixel" if context.assume(dims.at_least(1, new)):
            return 0, 1
        case "align_corners":
            return place * (old - 1), new - 1
        case "asymmetric":
            return place * down, up
        case "half_pixel" | "pytorch_half_pixel":
            return centre - up, 2 * up
        case "half_pixel_symmetric":
            return centre - up + old * up - new * down, 2 * up
        case "tf_half_pixel_for_nn":
            return centre, 2 * up
    raise errors.InvalidGraph(f"coordinate_transformation_mode is {rule!r}")


def _round(top: Dim, bottom: Dim, rounding: str) -> Dim:
    match rounding:
        case "floor":
            return dims.floordiv(top, bottom)
        case "ceil":
            return dims.ceildiv(top, bottom)
        case "round_prefer_ceil":
            return dims.floordiv(2 * top + bottom, 2 * bottom)
        case "round_prefer_floor":
            return dims.ceildiv(2 * top - bottom, 2 * bottom)
    raise errors.InvalidGraph(f"nearest_mode is {rounding!r}")
