"""The schedule: the decisions on fusion, order, layout and memory that a code generator gets."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.schedule.fuse import fuse
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.layout import Layout
from preheat.compiler.schedule.loops import Loops, with_own_stores
from preheat.compiler.schedule.memory import Scratch, plan_scratch
from preheat.compiler.schedule.offsets import with_offsets_as_arguments
from preheat.compiler.schedule.operand_limit import split_wide_concats
from preheat.compiler.schedule.order import independent_runs
from preheat.compiler.schedule.roots import is_stored_already
from preheat.compiler.schedule.tf32 import Rounding, tf32_roundings
from preheat.dims import Assumptions, Dim, Shape
from preheat.plan import Repeat

INT32_INDEX_LIMIT = 2**31 - 2**20
"""Leaves room for the lanes that hang over the end of the last tile."""


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    groups: list[Group]
    repeats: tuple[Repeat, ...]
    concurrent_runs: list[range]
    """Runs of independent kernels, which PDL lets share the GPU."""
    layout: Layout
    scratch: Scratch
    use_tf32: bool
    rounded_to_tf32: dict[Value, Rounding]
    wide_offsets: bool

    @cached_property
    def streams_weights(self) -> bool:
        """Whether its matmuls are all GEMVs, which mostly wait for their weights."""
        return self._weight_reuses == {1}

    @cached_property
    def has_few_rows(self) -> bool:
        """Whether it decodes a batch, whose matmuls also wait for their weights."""
        most = max((dims.interval(rows)[1] for rows in self._weight_reuses), default=0)
        return self.is_decoding and 1 < most <= ir.FEW_ROWS

    @cached_property
    def is_decoding(self) -> bool:
        """Whether it is a step of decoding, in whose small kernels only latency counts."""
        ops = (x.op for x in self.graph.values)
        return self.streams_weights or any(isinstance(x, ir.Heavy) and x.is_decoding for x in ops)

    @cached_property
    def _weight_reuses(self) -> set[Dim]:
        reuses = (x.op.weight_reuse(x) for x in self.graph.values if isinstance(x.op, ir.Heavy))
        return {rows for rows in reuses if rows is not None}

    @cached_property
    def concurrent_with(self) -> dict[Group, list[Group]]:
        """For each kernel in one of those runs, the whole run."""
        runs = [self.groups[run.start : run.stop] for run in self.concurrent_runs]
        return {} if self.streams_weights else {group: run for run in runs for group in run}

    def locate(self, group: Group, operand: Value, position: Shape) -> tuple[Value, Dim, Shape]:
        """An operand that is a view of memory: its buffer, its offset, and its validity tests."""
        if any(read.value is operand for read in group.reads):
            return operand, self.layout.offset(operand, position), ()
        assert isinstance(operand.op, ir.Reindex)
        index, valid = (
            ir.at(formulas, operand.shape, position)
            for formulas in (operand.op.index, operand.op.valid)
        )
        return operand.inputs[0], self.layout.offset(operand.inputs[0], index), valid


def schedule(
    graph: Graph, assumptions: Assumptions, *, use_tf32: bool, has_pdl: bool = False
) -> Schedule:
    graph = _with_own_outputs(with_own_stores(split_wide_concats(graph)))
    loops = Loops(graph)
    groups, repeats = fuse(graph, loops)
    if (shared := with_offsets_as_arguments(graph, groups)) is not graph:
        graph, loops = shared, Loops(shared)
        groups, repeats = fuse(graph, loops)
    concurrent_runs = independent_runs(groups) if has_pdl and not repeats else []
    return Schedule(
        graph,
        groups,
        repeats,
        concurrent_runs,
        Layout(graph, groups, loops.shares),
        plan_scratch(graph, groups, repeats, loops.shares, concurrent_runs),
        use_tf32,
        tf32_roundings(graph, groups) if use_tf32 else {},
        wide_offsets=not _offsets_fit_32_bits(graph, loops, assumptions),
    )


def _with_own_outputs(graph: Graph) -> Graph:
    """Every output needs a kernel to write it, and a buffer that is not another's."""
    outputs: list[Value] = []
    for value in graph.outputs:
        op = ir.producer(value)[0].op
        is_extern = isinstance(op, ir.Heavy) and op.is_extern
        borrowed = is_extern or isinstance(op, ir.Constant) or is_stored_already(value)
        copy = ir.Elementwise(Op.COPY, duplicates=value in outputs)
        needs_copy = borrowed or copy.duplicates
        outputs.append(replace(ir.apply(Op.COPY, value), op=copy) if needs_copy else value)
    return Graph(tuple(outputs))


def _covers(size: Dim, other: Dim) -> bool:
    """Whether `size` is provably no smaller.

    A proof about unrelated symbols or divisions is slow and seldom succeeds, so it is not tried.
    """
    return set(dims.atoms(size)).issuperset(dims.atoms(other)) and dims.proves_at_least(size, other)


def _offsets_fit_32_bits(graph: Graph, loops: Loops, assumptions: Assumptions) -> bool:
    largest: list[Dim] = []
    shared = (share.parts * share.owner.size for share in loops.shares.values())
    counts = (x.op.count for x in graph.values if isinstance(x.op, ir.Loop))
    for size in dict.fromkeys([*(value.size for value in graph.values), *shared, *counts]):
        if not any(_covers(other, size) for other in largest):
            largest = [*(other for other in largest if not _covers(size, other)), size]
    conditions = [dims.at_least(INT32_INDEX_LIMIT, size) for size in largest]
    # 64-bit offsets serve every size, so only the 32-bit ones need guards.
    fit = all(condition.holds(assumptions.hints) for condition in conditions)
    return fit and all(map(assumptions.guard, conditions))
