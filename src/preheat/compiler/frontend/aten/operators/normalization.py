"""Softmax and LayerNorm, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence

from preheat.compiler import ir
from preheat.compiler.frontend.aten.operators.operands import axis_of, mean, spread, total
from preheat.compiler.frontend.aten.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim


@lowers("_softmax")
def softmax(x: Value, dim: int, _half_to_float: bool) -> Value:
    x, axes = x.widened(), [axis_of(x, dim)]
    weights = ir.apply(Op.EXP, x - ir.unreduce(ir.reduce(Op.MAX, x, axes), x, axes))
    return weights * ir.unreduce(ir.apply(Op.RECIPROCAL, total(weights, axes)), x, axes)


@lowers("_softmax_backward_data")
def softmax_backward(grad: Value, result: Value, dim: int, _dtype: object) -> Value:
    grad, result, axes = grad.widened(), result.widened(), [axis_of(grad, dim)]
    return result * (grad - ir.unreduce(total(grad * result, axes), grad, axes))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Value, result: Value, dim: int, _dtype: object) -> Value:
    grad, axes = grad.widened(), [axis_of(grad, dim)]
    return grad - ir.apply(Op.EXP, result.widened()) * ir.unreduce(total(grad, axes), grad, axes)


@lowers("native_layer_norm")
def layer_norm(
    x: Value, shape: Sequence[Dim], gain: Value | None, bias: Value | None, epsilon: float
) -> tuple[Value, Value, Value]:
    x, axes = x.widened(), range(x.rank - len(shape), x.rank)
    centre = mean(x, axes)
    centred = x - ir.unreduce(centre, x, axes)
    variance = mean(centred * centred, axes)
    scale = ir.apply(Op.RSQRT, variance + spread(epsilon, (), x.dtype))
    result = centred * ir.unreduce(scale, x, axes)
    result = result * spread(gain, x.shape, x.dtype) if gain else result
    result = result + spread(bias, x.shape, x.dtype) if bias else result
    return result, ir.insert_axes(centre, axes), ir.insert_axes(scale, axes)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[Dim],
    centre: Value,
    scale: Value,
    gain: Value | None,
    _bias: Value | None,
    _wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:
    x = x.widened()
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    grad, centre, scale = (spread(y, x.shape, x.dtype) for y in (grad, centre, scale))
    normal = (x - centre) * scale
    pull = grad * spread(gain, x.shape, x.dtype) if gain else grad
    shift, stretch = (ir.unreduce(mean(y, axes), x, axes) for y in (pull, pull * normal))
    return (pull - shift - normal * stretch) * scale, total(grad * normal, rows), total(grad, rows)
