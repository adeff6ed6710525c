"""Turns a matmul or convolution of dequantised tensors into one of their int8 or FP8 codes.

Integers are multiplied as they are, 8 bits by 8, which gives exact sums. Zero-point
compensation follows, as in gemmlowp: (a - p)(b - q) summed is ab - q * sum(a) - p * sum(b - q).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Op, Value
from preheat.compiler.passes.decompose import THINNEST_PADDED_IMAGE
from preheat.compiler.passes.rewrite import Rewriter
from preheat.compiler.passes.sign_flips import flipped, shift_to
from preheat.dims import Dim, Shape
from preheat.dtypes import FLOAT8, DType

_DEEPEST_SUM = 2**31 // 255**2
"""More terms could overflow int32, where the model's floats would not."""
_MOST_BORDER_CASES = 1024


class _Operand(NamedTuple):
    """A quantised operand. Its codes, scale and zero point have its shape."""

    codes: Value
    """`view` of `source`, simplified. Any padding is zeros, whatever the zero point."""
    scale: Value
    zero: Value
    source: Value
    view: ir.Reindex
    """Only this says where the padding is, since the simplifier may fold it into `codes`."""

    @property
    def are_weights(self) -> bool:
        """Between two activations floats are quicker: they need no sums, and attention fuses."""
        source = self.codes.inputs[0] if isinstance(self.codes.op, ir.Reindex) else self.codes
        return isinstance(source.op, ir.Constant | ir.Input)

    def filled(self) -> _Operand:
        """The operand padded with its zero point, which costs a copy."""
        view, dtype, shape = self.view, self.codes.dtype, self.codes.shape
        if not view.valid or ir.uniform(self.zero) == 0:
            return self
        if (zero := ir.uniform(self.zero)) is not None:
            padded = Value(replace(view, fill=zero), (self.source,), dtype, shape)
            return self._replace(codes=padded)
        inside = Value(view, (ir.full(self.source.shape, True, DType.BOOL),), DType.BOOL, shape)
        return self._replace(codes=ir.where(inside, self.codes, self.zero.cast(dtype)))


def as_integer_matmul(value: Value, activations: DType, simplified: Rewriter) -> Value | None:
    left, right = map(partial(_operand, simplified), value.inputs, (activations, DType.INT8))
    if left is None or right is None or not _factors_out(value, left, right):
        return None
    k = dims.product(right.codes.shape[_summed_axes(value)[1]])
    if value.dtype.is_float and not (right.are_weights and dims.proves_at_least(_DEEPEST_SUM, k)):
        return None
    right, is_conv = right.filled(), isinstance(value.op, ir.Conv)
    weights = simplified(_centred_sums(right, 1 if is_conv else right.codes.rank - 2))
    return (_conv if is_conv else _matmul)(value, left, right, weights).cast(value.dtype)


def as_float8_matmul(value: Value, simplified: Rewriter) -> Value | None:
    left, right = (_operand(simplified, x, None) for x in value.inputs)
    if not (left and right and right.are_weights and _factors_out(value, left, right)):
        return None
    position = ir.axes(value.shape)
    if not isinstance(value.op, ir.Conv):
        row = (*position[:-1], 0)
        column = (*position[: right.codes.rank - 2], 0, position[-1])
    elif value.op.groups == 1:
        row, column = ((along, *[0] * (value.rank - 1)) for along in position[:2])
    else:
        return None
    sums = Value(value.op, (left.codes, right.codes), DType.FLOAT32, value.shape)
    scale = ir.view(left.scale, value.shape, row) * ir.view(right.scale, value.shape, column)
    return (sums * scale).cast(value.dtype)


def _summed_axes(value: Value) -> tuple[slice, slice]:
    if isinstance(value.op, ir.Conv):
        return slice(1, None), slice(1, None)
    return slice(-1, None), slice(-2, -1)


def _factors_out(value: Value, *operands: _Operand) -> bool:
    """Whether each scale and zero point is the same for all the terms of a sum."""
    pairs = zip(operands, _summed_axes(value), strict=True)
    return not any(_varies(setting, axes) for x, axes in pairs for setting in (x.scale, x.zero))


def _operand(simplified: Rewriter, value: Value, integers: DType | None) -> _Operand | None:
    """What `value` dequantises, with its codes as that type of integer, or with none, as FP8."""
    view = value.op if isinstance(value.op, ir.Reindex) else ir.Reindex(ir.axes(value.shape))
    real = value.inputs[0] if isinstance(value.op, ir.Reindex) else value
    real = real.inputs[0] if real.dtype.is_half and real.applies(Op.CAST) else real
    accepted = ir.BYTES if integers else FLOAT8
    if not isinstance(real.op, ir.Dequantize) or real.inputs[0].dtype not in accepted:
        return None
    codes, scale, zero = real.inputs
    if view.fill != 0 or (view.valid and any(_varies(x, slice(None)) for x in (scale, zero))):
        return None
    if isinstance(codes.op, ir.Reindex) and codes.op.valid:
        codes = ir.apply(Op.COPY, codes)  # This padding is codes like any other.
    if integers and codes.dtype is not integers:
        codes, zero = flipped(codes), zero + shift_to(integers)
    padded = Value(replace(view, fill=0), (codes,), codes.dtype, value.shape)
    scale, zero = (ir.view(x, value.shape, view.index) for x in (scale, zero))
    return _Operand(simplified(padded), simplified(scale), simplified(zero), codes, view)


def _varies(setting: Value, along: slice) -> bool:
    position = ir.axes(setting.shape)
    used = (
        (*setting.op.index, *setting.op.valid) if isinstance(setting.op, ir.Reindex) else position
    )
    return not dims.indices(*used).isdisjoint(dims.indices(*position[along]))


def _matmul(matmul: Value, left: _Operand, right: _Operand, totals: Value) -> Value:
    """`totals` are the sums of the columns of `right`, less its zero point."""
    left, shape = left.filled(), matmul.shape
    *outer, column = ir.axes(shape)
    groups = outer[: right.codes.rank - 2]

    def by_row(setting: Value) -> Value:
        return ir.view(setting, shape, (*outer, 0))

    def by_column(setting: Value) -> Value:
        return ir.view(setting, shape, (*groups, 0, column))

    sums = ir.matmul(left.codes, right.codes)
    if ir.uniform(left.zero) != 0:
        sums = _less(sums, by_row(left.zero), totals, (*groups, column))
    if ir.uniform(right.zero) != 0:
        sums = _less(sums, by_column(right.zero), _sums(left.codes, len(outer)), outer)
    return _scaled(sums, by_row(left.scale) * by_column(right.scale))


def _conv(conv: Value, left: _Operand, right: _Operand, taps: Value) -> Value:
    """`taps` are the weights less their zero point, summed over the channels."""
    op, shape = conv.op, conv.shape
    assert isinstance(op, ir.Conv)
    image, output, *pixel = ir.axes(shape)
    corner = [0] * (conv.rank - 1)

    def by_image(setting: Value) -> Value:
        return ir.view(setting, shape, (image, *corner))

    def by_filter(setting: Value) -> Value:
        return ir.view(setting, shape, (output, *corner))

    def convolve(weights: Value) -> Value:
        return ir.conv(left.codes, weights, op.strides, op.dilations, op.groups)

    if (borders := _sums_by_border(conv, left, taps)) is None:
        left, totals = left.filled(), ir.reduce(Op.ADD, taps, range(1, taps.rank))
        sums = convolve(right.codes)
        if ir.uniform(left.zero) != 0:
            sums = _less(sums, by_image(left.zero), totals, (output,))
    else:
        table, cases = borders
        zero = ir.view(left.zero, (), (0, *corner))
        sums = ir.view(-zero * table, shape, (*cases, output)) + convolve(right.codes)
    if ir.uniform(right.zero) != 0:
        patches = convolve(ir.full((op.groups, *right.codes.shape[1:]), 1, DType.INT8))
        group = dims.floordiv(output, dims.floordiv(shape[1], op.groups))
        sums = _less(sums, by_filter(right.zero), patches, (image, group, *pixel))
    return _scaled(sums, by_image(left.scale) * by_filter(right.scale))


def _sums_by_border(conv: Value, image: _Operand, taps: Value) -> tuple[Value, Shape] | None:
    """A table of the sums of those taps that fall inside the image, and each pixel's row of it.

    With this, padding can be zeros, which need no copy. The table has an axis for each edge of the
    image, along which ever more taps hang over that edge.
    """
    op, pixel = conv.op, ir.axes(conv.shape)[2:]
    assert isinstance(op, ir.Conv)
    is_copied = dims.proves_at_least(THINNEST_PADDED_IMAGE - 1, image.codes.shape[1])
    has_one_zero = ir.uniform(image.zero) != 0 and not _varies(image.zero, slice(None))
    if is_copied or not has_one_zero or not isinstance(taps.op, ir.Constant):
        return None
    table, cases = np.moveaxis(taps.op.data, 0, -1), list[Dim]()
    for test in image.view.valid:
        if (edge := _as_edge(test, ir.axes(image.codes.shape)[2:])) is None:
            return None
        axis, inwards, margin = edge
        window, dilation = taps.op.data.shape[1 + axis], op.dilations[axis]
        outermost = pixel[axis] * op.strides[axis] + (inwards < 0) * (window - 1) * dilation
        overhang = dims.ceildiv(-margin - inwards * outermost, dilation)
        cases.insert(0, dims.minimum(dims.maximum(overhang, 0), window))
        count = int(min(dims.interval(cases[0])[1], window)) + 1
        is_inside = np.arange(window)[::inwards] >= np.arange(count)[:, None]
        after = (1,) * (len(pixel) - axis)
        table = table * is_inside.reshape(count, *[1] * (len(cases) - 1 + axis), window, *after)
        if np.prod(table.shape[: len(cases)]) > _MOST_BORDER_CASES:
            return None
    return ir.constant(table.sum(tuple(range(len(cases), table.ndim - 1)), np.int32)), tuple(cases)


def _as_edge(test: Dim, position: Sequence[Dim]) -> tuple[int, int, Dim] | None:
    """`test` as `inwards * position[axis] + margin`, where `inwards` is 1 or -1."""
    for axis, along in enumerate(position):
        for inwards in (1, -1):
            if along != 0 and not dims.indices(margin := test - inwards * along):
                return axis, inwards, margin
    return None


def _less(matmul: Value, zero: Value, sums: Value, index: Sequence[Dim]) -> Value:
    """`matmul - zero * sums`, with the matmul last, so that the addition is its epilogue."""
    return -zero * ir.view(sums, matmul.shape, index) + matmul


def _scaled(sums: Value, scale: Value) -> Value:
    return ir.dequantize(sums, scale, ir.constant(0, DType.INT32))


def _centred_sums(operand: _Operand, axis: int) -> Value:
    zero = ir.select(operand.zero, axis, 0)
    k = ir.sizes([operand.codes.shape[axis]], (), DType.INT32)
    return _sums(operand.codes, axis) - zero * k


def _sums(codes: Value, axis: int) -> Value:
    if isinstance(codes.op, ir.Constant):  # Folding would first widen all the weights.
        return ir.constant(codes.op.data.sum(axis, np.int32))
    return ir.reduce(Op.ADD, codes.cast(DType.INT32), [axis])
