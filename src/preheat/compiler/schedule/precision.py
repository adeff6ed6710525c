"""Decides whether TF32 is worth its error, and which buffers to round to it as they are written.

Tensor cores drop the low bits of an operand. That shrinks every product a little, and the bias
builds up from layer to layer. Rounding first leaves only noise.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.roots import tile_operands, tile_source
from preheat.dims import Assumptions, Dim
from preheat.dtypes import DType

_SMALLEST_TILE = 16 * 16


def fills_tensor_cores(graph: Graph, assumptions: Assumptions) -> bool:
    """Whether any product's matrix fills a tile. If none does, full float32 is about as quick.

    Rows are left out of it, so weights settle the answer and nearly no model needs a guard.
    """
    sizes: list[Dim] = []
    for x in graph.values:
        if isinstance(x.op, ir.Conv):
            sizes.append(x.inputs[1].size)
        elif tile_operands(x):
            sizes.append(x.inputs[0].shape[-1] * x.shape[-1])
    if not sizes or any(dims.proves_at_least(size, _SMALLEST_TILE) for size in sizes):
        return True
    largest = functools.reduce(dims.maximum, dict.fromkeys(sizes))
    return assumptions.guard(dims.at_least(largest, _SMALLEST_TILE))


def only_multiplied(graph: Graph, groups: Sequence[Group]) -> set[Value]:
    """The float32 values that nothing but tensor cores reads."""

    def feeds_only_tiles(value: Value) -> bool:
        return value not in graph.outputs and all(
            feeds_only_tiles(user)
            if isinstance(user.op, ir.Reindex)
            else tile_operands(user).count(value) == user.inputs.count(value)
            for user in graph.users[value]
        )

    sources = {tile_source(x) for group in groups for x in tile_operands(group.anchor)}
    return {x for x in sources if x.dtype is DType.FLOAT32 and feeds_only_tiles(x)}
