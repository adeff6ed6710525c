"""Conversions between real numbers and their quantised codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    normalize_axis,
)
from preheat.compiler.frontend.onnx.operators.reductions import largest, smallest
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.frontend.onnx.tensors import element_type
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType


@lowers("QuantizeLinear")
@lowers("com.microsoft.QuantizeLinear", types="x x x")
def quantize_linear(
    context: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else DType.UINT8
    check(zero is None or zero.dtype is dtype, "output_dtype is not the zero point's type")
    check(dtype.is_narrow or dtype.is_integer, f"it cannot quantise to {dtype}")
    ratio = _real(x) / _spread(context, _real(scale), x, axis, block_size)
    if precision:
        ratio = ir.convert(ir.convert(ratio, element_type(precision)), DType.FLOAT32)
    offset = zero and _spread(context, _real(zero), x, axis, block_size)
    if ir.range_of(dtype):
        return to_codes(ratio, offset, dtype)
    shifted = ir.where(offset.equals(0), ratio, ratio + offset) if offset else ratio
    return ir.convert(shifted, dtype, saturate=bool(saturate))


@lowers("DequantizeLinear")
@lowers("com.microsoft.DequantizeLinear", types="X t X")
def dequantize_linear(
    context: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    check(dtype.is_float, f"it cannot dequantise to {dtype}")
    # Integers are subtracted as such, since float32 cannot hold every int32.
    exact = DType.INT32 if ir.range_of(x.dtype) else DType.FLOAT32
    steps = ir.convert(x, exact)
    if zero is not None and not is_zero(zero):
        steps -= _spread(context, ir.convert(zero, exact), x, axis, block_size)
    return (_real(steps) * _spread(context, _real(scale), x, axis, block_size)).cast(dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> Sequence[Value]:
    low, high = _extreme(smallest, x).at_most(0), _extreme(largest, x).at_least(0)
    scale = ir.where(high.equals(low), 1, (high - low) / 255)
    zero = to_codes(-low / scale, None, DType.UINT8)
    return to_codes(x / scale, zero, DType.UINT8), scale, zero


def _extreme(fold: Callable[[Value, Sequence[int]], Value], x: Value) -> Value:
    """Row by row at first, so that many threads share the work."""
    rows = fold(x, [x.rank - 1]) if x.rank > 1 else x
    return fold(rows, range(rows.rank))


def to_codes(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """Round, shift and saturate. NaN gives the least code, as in ONNX Runtime."""
    limits = ir.range_of(dtype)
    assert limits is not None
    codes = ir.apply(Op.ROUND, steps)
    if zero is not None and not is_zero(zero):
        codes += _real(zero)
    codes = codes.cast(DType.FLOAT64) if dtype.bits > 16 else codes
    return ir.convert(ir.where(codes > limits[0], codes, limits[0]).at_most(limits[1]), dtype)


def is_zero(x: Value) -> bool:
    return isinstance(x.op, ir.Constant) and not x.op.data.astype(np.float32).any()


def _real(x: Value) -> Value:
    return ir.convert(x, DType.FLOAT32)


def _spread(context: Context, setting: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point for each element of `x`."""
    check(block_size >= 0, f"block_size is {block_size}")
    if not block_size and setting.rank <= 1 and context.assume(dims.equal(setting.size, 1)):
        return context.scalar(setting)
    axis = normalize_axis(axis, x.rank)
    name = "the scale or zero point"
    if not block_size:
        return ir.broadcast(context.conform(setting, [x.shape[axis]], name), x.shape, [axis])
    blocks, index = list(x.shape), list(ir.axes(x.shape))
    blocks[axis] = dims.ceildiv(x.shape[axis], block_size)
    index[axis] = dims.floordiv(index[axis], block_size)
    return ir.view(context.conform(setting, blocks, name), x.shape, index)
