"""A concat or a tile with nothing fused to it, as one `memcpy` for each contiguous run.

The pointwise template would work out, for every vector, which part or repeat it lies in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.llvm.template import LoopNestTemplate, ParallelWork, accesses, length
from preheat.compiler.codegen.template import Declined, SizeClasses, implements
from preheat.compiler.ir import Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.schedule.group import Read, extent, operand_reads
from preheat.dims import Dim, Shape
from preheat.plan import CpuTarget
from preheat.runtime.memory import CACHE_LINE

_BYTES_IN_A_CYCLE = 16


@dataclass(frozen=True)
class CopiedBytes:
    in_a_task: int

    def __str__(self) -> str:
        return f"copies of contiguous runs, {self.in_a_task >> 10} KiB to a task"


class _Run(NamedTuple):
    """Adjacent elements of `source`, which a row of the result holds `repeats` times over."""

    source: Value
    offset: Dim
    length: Dim
    repeats: Dim = 1


@implements(ir.Elementwise, on=CpuTarget, priority=3)
class BlockCopy(LoopNestTemplate[CopiedBytes]):
    def can_run(self) -> Literal[True] | Declined:
        if not self._runs:
            return Declined("it is not a lone concat or tile of contiguous runs")
        total = sum(typical(run.length) for run in self._runs) * self.group.anchor.dtype.itemsize
        if total < CACHE_LINE * len(self._runs):
            return Declined("its runs are too short")
        return True

    @cached_property
    def _columns(self) -> Shape:
        """The loops within a row: a concat's axis and those inside it, or else the innermost."""
        result, loops = self.group.anchor, self._loops
        if not isinstance(result.op, ir.Concat):
            return loops[-1:]
        along = self.group.members[result][result.op.axis]
        return loops[loops.index(along) :] if along in loops else ()

    @cached_property
    def _runs(self) -> list[_Run]:
        """What makes up a row, in order. It is empty if the group is no such copy."""
        group, result = self.group, self.group.anchor
        is_lone = list(group.members) == [result] and isinstance(result.op, ir.Concat | ir.Reindex)
        if not (is_lone and self._columns):
            return []
        target = Read(result, group.members[result])
        run_of = self._part if isinstance(result.op, ir.Concat) else self._tile
        runs = list(map(run_of, operand_reads(*target)))
        is_copy = all(runs) and self._run(target, self._columns[0])
        return [run for run in runs if run] if is_copy else []

    def _part(self, part: Read) -> _Run | None:
        concat = self.group.anchor.op
        assert isinstance(concat, ir.Concat)
        along, position = dims.index("along", part.value.shape[concat.axis]), list(part.position)
        position[concat.axis] = along
        return self._run(Read(part.value, tuple(position)), along)

    def _tile(self, read: Read) -> _Run | None:
        """If the column is read only modulo the length of one of the source's axes."""
        (column,), view = self._columns, self.group.anchor.op
        assert isinstance(view, ir.Reindex)
        for axis, (at, period) in enumerate(zip(read.position, read.value.shape, strict=True)):
            if period not in (0, 1) and column != at == dims.mod(column, period):
                along, repeats = dims.index("along", period), dims.floordiv(extent(column), period)
                position = (*read.position[:axis], along, *read.position[axis + 1 :])
                run = self._run(Read(read.value, position), along)
                is_whole = repeats * period == extent(column) and not view.valid
                return run._replace(repeats=repeats) if run and is_whole else None
        return None

    def _run(self, read: Read, along: Dim) -> _Run | None:
        """The elements as `along` and the loops inside it run, if they are adjacent in memory."""
        loops, stored = (along, *self._columns[1:]), {x.value for x in accesses(self.group)}
        while read.value not in stored:
            if not isinstance(view := read.value.op, ir.Reindex) or view.valid:
                return None
            (read,) = operand_reads(*read)
        start = self.schedule.layout.offset(*read) - dims.flatten(loops, list(map(extent, loops)))
        is_adjacent = dims.indices(start).isdisjoint(dims.indices(along, *self._columns))
        return _Run(read.value, start, length(loops)) if is_adjacent else None

    def size_classes(self) -> SizeClasses[CopiedBytes]:
        return SizeClasses((CopiedBytes(128 << 10),))

    def write(self, size: CopiedBytes, fused: LlvmFused) -> ParallelWork:
        """A task is some short rows, or a piece of a long one."""
        builder, result = fused.builder, self.group.anchor
        others = self._loops[: -len(self._columns)]
        outer, inner = others[:-1], others[-1:]
        width, most = length(self._columns), size.in_a_task // result.dtype.itemsize
        height = dims.maximum(dims.floordiv(most, dims.maximum(width, 1)), 1)
        counts = length(outer), dims.ceildiv(length(inner), height), dims.ceildiv(width, most)
        fused.computed.add(result)
        with builder.tasks(*counts) as (plane, band, piece):
            fused.bind(outer, plane)
            fused.bind(self._columns, 0)
            top, left = builder.formula(band * height), builder.formula(piece * most)
            rows = partial(builder.iterations, length(inner), top, top + builder.formula(height))
            # Short rows get a loop of their own, since clipping a run can cost as much as its copy.
            is_short = builder.formula(width) <= most
            if not dims.is_nonnegative(width - most - 1):
                with fused.fn.when(is_short):
                    for target, source, _, count in self._copies(fused, rows()):
                        target.copy_from(source, count)
            if not dims.is_nonnegative(most - width):
                with fused.fn.when(~is_short):
                    for target, source, start, count in self._copies(fused, rows()):
                        first = (left - start).at_least(0)
                        stop = (left + most - start).at_most(count)
                        with fused.fn.when(first < stop):
                            (target + first).copy_from(source + first, stop - first)
        cycles = dims.ceildiv(result.size * result.dtype.itemsize, _BYTES_IN_A_CYCLE)
        return ParallelWork(dims.product(counts), cycles)

    def _copies(
        self, fused: LlvmFused, rows: Iterator[Dim]
    ) -> Iterator[tuple[Pointer, Pointer, Val, Val]]:
        """Each run's target and source, where in its row it starts, and its length."""
        builder, result = fused.builder, self.group.anchor
        row_start = self.schedule.layout.offset(result, self.group.members[result])
        for row in rows:
            fused.bind(self._loops[: -len(self._columns)][-1:], row)
            target = builder.address(fused.buffer(result), fused.bound(row_start))
            before: Dim = 0
            for run in self._runs:
                source = builder.address(fused.buffer(run.source), fused.bound(run.offset))
                with builder.loop(run.repeats) as number:
                    start = builder.formula(dims.abbreviate(before) + number * run.length)
                    yield target + start, source, start, builder.formula(run.length)
                before += run.length * run.repeats
