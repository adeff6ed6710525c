"""Comparisons, and operations on truth values and bits."""

from __future__ import annotations

import math

from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.arithmetic import unary, variadic
from preheat.compiler.frontend.onnx.operators.checks import check_choice
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType

lowers("Not")(unary(Op.NOT))
lowers("BitwiseNot")(unary(Op.NOT))

lowers("And")(variadic(Op.AND))
lowers("Or")(variadic(Op.OR))
lowers("Xor")(variadic(Op.XOR))
lowers("BitwiseAnd")(variadic(Op.AND))
lowers("BitwiseOr")(variadic(Op.OR))
lowers("BitwiseXor")(variadic(Op.XOR))

lowers("Equal")(variadic(Op.EQUAL))
lowers("Less")(variadic(Op.LESS))
lowers("LessOrEqual")(variadic(Op.LESS_EQUAL))


@lowers("Greater")
def greater(context: Context, a: Value, b: Value) -> Value:
    return ir.apply(Op.LESS, *context.broadcast(b, a))


@lowers("GreaterOrEqual")
def greater_or_equal(context: Context, a: Value, b: Value) -> Value:
    return ir.apply(Op.LESS_EQUAL, *context.broadcast(b, a))


@lowers("BitShift")
def bit_shift(context: Context, x: Value, distance: Value, *, direction: str) -> Value:
    check_choice("direction", direction, "LEFT", "RIGHT")
    x, distance = context.broadcast(x, distance)
    keeps_sign = direction == "RIGHT" and x.dtype.lowest < 0
    return ir.where(
        (distance >= 0) & (distance < x.dtype.bits),
        x << distance if direction == "LEFT" else x >> distance,
        x >> x.dtype.bits - 1 if keeps_sign else 0,
    )


@lowers("IsNaN")
def is_nan(x: Value) -> Value:
    return ir.apply(Op.IS_NAN, ir.convert(x, DType.FLOAT32) if x.dtype.is_narrow else x)


@lowers("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = ir.convert(x, DType.FLOAT32) if x.dtype.is_narrow else x
    negative = ir.apply(Op.EQUAL, x, -math.inf) & bool(detect_negative)
    return negative | (ir.apply(Op.EQUAL, x, math.inf) & bool(detect_positive))


@lowers("Where")
def where(context: Context, condition: Value, if_true: Value, if_false: Value) -> Value:
    return ir.where(*context.broadcast(condition, if_true, if_false))
