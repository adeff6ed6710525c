"""Type rules for the primitives of language models."""

from __future__ import annotations

from preheat.compiler.ir.primitives import CachedAttention, KVCacheUpdate, QuantizedMatmul
from preheat.compiler.ir.value import Value
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.reference.blocks import BlockWeights


def block_matmul(a: Value, weights: BlockWeights, *, may_round: bool) -> Value:
    assert (a.shape[-1], a.dtype.numpy) == (weights.depth, weights.scales.dtype)
    return Value(
        QuantizedMatmul(weights, may_round), (a,), a.dtype, (*a.shape[:-1], weights.columns)
    )


def append(past: Value, new: Value, starts: Value, length: Dim, site: str) -> Value:
    """`length` must be at least that of the past."""
    batch, heads, _, depth = new.shape
    assert (past.dtype, *past.shape[:2], past.shape[3]) == (new.dtype, batch, heads, depth)
    assert (starts.dtype, starts.shape) == (DType.INT32, (batch,))
    return Value(KVCacheUpdate(site), (past, new, starts), new.dtype, (batch, heads, length, depth))


def cached_attention(
    op: CachedAttention, q: Value, k: Value, v: Value, last: Value, bias: Value, sinks: Value
) -> Value:
    *rows, depth = q.shape
    assert k.shape == v.shape == (*rows[:-1], k.shape[-2], depth)
    assert (last.dtype, last.shape, sinks.shape) == (DType.INT32, tuple(rows), tuple(rows))
    assert bias.shape == (*rows, k.shape[-2])
    operands = q, k, v, last, bias, sinks
    if op.parts > 1:
        return Value(op, operands, DType.FLOAT32, (*rows, op.parts, depth + op.SPARE_CHANNELS))
    return Value(op, operands, q.dtype, q.shape)
