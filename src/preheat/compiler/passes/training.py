"""Suits training's attention to a device. What no template serves is spelled out in products."""

from __future__ import annotations

import math
from collections.abc import Callable

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.ir.dropout import boost, threshold
from preheat.compiler.passes import simplify
from preheat.dims import Dim
from preheat.dtypes import DType


def lower_attention_for_gpu(graph: Graph, head_bytes: int) -> Graph:
    """`head_bytes` is the widest row of q, k or v that the templates take."""
    return _replace(graph, lambda x: None if _has_template(x, head_bytes) else _spelled_out(x))


def lower_attention_for_cpu(graph: Graph) -> Graph:
    """Only the forward half has a template. It reads keys and values often, so they are widened."""

    def suited(value: Value) -> tuple[Value, Value]:
        if not isinstance(value.op, ir.Attend) or not _has_template(value, math.inf):
            return _spelled_out(value)
        given = ir.Scoring(*value.inputs)
        k, v = (_for_each_head(x, given) for x in (given.k, given.v))
        unread = ir.constant(True)
        scoring = given._replace(k=k, v=v, clear_first=unread, clear_stop=unread, bits=unread)
        types = (value.dtype, value.shape), (DType.FLOAT32, value.shape[:3])
        out, log_sum_exp = ir.results(value.op, scoring, *types)
        return out, log_sum_exp

    return _replace(graph, suited)


def _replace(graph: Graph, by: Callable[[Value], tuple[Value, Value] | None]) -> Graph:
    """`by` gives the replacement of each of a primitive's results."""
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        if isinstance(value.op, ir.Attend | ir.AttendBackward) and (found := by(value)):
            for number, result in ir.used_results(graph, value).items():
                replacements[result] = found[number].cast(result.dtype)
    return simplify.replace(graph, replacements)


def _spelled_out(value: Value) -> tuple[Value, Value]:
    op = value.op
    assert isinstance(op, ir.Attend | ir.AttendBackward)
    return _forward(value, op) if isinstance(op, ir.Attend) else _backward(value, op)


def _has_template(value: Value, head_bytes: float) -> bool:
    operands = value.inputs[: 3 if isinstance(value.op, ir.Attend) else 4]
    widest = min(256, head_bytes / value.dtype.itemsize)
    return value.dtype.arithmetic is DType.FLOAT32 and all(
        0 not in x.shape and isinstance(x.shape[3], int) and x.shape[3] <= widest for x in operands
    )


def _forward(value: Value, op: ir.Attend) -> tuple[Value, Value]:
    scoring = ir.Scoring(*value.inputs)
    scores = _scores(scoring, op.scale)
    peak = _finite(ir.reduce(Op.MAX, scores, [3]))
    powers = ir.apply(Op.EXP, scores - ir.insert_axes(peak, [3]))
    mass = ir.reduce(Op.ADD, powers, [3])
    weights = powers * ir.insert_axes(ir.apply(Op.RECIPROCAL, mass.at_least(0.5)), [3])
    out = ir.matmul(_dropped(weights, scoring, op.rate), _for_each_head(scoring.v, scoring))
    relative = ir.insert_axes(peak, [3]) - scoring.bias_peak
    return out, ir.select(relative, 3, 0) + ir.apply(Op.LOG, mass)


def _backward(value: Value, op: ir.AttendBackward) -> tuple[Value, Value]:
    grad, scoring, _, log_sum_exp, mean_pull = ir.Backward.of(value)
    q, k, v, *_ = scoring
    relative = _scores(scoring, op.scale) - scoring.bias_peak
    weights = ir.apply(Op.EXP, relative - _finite(log_sum_exp))
    pull = ir.matmul(grad.widened(), ir.move_axis(_for_each_head(v, scoring), 2, 3))
    dscores = weights * (_dropped(pull, scoring, op.rate) - mean_pull * boost(op.rate))
    dq = ir.matmul(dscores, _for_each_head(k, scoring)) * op.scale
    dk = _over_queries(dscores, q, k.shape[1]) * op.scale
    dv = _over_queries(_dropped(weights, scoring, op.rate), grad, k.shape[1])
    wanted = [dq] * op.of_queries + [dk, dv] * op.of_keys
    padded = (ir.pad(x, [(0, value.shape[3] - x.shape[3])]) for x in wanted)
    return ir.concat([ir.move_axis(x, 1, 2) for x in padded], 2), dscores


def _scores(scoring: ir.Scoring, scale: float) -> Value:
    keys = ir.move_axis(_for_each_head(scoring.k, scoring), 2, 3)
    scores = ir.matmul(scoring.q.widened(), keys) * scale
    if ir.uniform(scoring.bias) != 0:
        scores += scoring.bias.cast(scores.dtype)
    return ir.where(scoring.mask, scores, -math.inf)


def _finite(shift: Value) -> Value:
    return ir.where(shift.equals(-math.inf), 0, shift)


def _dropped(x: Value, scoring: ir.Scoring, rate: float) -> Value:
    if rate == 0:
        return x
    noise = scoring.head_lots * scoring.query_lots * scoring.key_lots
    return ir.where(noise >= threshold(rate), x * boost(rate), 0)


def _for_each_head(x: Value, scoring: ir.Scoring) -> Value:
    shape = (*scoring.shape[:2], *x.shape[2:])
    batch, head, *rest = ir.axes(shape)
    group = dims.floordiv(head, dims.floordiv(shape[1], x.shape[1]))
    return ir.view(x.widened(), shape, (batch, group, *rest))


def _over_queries(weights: Value, x: Value, groups: Dim) -> Value:
    """`weights.T @ x`, summed over the heads of each group."""
    batch, heads, queries, _ = x.shape
    rows = (batch, groups, dims.floordiv(heads, groups) * queries)
    weights, x = (ir.reshape(y.widened(), (*rows, y.shape[3])) for y in (weights, x))
    return ir.matmul(ir.move_axis(weights, 2, 3), x)
