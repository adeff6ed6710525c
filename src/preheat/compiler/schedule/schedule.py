"""All the decisions that a code generator is given."""

from __future__ import annotations

from dataclasses import dataclass

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.schedule.fuse import fuse
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.layout import Layout
from preheat.compiler.schedule.memory import Scratch, plan_scratch
from preheat.compiler.schedule.precision import only_multiplied
from preheat.dims import Assumptions

_LARGEST_32_BIT_TENSOR = 2**31 - 2**20
"""Leaves room for the lanes that hang over the end of the last tile."""


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    groups: list[Group]
    layout: Layout
    scratch: Scratch
    use_tf32: bool
    rounded_to_tf32: set[Value]
    wide_offsets: bool


def schedule(graph: Graph, assumptions: Assumptions, *, use_tf32: bool) -> Schedule:
    graph = _with_own_outputs(graph)
    groups = fuse(graph)
    return Schedule(
        graph,
        groups,
        Layout(graph, groups),
        plan_scratch(graph, groups),
        use_tf32,
        only_multiplied(graph, groups) if use_tf32 else set(),
        wide_offsets=not _offsets_fit_32_bits(graph, assumptions),
    )


def _with_own_outputs(graph: Graph) -> Graph:
    """Every output needs a kernel to write it, and a buffer that is not another's."""
    outputs: list[Value] = []
    for value in graph.outputs:
        borrowed = isinstance(value.op, ir.Input | ir.Constant) or value in outputs
        outputs.append(ir.apply(Op.COPY, value) if borrowed else value)
    return Graph(tuple(outputs))


def _offsets_fit_32_bits(graph: Graph, assumptions: Assumptions) -> bool:
    largest: list[dims.Dim] = []
    for size in dict.fromkeys(value.size for value in graph.values):
        if not any(dims.proves_at_least(other, size) for other in largest):
            largest = [*(other for other in largest if not dims.proves_at_least(size, other)), size]
    conditions = [dims.at_least(_LARGEST_32_BIT_TENSOR, size) for size in largest]
    # 64-bit offsets serve every size, so only the 32-bit ones need guards.
    fit = all(condition.holds(assumptions.witness) for condition in conditions)
    return fit and all(map(assumptions.guard, conditions))
