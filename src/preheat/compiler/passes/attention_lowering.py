"""Lowers attention for a device: split-KV for decoding, and matmuls where no template serves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add, mul
from typing import TypeAlias

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.ir.dropout import boost, threshold
from preheat.compiler.passes import simplify
from preheat.dims import Dim
from preheat.dtypes import DType

_Operands: TypeAlias = ir.AttentionOperands[Value]

_FEWEST_SPLITS, _MOST_SPLITS = 4, 16
"""One elementwise kernel merges the splits, and has room for only so many values."""
_RESIDENT_WARPS, _RESIDENT_WARPS_OF_BEAMS = 8, 12
"""About how many splits an SM runs at once. Beams' cross-attention takes fewer registers."""


def lower_attention_for_gpu(graph: Graph, head_bytes: int) -> Graph:
    """`head_bytes` is the widest row of q, k or v that the backward template takes."""
    return _replace(graph, lambda x: None if _has_template(x, head_bytes) else _decomposed(x))


def lower_attention_for_cpu(graph: Graph) -> Graph:
    """Only the forward pass has a template. It reads keys and values often, so they are widened."""

    def lowered(node: Value) -> Sequence[Value]:
        if not isinstance(node.op, ir.Attention) or not _has_template(node, math.inf):
            return _decomposed(node)
        x = node.op.operands(node.inputs)
        assert x.block_mask
        k, v = (_for_each_head(y, x) for y in (x.k, x.v))
        bounds = ir.BlockMask(x.block_mask.first, x.block_mask.stop)  # It tests every score.
        return node.op.apply(x._replace(k=k, v=v, block_mask=bounds))

    return _replace(graph, lowered)


def split_kv(graph: Graph, processors: int) -> Graph:
    """Flash decoding. With a block for each head, one token would leave most of a GPU idle."""
    splits = {node: _split_count(node, processors) for node in graph.values}
    return simplify.replace(graph, {x: _in_splits(x, n) for x, n in splits.items() if n != 1})


def _split_count(node: Value, processors: int) -> Dim:
    if not isinstance(node.op, ir.Attention) or node.op.has_log_sum_exp:
        return 1
    if not ir.has_one_key_range(node.op.operands(node.inputs)):
        return 1
    batch, heads, queries, _ = node.shape
    # Only the beams of a source are queries whose count is free, and yet known to be small.
    are_beams = not isinstance(queries, int) and dims.proves_at_least(ir.FEW_ROWS, queries)
    if not (isinstance(heads, int) and (isinstance(queries, int) or are_beams)):
        return 1
    if not isinstance(batch, int):
        # As many as fill the GPU once, at each call's batch size.
        resident = _RESIDENT_WARPS_OF_BEAMS if are_beams else _RESIDENT_WARPS
        warps, fewest = resident * processors // max(heads, 1), dims.interval(batch)[0]
        filling = warps // max(int(fewest), 1)
        # Every batch pays for merging the most splits, so the smallest may fill only half the GPU.
        most = min(filling, max(filling, _MOST_SPLITS) // 2, _MOST_SPLITS)
        count = dims.minimum(dims.floordiv(warps, dims.maximum(batch, 1)), most)
        return dims.maximum(count, 1) if most > 1 else 1
    if not 0 < (blocks := heads * batch) <= processors // 2:
        return 1
    return min(max(1 << (4 * processors // blocks).bit_length() - 1, _FEWEST_SPLITS), _MOST_SPLITS)


def _in_splits(node: Value, count: Dim) -> Value:
    """The mean of the splits' outputs, weighted by a softmax over their log-sum-exps."""
    assert isinstance(node.op, ir.Attention)
    has_bias = bool(node.op.steps)
    split = replace(node.op, kv_splits=count, has_log_sum_exp=True, has_row_max=has_bias)
    *row, channel = ir.axes(node.shape)

    def each_split(x: Value, fill: float) -> list[Value]:
        """As many as there can be, since their count may follow the batch's size."""
        numbers = range(int(dims.interval(count)[1]))
        views = (ir.Reindex((*row, n, channel)[: x.rank], (count - 1 - n,), fill) for n in numbers)
        return [Value(view, (x,), x.dtype, node.shape) for view in views]

    results = split.apply(split.operands(node.inputs))
    outs, logs, *row_maxes = map(each_split, results, (0, -math.inf, -math.inf))
    # Each channel works out its row's weights. Doing that once would take another kernel.
    exponents = map(add, _less_their_max(*row_maxes), logs) if has_bias else _less_their_max(logs)
    weights = [ir.apply(Op.EXP, x) for x in exponents]
    mixed: Value = reduce(add, map(mul, outs, weights))
    return (mixed / _nonzero(reduce(add, weights))).cast(node.dtype)


def _less_their_max(values: Sequence[Value]) -> list[Value]:
    finite = values[0].at_least(float(np.finfo(np.float32).min))  # Every split may be empty.
    finite = replace(finite, op=ir.Elementwise(Op.MAX, hoists=False))
    highest = reduce(partial(ir.apply, Op.MAX), values[1:], finite)
    return [x - highest for x in values]


def _replace(graph: Graph, by: Callable[[Value], Sequence[Value] | None]) -> Graph:
    """`by` gives new results for a backward pass, or for attention with a block mask."""
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        is_masked = isinstance(value.op, ir.Attention) and value.op.numbers.block_mask
        if (is_masked or isinstance(value.op, ir.AttentionBackward)) and (found := by(value)):
            replacements |= {x: found[n] for n, x in ir.used_results(graph, value).items()}
        elif ir.joins_results(value) and value.inputs[0] in replacements:
            parts = tuple(replacements[x] for x in value.inputs)
            replacements[value] = replace(value, inputs=parts, dtype=parts[0].dtype)
    rounded = {old: new.cast(old.dtype) for old, new in replacements.items()}
    return simplify.replace(graph, rounded)


def _has_template(node: Value, head_bytes: float) -> bool:
    assert isinstance(node.op, ir.Heavy)
    widest = min(256, head_bytes / node.dtype.itemsize)
    return node.dtype.arithmetic is DType.FLOAT32 and all(
        0 not in x.shape and isinstance(x.shape[3], int) and x.shape[3] <= widest
        for x in (node.inputs[number] for number in node.op.tile_operands)
    )


def _decomposed(node: Value) -> Sequence[Value]:
    """The results by matmuls, which hold all the scores in memory."""
    if isinstance(node.op, ir.AttentionBackward):
        return _backward(node.op.forward, node.op.operands(node.inputs))
    assert isinstance(node.op, ir.Attention)
    return _forward(node.op, node.op.operands(node.inputs))


def _forward(op: ir.Attention, x: _Operands) -> Sequence[Value]:
    scores = _scores(op, x)
    row_max = ir.insert_axes(_finite(ir.reduce(Op.MAX, scores, [3])), [3])
    powers = ir.apply(Op.EXP, scores - row_max)
    row_sum = ir.reduce(Op.ADD, powers, [3])
    weights = powers * ir.insert_axes(ir.apply(Op.RECIPROCAL, _nonzero(row_sum)), [3])
    out = ir.matmul(_dropped(weights, op, x), _for_each_head(x.v, x))
    return out, ir.select(_relative(row_max, x), 3, 0) + ir.apply(Op.LOG, row_sum)


def _backward(op: ir.Attention, operands: ir.BackwardOperands[Value]) -> Sequence[Value]:
    grad, x, _, log_sum_exp, delta = operands
    weights = ir.apply(Op.EXP, _relative(_scores(op, x), x) - _finite(log_sum_exp))
    dweights = ir.matmul(grad.widened(), ir.move_axis(_for_each_head(x.v, x), 2, 3))
    dscores = weights * (_dropped(dweights, op, x) - delta * boost(op.dropout))
    dq = ir.matmul(dscores, _for_each_head(x.k, x)) * op.scale
    dk = _over_queries(dscores, x.q, x.k.shape[1]) * op.scale
    dv = _over_queries(_dropped(weights, op, x), grad, x.k.shape[1])
    return *(ir.move_axis(y, 1, 2) for y in (dq, dk, dv)), dscores


def _scores(op: ir.Attention, x: _Operands) -> Value:
    assert (op.softcap, x.sink) == (0, None), "only `ir.sdpa` is decomposed"
    scores = ir.matmul(x.q.widened(), ir.move_axis(_for_each_head(x.k, x), 2, 3)) * op.scale
    for step, bias in zip(op.steps, x.captured, strict=True):
        assert step == ir.ScoreStep(Op.ADD)
        scores = scores if ir.uniform(bias) == 0 else scores + bias.cast(scores.dtype)
    return ir.where(x.mask, scores, -math.inf) if x.mask else scores


def _relative(scores: Value, x: _Operands) -> Value:
    return scores - x.bias_max if x.bias_max else scores


def _finite(shift: Value) -> Value:
    return ir.where(shift.equals(-math.inf), 0, shift)


def _nonzero(row_sum: Value) -> Value:
    """A softmax's sum is at least 1, unless its row is empty and is to give zeros."""
    return row_sum.at_least(0.5)


def _dropped(weights: Value, op: ir.Attention, x: _Operands) -> Value:
    if not op.dropout:
        return weights
    is_kept = reduce(mul, x.dropout_factors) >= threshold(op.dropout)
    return ir.where(is_kept, weights * boost(op.dropout), 0)


def _for_each_head(kv: Value, x: _Operands) -> Value:
    shape = (*x.q.shape[:2], *kv.shape[2:])
    position = ir.axes(shape)
    return ir.view(kv.widened(), shape, (*ir.kv_head(x, position[:2]), *position[2:]))


def _over_queries(weights: Value, x: Value, kv_heads: Dim) -> Value:
    """`weights.T @ x`, summed over the heads that share each kv head."""
    batch, heads, queries, _ = x.shape
    rows = (batch, kv_heads, dims.floordiv(heads, kv_heads) * queries)
    weights, x = (ir.reshape(y.widened(), (*rows, y.shape[3])) for y in (weights, x))
    return ir.matmul(ir.move_axis(weights, 2, 3), x)
