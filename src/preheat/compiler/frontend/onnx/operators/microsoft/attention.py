"""The attention operators that came before the standard one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators import matmul, qlinear, rope
from preheat.compiler.frontend.onnx.operators.attention import (
    after_past,
    join_heads,
    scores_of,
    split_heads,
    weighted_values,
)
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_exact_rank,
    check_length,
)
from preheat.compiler.frontend.onnx.operators.normalization import softmax_over
from preheat.compiler.frontend.onnx.operators.reshaping import exact_quotient
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Value
from preheat.dims import Dim, Shape
from preheat.dtypes import DType


@dataclass(frozen=True)
class _Settings:
    heads: int
    scale: float | None
    is_causal: int
    penalty: float
    """What a hidden key adds to its scores."""


@lowers("com.microsoft.Attention", types="T T T I T T I")
def attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul.biased(context, matmul.matmul(context, x, weights), bias)
    settings = _Settings(num_heads, scale, unidirectional, mask_filter_value)
    return _self_attention(context, projected, qkv_hidden_sizes, mask, past, score_bias, settings)


@lowers("com.microsoft.QAttention", types="A B T T T I A B T")
def quantized_attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float | None = None,
    unidirectional: int = 0,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = qlinear.matmul_to_float(
        context, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias
    )
    settings = _Settings(num_heads, scale, unidirectional, mask_filter_value)
    return _self_attention(context, projected, qkv_hidden_sizes, mask, past, None, settings)


@lowers("com.microsoft.MultiHeadAttention", types="T T T T I T T T I I")
def multi_head_attention(
    context: Context,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> Sequence[Value]:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unpacked(context, q, 3)
    elif v is None:
        k, v = _unpacked(context, k, 2)
    heads = [x if x.rank == 4 else split_heads(context, x, num_heads) for x in (q, k, v)]
    if bias is not None:
        widths = [x.shape[1] * x.shape[3] for x in heads]
        parts = _split(context.conform(bias, [sum(widths)], "the bias"), widths)
        # Keys and values that come by head are a cache, and have had their bias.
        heads = [
            x + ir.reshape(part, (x.shape[1], 1, x.shape[3])) if given.rank == 3 else x
            for x, part, given in zip(heads, parts, (q, k, v), strict=True)
        ]
    k, v = after_past(context, past_k, heads[1]), after_past(context, past_v, heads[2])
    settings = _Settings(num_heads, scale, unidirectional, mask_filter_value)
    past = 0 if past_k is None else past_k.shape[2]
    return _attend(context, heads[0], k, v, past, mask, score_bias, settings), k, v


@lowers("com.microsoft.RotaryEmbedding", types="T I T T")
def rotary_embedding(
    context: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """ONNX Runtime ignores `scale` too."""
    check_exact_rank("its input", x, 3, 4)
    check_exact_rank("cos_cache", cos, 2)
    if x.rank == 3 and not num_heads:
        width = 2 * context.specialize(cos.shape[1])
        check(width, "cos_cache is empty")
        num_heads = context.specialize(exact_quotient(context, x.shape[2], width))
    if rotary_embedding_dim > 0:
        depth = x.shape[3] if x.rank == 4 else dims.floordiv(x.shape[2], max(num_heads, 1))
        cos, sin = (_partial_table(context, y, rotary_embedding_dim, depth) for y in (cos, sin))
    if positions.rank < 2:
        positions = context.scalar(positions).cast(DType.INT64) + ir.positions([x.shape[-2]], 0)
    return rope.rotary_embedding(
        context,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _partial_table(context: Context, table: Value, width: int, depth: Dim) -> Value:
    """A RoPE table for the first `width` channels, from one that may be as wide as the head.

    ONNX Runtime reads such a table's memory as rows of `width / 2`, and so does this.
    """
    check_exact_rank("a table of angles", table, 2)
    rows, columns = table.shape[0], context.specialize(table.shape[1])
    if columns <= width // 2 or not context.assume(dims.equal(columns, dims.floordiv(depth, 2))):
        return table
    shape = (rows, width // 2)
    return ir.view(
        table, shape, dims.unflatten(dims.flatten(ir.axes(shape), shape), (rows, columns))
    )


def _self_attention(
    context: Context,
    projected: Value,
    widths: Sequence[Dim],
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    settings: _Settings,
) -> Sequence[Value]:
    check_exact_rank("its input", projected, 3)
    widths = widths or [exact_quotient(context, projected.shape[2], 3)] * 3
    check_length("qkv_hidden_sizes", widths, 3)
    check(all(map(dims.is_nonnegative, widths)), "qkv_hidden_sizes is negative")
    context.unify(projected.shape[2], sum(widths), "it projects to {} channels, and needs {}")
    q, k, v = (split_heads(context, x, settings.heads) for x in _split(projected, widths))
    if past is not None:
        check_exact_rank("the past", past, 5)
        past = context.conform(past, (2, *past.shape[1:]), "the past")
        k, v = (after_past(context, ir.select(past, 0, n), x) for n, x in enumerate((k, v)))
    y = _attend(context, q, k, v, k.shape[2] - q.shape[2], mask, score_bias, settings)
    if not context.wants(1):
        return [y]
    return y, ir.stack([k, context.conform(v, k.shape, "the value")], 0)


def _attend(
    context: Context,
    q: Value,
    k: Value,
    v: Value,
    past: Dim,
    mask: Value | None,
    bias: Value | None,
    settings: _Settings,
) -> Value:
    scores = scores_of(context, q, k, settings.scale or None)
    if bias is not None:
        scores += context.broadcast_to(bias.widened(), scores.shape)
    if mask is not None:
        penalties = ir.where(
            _kept(context, mask, scores.shape), 0, ir.constant(settings.penalty, scores.dtype)
        )
        scores += context.broadcast_to(penalties, scores.shape)
    if settings.is_causal:
        scores = ir.where(_is_in_future(scores.shape[2], scores.shape[3], past), -math.inf, scores)
    return join_heads(weighted_values(context, softmax_over(scores, [3]).cast(q.dtype), v))


def _is_in_future(queries: Dim, keys: Dim, past: Dim) -> Value:
    """The causal mask `[queries, keys]` of ONNX Runtime's CPU kernel.

    The first query is aligned with the first key after the past. The last query sees every key,
    which matters only if there are more new keys than queries.
    """
    query, key = ir.axes((queries, keys))
    last_seen = past + query
    if not dims.proves_at_least(past + queries, keys):
        last_seen += dims.maximum(query + 2 - queries, 0) * keys
    return ir.iota((queries, keys), last_seen - key) < 0


def _kept(context: Context, mask: Value, shape: Shape) -> Value:
    """Which keys each query attends to, from any form of mask."""
    check_exact_rank("the mask", mask, 1, 2, 3, 4)
    batch, _, queries, keys = shape
    if mask.rank == 4:
        context.require(dims.at_least(keys, queries), "its mask has rows for {} queries, not {}")
        for extent in mask.shape[2:]:
            context.require(
                dims.at_least(extent, keys), "its mask covers {} keys of {}", extent, keys
            )
        return ir.narrow(ir.narrow(mask, 2, keys - queries, queries), 3, 0, keys) > 0
    if mask.rank > 1:
        return ir.insert_axes(mask, [1, 2][: 4 - mask.rank]) > 0
    key = ir.positions([keys], 0)
    bounds = ir.insert_axes(mask.cast(DType.INT64), [1, 2, 3])
    if context.hint(mask.size) == 2 * context.hint(batch):
        context.unify(mask.size, 2 * batch, "its mask has {} entries, but needs {}")
        return (key < ir.narrow(bounds, 0, 0, batch)) & (key >= ir.narrow(bounds, 0, batch, batch))
    with_offsets = context.hint(mask.size) == 3 * context.hint(batch) + 2
    context.unify(
        mask.size, 3 * batch + 2 if with_offsets else batch, "its mask has {} entries, but needs {}"
    )
    return key < ir.narrow(bounds, 0, 0, batch)


def _unpacked(context: Context, packed: Value, count: int) -> list[Value]:
    """`[batch, tokens, heads, count, depth]` as `count` of `[batch, tokens, heads * depth]`."""
    check_exact_rank("a packed input", packed, 5)
    batch, tokens, heads, _, depth = packed.shape
    packed = context.conform(packed, (batch, tokens, heads, count, depth), "a packed input")
    return [
        ir.reshape(ir.select(packed, 3, n), (batch, tokens, heads * depth)) for n in range(count)
    ]


def _split(x: Value, widths: Sequence[Dim]) -> list[Value]:
    return [ir.narrow(x, x.rank - 1, sum(widths[:n]), width) for n, width in enumerate(widths)]


def _refuse(**features: object) -> None:
    for name, used in features.items():
        if used:
            raise errors.NotImplemented(name)
