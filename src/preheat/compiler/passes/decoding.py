"""Suits the decoding of one token to a GPU, where it is too little work for too many kernels."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from operator import add, mul

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify

_FEWEST_PARTS, _MOST_PARTS = 4, 16
"""One elementwise kernel merges the parts, and has room for only so many values."""
_TYPICAL_BATCH = 8


def lower_decoding(graph: Graph, processors: int) -> Graph:
    replacements: dict[Value, Value | None] = {}
    for value in graph.values:
        if isinstance(value.op, ir.CachedAttention):
            replacements[value] = _split_keys(value, value.op, processors)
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
