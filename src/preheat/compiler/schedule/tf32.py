"""Finds the buffers to round to TF32 as they are written.

Tensor cores truncate a float32 operand. That shrinks every matmul's result a little, and the bias
builds up from layer to layer. Rounding to nearest first leaves only noise.
"""

from __future__ import annotations

from collections.abc import Sequence

from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.ir.heavy import tile_operands, tile_source
from preheat.compiler.schedule.group import Group
from preheat.dtypes import DType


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
