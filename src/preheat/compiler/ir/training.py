"""Attention for training: PyTorch's scaled_dot_product_attention, and its gradients."""

from __future__ import annotations

import math

from preheat import dims
from preheat.compiler.ir import dropout
from preheat.compiler.ir.operations import matmul, reduce
from preheat.compiler.ir.value import Value, apply, axes, broadcast, positions, view, where
from preheat.compiler.ir.views import insert_axes, move_axis, reshape
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.reference.elementwise import Op


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    *,
    scale: float,
    causal: bool,
    rate: float,
) -> tuple[Value, Value]:
    """The result, and the logarithm of each softmax's sum."""
    scores = _scores(q, k, bias, scale, causal)
    peak = _finite(reduce(Op.MAX, scores, [3]))
    powers = apply(Op.EXP, scores - insert_axes(peak, [3]))
    mass = reduce(Op.ADD, powers, [3])
    weights = powers / insert_axes(where(mass.equals(0), 1, mass), [3])
    out = matmul(_dropped(weights, seed, rate), _for_each_head(v.widened(), q.shape[1]))
    return out.cast(q.dtype), peak + apply(Op.LOG, mass)


def attend_backward(
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    out: Value,
    log_sum_exp: Value,
    *,
    scale: float,
    causal: bool,
    rate: float,
) -> tuple[Value, Value, Value, Value]:
    """The gradients of q, k, v and, in float32, the scores."""
    grad, heads = grad.widened(), q.shape[1]
    scores = _scores(q, k, bias, scale, causal)
    weights = apply(Op.EXP, scores - insert_axes(_finite(log_sum_exp), [3]))
    pull = matmul(grad, move_axis(_for_each_head(v.widened(), heads), 2, 3))
    mean_pull = reduce(Op.ADD, grad * out.widened(), [3])
    dscores = weights * (_dropped(pull, seed, rate) - insert_axes(mean_pull, [3]))
    dq = matmul(dscores, _for_each_head(k.widened(), heads)) * scale
    dk = _over_queries(dscores, q.widened(), k.shape[1]) * scale
    dv = _over_queries(_dropped(weights, seed, rate), grad, k.shape[1])
    return dq.cast(q.dtype), dk.cast(k.dtype), dv.cast(v.dtype), dscores


def _scores(q: Value, k: Value, bias: Value | None, scale: float, causal: bool) -> Value:
    keys = _for_each_head(k.widened(), q.shape[1])
    scores = matmul(q.widened(), move_axis(keys, 2, 3)) * scale
    if bias is not None and bias.dtype is DType.BOOL:
        scores = where(broadcast(bias, scores.shape), scores, -math.inf)
    elif bias is not None:
        scores += broadcast(bias.cast(scores.dtype), scores.shape)
    if causal:
        square = scores.shape[2:]
        scores = where(positions(square, 1) <= positions(square, 0), scores, -math.inf)
    return scores


def _finite(shift: Value) -> Value:
    return where(shift.equals(-math.inf), 0, shift)


def _dropped(x: Value, seed: Value | None, rate: float) -> Value:
    if rate == 0:
        return x
    assert seed is not None
    rows = insert_axes(dropout.lots(x.shape[:3], seed, 0), [3])
    kept = rows * dropout.lots(x.shape[3:], seed, 1) >= dropout.threshold(rate)
    return where(kept, x * dropout.boost(rate), 0)


def _for_each_head(x: Value, heads: Dim) -> Value:
    shape = (x.shape[0], heads, *x.shape[2:])
    batch, head, *rest = axes(shape)
    return view(x, shape, (batch, dims.floordiv(head, dims.floordiv(heads, x.shape[1])), *rest))


def _over_queries(weights: Value, x: Value, groups: Dim) -> Value:
    """`weights.T @ x`, summed over the heads of each group."""
    batch, heads, queries, _ = x.shape
    rows = (batch, groups, dims.floordiv(heads, groups) * queries)
    weights, x = (reshape(y, (*rows, y.shape[3])) for y in (weights, x))
    return matmul(move_axis(weights, 2, 3), x)
