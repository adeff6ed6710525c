"""Activations and dropout, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from preheat.compiler import ir
from preheat.compiler.frontend.aten.graph import TensorType
from preheat.compiler.frontend.aten.operators.arithmetic import computes
from preheat.compiler.frontend.aten.operators.operands import broadcast_to
from preheat.compiler.frontend.aten.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType

_CUBIC = 0.044715
_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


@computes("relu")
def relu(x: Value) -> Value:
    return x.at_least(0)


@computes("threshold_backward")
def relu_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return ir.where(x <= threshold, 0, grad)


@computes("sigmoid")
def sigmoid(x: Value) -> Value:
    return ir.apply(Op.RECIPROCAL, 1 + ir.apply(Op.EXP, -x))


@computes("sigmoid_backward")
def sigmoid_backward(grad: Value, result: Value) -> Value:
    return grad * (result * (1 - result))


@computes("tanh_backward")
def tanh_backward(grad: Value, result: Value) -> Value:
    return grad * (1 - result * result)


@computes("silu")
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@computes("silu_backward")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@lowers("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return x.widened() * _cdf(x, approximate)


@lowers("gelu_backward")
def gelu_backward(grad: Value, x: Value, *, approximate: str = "none") -> Value:
    gate, wide = _cdf(x, approximate), x.widened()
    if approximate == "tanh":
        slope = gate * (1 - gate) * (2 * _SQRT_2_OVER_PI) * (1 + wide * wide * (3 * _CUBIC))
    else:
        slope = ir.apply(Op.EXP, wide * wide * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad.cast(wide.dtype) * (gate + wide * slope)


def _cdf(x: Value, approximate: str) -> Value:
    """The normal distribution's CDF, or its tanh approximation written as a sigmoid."""
    wide = x.widened()
    if approximate == "tanh":
        return sigmoid((wide + wide * wide * wide * _CUBIC) * (2 * _SQRT_2_OVER_PI))
    # The error function stays in the operand's type, for which a shorter polynomial may do.
    return ir.apply(Op.ERF, x * math.sqrt(0.5)).widened() * 0.5 + 0.5


@lowers("preheat.dropout_mask.default")
def dropout_mask(shape: Sequence[Dim], seed: Value, rate: float) -> Value:
    return ir.kept(shape, seed, rate)


@lowers("native_dropout_backward")
def apply_dropout(out: TensorType, x: Value, mask: Value, scale: float) -> Value:
    dtype = out.dtype.arithmetic
    factor = ir.where(
        broadcast_to(mask, out.shape, DType.BOOL), broadcast_to(scale, out.shape, dtype), 0
    )
    return broadcast_to(x, out.shape, dtype) * factor
