"""Softmax and LayerNorm, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

from preheat.compiler import ir
from preheat.compiler.frontend.aten.operators.operands import (
    axis_of,
    broadcast_to,
    mean_over,
    sum_over,
)
from preheat.compiler.frontend.aten.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim


@lowers("_softmax")
def softmax(x: Value, dim: int, _half_to_float: bool) -> Value:
    x, axes = x.widened(), [axis_of(x, dim)]
    weights = ir.apply(Op.EXP, x - ir.unreduce(ir.reduce(Op.MAX, x, axes), x, axes))
    return weights * ir.unreduce(ir.apply(Op.RECIPROCAL, sum_over(weights, axes)), x, axes)


@lowers("_softmax_backward_data")
def softmax_backward(grad: Value, result: Value, dim: int, _dtype: object) -> Value:
    grad, result, axes = grad.widened(), result.widened(), [axis_of(grad, dim)]
    return result * (grad - ir.unreduce(sum_over(grad * result, axes), grad, axes))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Value, result: Value, dim: int, _dtype: object) -> Value:
    grad, axes = grad.widened(), [axis_of(grad, dim)]
    return grad - ir.apply(Op.EXP, result.widened()) * ir.unreduce(sum_over(grad, axes), grad, axes)


@lowers("native_layer_norm")
def layer_norm(
    x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, epsilon: float
) -> tuple[Value, Value, Value]:
    x, axes = x.widened(), range(x.rank - len(shape), x.rank)
    mean = mean_over(x, axes)
    centred = x - ir.unreduce(mean, x, axes)
    variance = mean_over(centred * centred, axes)
    rstd = ir.apply(Op.RSQRT, variance + broadcast_to(epsilon, (), x.dtype))
    result = centred * ir.unreduce(rstd, x, axes)
    result = result * broadcast_to(weight, x.shape, x.dtype) if weight else result
    result = result + broadcast_to(bias, x.shape, x.dtype) if bias else result
    return result, ir.insert_axes(mean, axes), ir.insert_axes(rstd, axes)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[Dim],
    mean: Value,
    rstd: Value,
    weight: Value | None,
    _bias: Value | None,
    _wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:
    x = x.widened()
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    grad, mean, rstd = (broadcast_to(y, x.shape, x.dtype) for y in (grad, mean, rstd))
    x_hat = (x - mean) * rstd
    scaled = grad * broadcast_to(weight, x.shape, x.dtype) if weight else grad
    shift, stretch = (ir.unreduce(mean_over(y, axes), x, axes) for y in (scaled, scaled * x_hat))
    grad_x = (scaled - shift - x_hat * stretch) * rstd
    return grad_x, sum_over(grad * x_hat, rows), sum_over(grad, rows)
