"""Products of quantised tensors, with exact sums.

The codes are multiplied as they are, 8 bits by 8, which is what integer instructions do. The zero
points come off afterwards: (a - p)(b - q) summed is ab - q * sum(a) - p * sum(b - q).
"""

from __future__ import annotations

from typing import Any

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators import convolution, products, sliding
from preheat.compiler.frontend.onnx.operators.checks import (
    check_rank,
)
from preheat.compiler.frontend.onnx.operators.padding import pad_with_value
from preheat.compiler.frontend.onnx.operators.quantization import is_zero, to_codes
from preheat.compiler.frontend.onnx.operators.reductions import total
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType


@lowers("MatMulInteger")
def matmul_integer(
    context: Context, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    check_rank(a, 1)
    check_rank(b, 1)
    if a.rank == 1:
        row = matmul_integer(context, ir.insert_axes(a, [0]), b, a_zero, b_zero)
        return ir.select(row, row.rank - min(b.rank, 2), 0)
    if b.rank == 1:
        column = matmul_integer(context, a, ir.insert_axes(b, [1]), a_zero, b_zero)
        return ir.select(column, column.rank - 1, 0)

    sums, centred = products.matmul(context, a, b), _wide(b)
    if b_zero is not None and not is_zero(b_zero):
        sums -= _outer(context, sums, _sums_along(_wide(a), a.rank - 1), _wide(b_zero))
        centred -= context.broadcast_to(_wide(b_zero), b.shape)
    if a_zero is not None and not is_zero(a_zero):
        sums -= _outer(context, sums, _by_row(_wide(a_zero)), _sums_along(centred, b.rank - 2))
    return sums


@lowers("QLinearMatMul")
def qlinear_matmul(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    if a.dtype.is_narrow or b.dtype.is_narrow or y_zero.dtype.is_narrow:
        raise errors.NotImplemented("QLinearMatMul of 8-bit floats")
    sums = matmul_integer(context, a, b, a_zero, b_zero)
    return requantize(context, sums, joint_scale(context, a_scale, b_scale), y_scale, y_zero)


@lowers("com.microsoft.MatMulIntegerToFloat", types="A B T T A B T")
def matmul_to_float(
    context: Context,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = matmul_integer(context, a, b, a_zero, b_zero)
    y = scaled(context, sums, joint_scale(context, a_scale, b_scale)).cast(a_scale.dtype)
    return products.biased(context, y, bias)


@lowers("ConvInteger", attributes=convolution.ATTRIBUTES)
def conv_integer(
    context: Context,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    x, weights, slides, groups = convolution.geometry(context, x, weights, **attributes)
    padded = pad_with_value(context, x, sliding.widths(slides), x_zero or 0)
    sums, centred = convolution.convolve(padded, weights, slides, groups), _wide(weights)
    if weights_zero is not None and not is_zero(weights_zero):
        zeros = context.broadcast_to(_wide(weights_zero), weights.shape[:1])
        ones = ir.full((groups, *weights.shape[1:]), 1, weights.dtype)
        image, output, *pixel = ir.axes(sums.shape)
        group = dims.floordiv(output, dims.floordiv(sums.shape[1], groups))
        patches = convolution.convolve(padded, ones, slides, groups)
        sums -= ir.view(patches, sums.shape, (image, group, *pixel)) * _by_filter(zeros, sums)
        centred -= ir.broadcast(zeros, weights.shape, [0])
    if x_zero is not None and not is_zero(x_zero):
        shift = total(centred, range(1, weights.rank)) * context.scalar(_wide(x_zero))
        sums -= _by_filter(shift, sums)
    return sums


@lowers("QLinearConv", attributes=convolution.ATTRIBUTES)
def qlinear_conv(
    context: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    sums = conv_integer(context, x, weights, x_zero, weights_zero, **attributes)
    scales = context.broadcast_to(weights_scale, sums.shape[1:2]) * context.scalar(x_scale)
    sums = convolution.add_bias(context, sums, bias)
    return requantize(context, sums, _by_filter(scales, sums), y_scale, y_zero)


def joint_scale(context: Context, a_scale: Value, b_scale: Value) -> Value:
    """What one step of a matrix product's sums is worth."""
    scales = _by_row(a_scale).cast(DType.FLOAT32), b_scale.cast(DType.FLOAT32)
    return ir.apply(Op.MUL, *context.broadcast(*scales))


def requantize(context: Context, sums: Value, scale: Value, y_scale: Value, zero: Value) -> Value:
    factor = scale / context.scalar(y_scale).cast(DType.FLOAT32)
    return to_codes(scaled(context, sums, factor), context.scalar(zero), zero.dtype)


def scaled(context: Context, sums: Value, factor: Value) -> Value:
    factor = context.scalar(factor) if factor.size == 1 else factor
    return sums.cast(DType.FLOAT32) * context.broadcast_to(factor, sums.shape)


def _wide(codes: Value) -> Value:
    return codes.cast(DType.INT32)


def _sums_along(x: Value, axis: int) -> Value:
    return ir.insert_axes(total(x, [axis]), [axis])


def _by_row(setting: Value) -> Value:
    return ir.insert_axes(setting, [1]) if setting.rank == 1 else setting


def _by_filter(setting: Value, like: Value) -> Value:
    return ir.broadcast(setting, like.shape, [1])


def _outer(context: Context, like: Value, rows: Value, columns: Value) -> Value:
    return context.broadcast_to(rows, like.shape) * context.broadcast_to(columns, like.shape)
