"""Suits the decoding of one token to a GPU, where it is too little work for too many kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from operator import add, mul

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify
from preheat.dtypes import DType

_FEWEST_PARTS, _MOST_PARTS = 4, 16
"""One elementwise kernel merges the parts, and has room for only so many values."""
_TYPICAL_BATCH = 8


def lower_decoding(graph: Graph, processors: int) -> Graph:
    replacements: dict[Value, Value | None] = {}
    narrowed = cache(_narrowed)  # Siblings must be given the same value.
    for value in graph.values:
        if isinstance(value.op, ir.CachedAttention):
            replacements[value] = _split_keys(value, value.op, processors)
        elif isinstance(value.op, ir.QuantizedMatmul):
            replacements[value] = _absorb_norm(value, value.op, narrowed)
    return simplify.replace(graph, {old: new for old, new in replacements.items() if new})


def _split_keys(value: Value, op: ir.CachedAttention, processors: int) -> Value | None:
    """A block for each head would leave most of the device idle."""
    batch, heads, queries, depth = value.shape
    last = value.inputs[3]
    by_query = dims.indices(ir.axes(last.shape)[2])
    ends_alike = not by_query or (
        isinstance(last.op, ir.Reindex) and not by_query & dims.indices(*last.op.index)
    )
    if not (ends_alike and isinstance(queries, int) and isinstance(heads, int)):
        return None
    caches = heads * (batch if isinstance(batch, int) else _TYPICAL_BATCH)
    if not 0 < caches <= processors // 2:
        return None
    parts = min(max(1 << (4 * processors // caches).bit_length() - 1, _FEWEST_PARTS), _MOST_PARTS)
    split = ir.cached_attention(replace(op, parts=parts), *value.inputs)
    *row, channel = ir.axes(value.shape)

    def each_part(at: dims.Dim) -> list[Value]:
        return [ir.view(split, value.shape, (*row, part, at)) for part in range(parts)]

    # Each channel reads a copy. Were they to share one, its arithmetic would be a kernel more.
    logarithms = each_part(depth + dims.mod(channel, op.SPARE_CHANNELS))
    peak = reduce(partial(ir.apply, Op.MAX), logarithms)
    weights = [ir.apply(Op.EXP, x - peak) for x in logarithms]
    mixed: Value = reduce(add, map(mul, each_part(channel), weights))
    return (mixed / reduce(add, weights)).cast(value.dtype)


def _absorb_norm(
    product: Value, op: ir.QuantizedMatmul, narrowed: Callable[[Value, DType], Value]
) -> Value | None:
    """Every block of a product with one row reads all of it, and so can take its norm."""
    (normalised,) = product.inputs
    if dims.product(product.shape[:-1]) != 1 or not (scaled := _uncast(normalised)).applies(Op.MUL):
        return None
    unit, gain = scaled.inputs
    if not unit.applies(Op.MUL):
        return None
    wide, inverse = unit.inputs
    x, epsilon = _uncast(wide), _epsilon(_source(inverse), wide)
    if epsilon is None or x.dtype is not product.dtype or wide.dtype is not DType.FLOAT32:
        return None
    if not isinstance(gain.op, ir.Constant):
        return None  # The kernel reads it before those ahead have ended.
    return replace(product, op=replace(op, epsilon=epsilon), inputs=(x, narrowed(gain, x.dtype)))


def _narrowed(constant: Value, dtype: DType) -> Value:
    """In that type, if nothing is lost."""
    assert isinstance(constant.op, ir.Constant)
    narrow = ir.constant(constant.op.data, dtype)
    assert isinstance(narrow.op, ir.Constant)
    return narrow if np.array_equal(narrow.op.data, constant.op.data) else constant


def _epsilon(inverse: Value, x: Value) -> float | None:
    """If `inverse` is `rsqrt(mean(x * x) + epsilon)`."""
    if not inverse.applies(Op.RSQRT) or not (shifted := inverse.inputs[0]).applies(Op.ADD):
        return None
    mean, epsilon = shifted.inputs[0], ir.uniform(shifted.inputs[1])
    if epsilon is None or not mean.applies(Op.MUL):
        return None
    total, share = mean.inputs[0], ir.uniform(mean.inputs[1])
    if total.op != ir.Reduce(Op.ADD, (x.rank - 1,)) or share is None:
        return None
    (squares,) = total.inputs
    is_mean = abs(share * dims.evaluate(x.shape[-1], {}) - 1) < 1e-6
    return (
        float(epsilon) if is_mean and squares.applies(Op.MUL) and squares.inputs == (x, x) else None
    )


def _uncast(value: Value) -> Value:
    return value.inputs[0] if value.applies(Op.CAST) else value


def _source(value: Value) -> Value:
    return value.inputs[0] if isinstance(value.op, ir.Reindex) and not value.op.valid else value
