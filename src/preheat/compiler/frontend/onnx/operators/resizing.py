"""Resize and Upsample.

Source positions are exact fractions, so ties always break one way. Only under a scale that changes
from call to call are they computed in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context, SizeMismatch
from preheat.compiler.frontend.onnx.float_sizes import ComputedFloat
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_choice,
    check_length,
    normalize_axes,
)
from preheat.compiler.frontend.onnx.operators.interpolation import length_as, split
from preheat.compiler.frontend.onnx.operators.resize_filters import (
    AxisResize,
    Filter,
    as_real,
    crop_and_resize,
    rounded_to,
)
from preheat.compiler.frontend.onnx.registry import Dims, Floats, lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim, FloatExpr, Shape
from preheat.dtypes import DType

_LARGEST_DENOMINATOR = 1024


@lowers("Upsample", since=7)
@lowers("Resize", since=10)
def upsample(context: Context, x: Value, scales: Floats, *, mode: str = "nearest") -> Value:
    """Before opset 11 there is one coordinate rule, and shrinking rounds the other way."""
    check_choice("mode", mode, "nearest", "linear")
    scales = _settled(context, scales, needs_numbers=mode == "linear" and not x.dtype.is_float)
    for stretch, scale in zip(_by_scales(context, x, range(x.rank), scales), scales, strict=True):
        shrinks = mode == "nearest" and context.floats.holds("less", _formula(scale), 1)
        x = _resample(context, x, [stretch], mode, "asymmetric", "ceil" if shrinks else "floor")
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
        needs_numbers = bool(antialias) or (mode == "linear" and not x.dtype.is_float)
        stretches = _by_scales(context, x, axes, _settled(context, scales, needs_numbers))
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
        y = kernel.apply(context, y, stretch, *_source_cells(context, stretch, rule, y.dtype))
    return rounded_to(y, x.dtype)


def _formula(scale: float | ComputedFloat) -> dims.Real:
    return scale.formula if isinstance(scale, ComputedFloat) else scale


def _settled(context: Context, scales: Floats, needs_numbers: bool) -> Floats:
    """Fixes, under a guard, each computed scale that is a whole number in the example call.

    Most of those never change, like `2 * h / h`, and a constant gives a quicker kernel.
    """

    def settle(scale: float | ComputedFloat) -> float | ComputedFloat:
        number = context.real_hint(_formula(scale))
        is_fixed = 0 < number < math.inf and (needs_numbers or number.is_integer())
        if isinstance(scale, ComputedFloat) and is_fixed:
            context.floats.holds("equal", scale.formula, number)
            return number
        return scale

    return list(map(settle, scales))


def _from_host(scale: FloatExpr) -> Value:
    """The scale in fixed point, as two sizes. A kernel that computed it could round otherwise."""
    high, whole = (dims.truncate(FloatExpr("multiply", 64, (scale, 2.0**n))) for n in (12, 40))
    low = dims.mod(whole, 2**28)
    return length_as(high, DType.FLOAT32) * 2.0**-12 + length_as(low, DType.FLOAT32) * 2.0**-40


def _by_scales(context: Context, x: Value, axes: Sequence[int], scales: Floats) -> list[AxisResize]:
    check_length("scales", scales, len(axes))
    stretches = []
    for axis, scale in zip(axes, scales, strict=True):
        old, number = x.shape[axis], context.real_hint(_formula(scale))
        rounded = FloatExpr("multiply", 32, (_formula(scale), old))
        if isinstance(scale, ComputedFloat):
            is_valid = context.floats.holds("less", 0, scale.formula) and number < math.inf
            if not is_valid:
                raise SizeMismatch(f"a scale is {number}", *(s.expr for s in rounded.variables))
            new = dims.truncate(rounded)
            stretches.append(AxisResize(axis, old, new, new, old, _from_host(scale.formula)))
            continue
        check(0 < scale < math.inf, f"a scale is {scale}")
        ratio = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
        if ratio == scale:
            new = dims.floordiv(old * ratio.numerator, ratio.denominator)
        else:
            new = dims.truncate(rounded)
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
    leader = stretches[0]
    for other in stretches[1:]:
        excess = other.up * leader.down - leader.up * other.down
        if not context.assume(dims.at_least(excess if policy == "not_larger" else -excess, 0)):
            leader = other
    scale = FloatExpr("divide", 32, (leader.new, leader.old))

    def length(stretch: AxisResize) -> Dim:
        scaled = FloatExpr("multiply", 32, (scale, stretch.old))
        return dims.truncate(FloatExpr("add", 64, (scaled, 0.5)))

    return [
        AxisResize(s.axis, s.old, s.new if s is leader else length(s), leader.up, leader.down)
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
        if stretch.scale is not None:
            y = x if mode == "nearest" else as_real(x)
            cells = _source_cells(context, stretch, rule, as_real(x).dtype)
            kernel = Filter(mode, rounding, 0, antialias=False, exclude_outside=False)
            x = kernel.apply(context, y, stretch, *cells).cast(x.dtype)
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


def _source_cells(
    context: Context, stretch: AxisResize, rule: str, dtype: DType
) -> tuple[Value, Value]:
    """For each place in the result, the source's cell at or before it, and the fraction left."""
    if stretch.scale is not None and rule != "align_corners":
        cell, fraction = split(_float_positions(stretch, stretch.scale, rule))
        return cell, fraction.cast(dtype)
    top, bottom = _source_position(context, stretch, ir.axes([stretch.new])[0], rule)
    cell, rest = (ir.iota([stretch.new], f(top, bottom)) for f in (dims.floordiv, dims.mod))
    return cell, rest.cast(dtype) / length_as(bottom, dtype)


def _float_positions(stretch: AxisResize, scale: Value, rule: str) -> Value:
    """Where each place in the result lies in the source, rounded as in ONNX Runtime."""
    old, new = (length_as(n, DType.FLOAT32) for n in (stretch.old, stretch.new))
    place = ir.positions([stretch.new], 0).cast(DType.FLOAT32)
    centre = (place + 0.5) / scale
    match rule:
        case "asymmetric":
            return place / scale
        case "half_pixel":
            return centre - 0.5
        case "pytorch_half_pixel":
            return ir.where(new > 1, centre - 0.5, 0)
        case "half_pixel_symmetric":
            offset = old * 0.5 * (1 - new / (scale * old))
            offset, place, scale = (x.cast(DType.FLOAT64) for x in (offset, place, scale))
            return (offset + (place + 0.5) / scale - 0.5).cast(DType.FLOAT32)
        case "tf_half_pixel_for_nn":
            return ir.where(scale.equals(1), place, centre)
    raise errors.InvalidGraph(f"coordinate_transformation_mode is {rule!r}")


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
