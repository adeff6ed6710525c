"""Matmuls and attention."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.frontend.aten.operators.operands import Number, broadcast_to
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Value
from preheat.dtypes import DType


@lowers("mm", "bmm")
def matmul(a: Value, b: Value) -> Value:
    # There is no template for float64.
    require(a.dtype is b.dtype and a.dtype.arithmetic is DType.FLOAT32)
    require(a.shape[-1] != 0)
    return ir.matmul(a, broadcast_to(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]), b.dtype))


@lowers("addmm", "baddbmm")
def biased_matmul(bias: Value, a: Value, b: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    result = matmul(a, b).widened()
    bias, scale, weight = (broadcast_to(x, result.shape, result.dtype) for x in (bias, alpha, beta))
    return result * scale if beta == 0 else result * scale + bias * weight


@lowers("preheat.attend.default")
def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    scale: float,
    causal: bool,
    rate: float,
) -> tuple[Value, Value]:
    return ir.sdpa(q, k, v, _over_scores(bias, q, k), seed, scale=scale, causal=causal, rate=rate)


@lowers("preheat.attend_backward.default")
def attend_backward(
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    result: Value,
    log_sum_exp: Value,
    scale: float,
    causal: bool,
    rate: float,
) -> tuple[Value, Value, Value, Value]:
    operands = grad, q, k, v, _over_scores(bias, q, k), seed, result, log_sum_exp
    return ir.sdpa_backward(*operands, scale=scale, causal=causal, rate=rate)


def _over_scores(bias: Value | None, q: Value, k: Value) -> Value | None:
    require(q.shape[0] == k.shape[0])
    return bias and broadcast_to(bias, (*q.shape[:3], k.shape[2]), bias.dtype)
