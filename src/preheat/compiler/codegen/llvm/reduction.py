"""Row kernels: reductions and the elementwise work around them, such as softmax and norms.

Vectors run along whichever loop is innermost in memory, be it folded or kept. A row is read
again from the cache for each reduction that needs an earlier one, and for the stores.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.builder import KernelBuilder
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.llvm.template import LlvmTemplate, ParallelWork, Tile, length
from preheat.compiler.codegen.reduction import RowTemplate
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.ir import Op, Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.schedule.group import Group, Read, leaves
from preheat.compiler.schedule.roots import is_row_reduction
from preheat.dims import Dim, Shape
from preheat.dtypes import DType
from preheat.plan import CpuTarget

_LONGEST_FLOAT32_SUM = 512
"""More terms than this in one lane are added up in float64, a run at a time."""
_FLOAT32_RUN = 32
_BLOCK_ROWS, _BLOCK_ELEMENTS = 16, 4096
"""The most in a block of rows, which must stay in L1 between passes."""
_IDLE_LANES = 0.08
"""The share of a row's lanes that is worth leaving idle, to interleave its chains of sums."""
_SLOW = (Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.POW)


def _needed_in_one_pass(group: Group, values: Sequence[Value]) -> set[Value]:
    """`values` and what they are computed from, back to loads and to the totals of other passes."""
    loaded = {read.value for read in group.reads}.difference(group.members)
    return set(ir.walk(values, lambda x: () if x in loaded or is_row_reduction(x) else x.inputs))


class _Total:
    """One reduction's accumulators. A long float32 sum is carried into float64 after each run."""

    def __init__(self, fused: LlvmFused, member: Value, *, is_long: bool) -> None:
        assert isinstance(member.op, ir.Reduce)
        self._fused, self._member, self._op = fused, member, member.op.op
        self._dtype = dtype = member.dtype.arithmetic
        identity = fused.number(ir.identity_of(self._op, dtype), dtype)
        self._identity = identity.spread(fused.builder.lanes)
        self._whole = self._partial = fused.fn.variable(self._identity)
        self.carries = is_long and self._op is Op.ADD and dtype is DType.FLOAT32
        if self.carries:
            self._whole = fused.fn.variable(self._identity.to(DType.FLOAT64))

    def add_element(self) -> None:
        fused, member, mask = self._fused, self._member, self._fused.builder.mask
        term = fused.element(member.inputs[0], fused.group.operand_positions[member])
        before = self._partial.get()
        after = scalars.operation(self._op, before, term.to(self._dtype))
        self._partial.set(mask.select(after, before) if mask else after)

    def carry(self) -> None:
        self._whole.set(self._whole.get() + self._partial.get().to(DType.FLOAT64))
        self._partial.set(self._identity)

    def result(self, *, folds_lanes: bool) -> Val:
        whole = self._whole.get()
        total = scalars.fold_lanes(self._op, whole) if folds_lanes else whole
        return total.to(self._dtype)


class _Stash:
    """Keeps one costly intermediate, such as a softmax's exponentials, in the output's buffer.

    The last pass over the row reads it back in place of computing it again, and overwrites it.
    """

    def __init__(self, fused: LlvmFused, results: Sequence[Value]) -> None:
        self._fused = fused
        self._room = next((x for x in results if x.dtype is DType.FLOAT32), None)
        self._stashed: Value | None = None
        self._reused = fused.group.members.keys() & _needed_in_one_pass(fused.group, results)

    def around(self, visits: Iterator[None], computed: Sequence[Value] = ()) -> Iterator[None]:
        """Wrap one pass over the row, which computes `computed` among other values."""
        fused, room, stashed = self._fused, self._room, self._stashed
        if room is None:
            yield from visits
            return
        members = fused.group.members
        buffer = replace(fused.buffer(room), changes=True)
        offset = fused.schedule.layout.offset(room, members[room])
        costly = (x for x in computed if x in self._reused and x.applies(*_SLOW))
        self._stashed = stashed or next((x for x in costly if x.dtype is room.dtype), None)
        for _ in visits:
            if stashed:
                fused.provide(stashed, fused.read(buffer, fused.bound(offset)))
            yield
            if self._stashed and not stashed:
                term = fused.element(self._stashed, members[self._stashed])
                fused.write(buffer, fused.bound(offset), term)


class _Row:
    """One row, or one vector of rows, whose totals stay in registers."""

    def __init__(self, fused: LlvmFused) -> None:
        self._fused = fused

    @contextmanager
    def visit(self, known: Sequence[Value]) -> Iterator[None]:
        """Make one pass. It may read `known`, which are totals or are computed from them."""
        for member in known:
            self._fused.element(member, self._fused.group.members[member])
        yield

    def keep(self, member: Value, total: Val) -> None:
        self._fused.provide(member, total)


class _RowBlock(_Row):
    """Short rows, which each pass takes in turn (loop fission). Their totals wait in scratch.

    A row's passes are one long chain of latencies, too long for a core to overlap with the next.
    """

    def __init__(self, fused: LlvmFused, loops: Shape, first: Val, stop: Val) -> None:
        super().__init__(fused)
        self._loops, self._first, self._stop = loops, first, stop
        self._totals: dict[Value, Pointer] = {}
        self._number: Val
        """Of the row that is being visited, within the block."""

    @contextmanager
    def visit(self, known: Sequence[Value]) -> Iterator[None]:
        fused = self._fused
        with fused.builder.loop(length(self._loops), self._first, self._stop) as row:
            fused.bind(self._loops, row)
            self._number = fused.builder.formula(row) - self._first
            for member, totals in self._totals.items():
                fused.provide(member, (totals + self._number).load())
            with super().visit(known):
                yield

    def keep(self, member: Value, total: Val) -> None:
        self._totals[member] = self._fused.builder.scratch_of(total.dtype, _BLOCK_ROWS)
        (self._totals[member] + self._number).store(total)


@implements(ir.Reduce, on=CpuTarget)
class Reduction(RowTemplate[CpuTarget, Tile], LlvmTemplate[Tile]):
    @cached_property
    def _lanes(self) -> Shape:
        """The loops that vectors run along."""
        folded, kept = self.vector_loops(self._folded), self.vector_loops(self._kept)
        if self.schedule.layout.loops(self.group)[-1] in folded:
            folded, kept = kept, folded
        return kept if 2 * typical(length(kept)) >= self.target.lanes or not folded else folded

    @property
    def _folds_lanes(self) -> bool:
        return self._lanes[-1] in self._folded

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses((Tile(1, 1),))

    def write(self, tile: Tile, fused: LlvmFused) -> ParallelWork:
        builder = fused.builder
        outer = tuple(loop for loop in self._kept if loop not in self._lanes)
        vectors = dims.ceildiv(length(self._lanes), builder.lanes)
        counts = length(outer), 1 if self._folds_lanes else vectors
        if self._folds_lanes:
            with builder.widened(self.registers_along(self._lanes, _IDLE_LANES)):
                for rows in self._blocks(fused, outer):
                    self._write_rows(fused, rows)
        else:
            with builder.tasks(*counts) as (row, vector):
                fused.bind(outer, row)
                for lanes in builder.vectors(length(self._lanes), vector, 1):
                    fused.bind(self._lanes, lanes)
                    self._write_rows(fused, _Row(fused))
        iterations = (
            length(tuple(x for x in (*outer, *self._folded) if x not in self._lanes)) * vectors
        )
        return ParallelWork(dims.product(counts), iterations * 4 * len(self.group.members))

    def _blocks(self, fused: LlvmFused, outer: Shape) -> Iterator[_Row]:
        """This call's rows: one at a time, or in blocks if they may be short."""
        builder, size = fused.builder, dims.maximum(length(self._folded), 1)
        most = dims.minimum(dims.floordiv(_BLOCK_ELEMENTS, size), _BLOCK_ROWS)
        if dims.proves_at_least(1, most) or (len(self._passes) == 1 and not self._row_stores):
            with builder.tasks(length(outer)) as (row,):
                fused.bind(outer, row)
                yield _Row(fused)
            return
        height, start, stop = (
            builder.formula(most).at_least(1),
            builder.first_task,
            builder.stop_task,
        )
        with fused.fn.loop(0, (stop - start + height - 1) / height) as block:
            first = start + block * height
            yield _RowBlock(fused, outer, first, (first + height).at_most(stop))

    @cached_property
    def _per_row(self) -> list[Value]:
        """The members that have one element for each row."""
        along_row = dims.indices(*self._folded)
        return [x for x, at in self.group.members.items() if not along_row & dims.indices(*at)]

    @cached_property
    def _row_stores(self) -> list[Value]:
        return [value for value in self.group.stores if value not in self._per_row]

    @cached_property
    def _passes(self) -> list[list[Value]]:
        """The reductions, in groups whose members do not depend on each other."""
        passes: list[list[Value]] = [[]]
        for member in self._per_row:
            if not _needed_in_one_pass(self.group, member.inputs).isdisjoint(passes[-1]):
                passes.append([])
            if is_row_reduction(member):
                passes[-1].append(member)
        return list(filter(None, passes))

    def _write_rows(self, fused: LlvmFused, rows: _Row) -> None:
        stash = _Stash(fused, self._row_stores)
        for members in self._passes:
            with rows.visit(self._per_row[: self._per_row.index(members[0])]):
                for member, total in zip(members, self._reduce(members, fused, stash), strict=True):
                    rows.keep(member, total)
        with rows.visit(self._per_row):
            if self._row_stores:
                for _ in stash.around(self._visit_row(fused)):
                    fused.store(self._row_stores)
            fused.store(value for value in self.group.stores if value in self._per_row)

    @cached_property
    def _padding(self) -> dict[Dim, Dim]:
        """The tests for padding that vary along the lanes, each with its least value in a row."""
        group, along = self.group, dims.indices(*self._lanes)
        folds = [member for members in self._passes for member in members]
        operands = [Read(x.inputs[0], group.operand_positions[x]) for x in folds]
        values = _needed_in_one_pass(group, [read.value for read in operands])
        padded = {x: x.op.valid for x in values if isinstance(x.op, ir.Reindex) and x.op.valid}
        found = {}
        for view, position in leaves(operands, {*padded, *folds, *(x for x, _ in group.reads)}):
            for test in ir.at(padded.get(view, ()), view.shape, position):
                if along & dims.indices(test) and dims.indices(test) <= dims.indices(*group.loops):
                    found[test] = _least(test, along)
        return {
            test: least for test, least in found.items() if along.isdisjoint(dims.indices(least))
        }

    def _with_and_without_padding(self, fused: LlvmFused) -> Iterator[None]:
        """Version the caller's loop, since of the runs of a long row only the last is padded."""
        margins = self._padding.values()
        if not margins or any(dims.is_nonnegative(-1 - margin) for margin in margins):
            yield
            return
        is_whole = fused.all_of(map(fused.test, margins))
        with fused.assuming(list(self._padding), is_whole):
            yield
        with fused.fn.when(~is_whole):
            yield

    def _visit_row(self, fused: LlvmFused, carried: Sequence[_Total] = ()) -> Iterator[None]:
        """If any totals are `carried`, the innermost loop goes in short runs."""
        builder, outer = fused.builder, tuple(x for x in self._folded if x not in self._lanes)
        if not self._folds_lanes:
            for first, count in _runs(builder, length(outer), carried):
                start = builder.formula(first)
                with builder.loop(length(outer), start, start + count if count else None) as at:
                    fused.bind(outer, at)
                    yield
            return
        with builder.loop(length(outer)) as position:
            fused.bind(outer, position)
            vectors = dims.ceildiv(length(self._lanes), builder.lanes)
            for _ in self._with_and_without_padding(fused):
                for first, count in _runs(builder, vectors, carried):
                    for lanes in builder.vectors(length(self._lanes), first, count):
                        fused.bind(self._lanes, lanes)
                        yield

    def _reduce(self, members: Sequence[Value], fused: LlvmFused, stash: _Stash) -> list[Val]:
        """One pass over the row, for reductions that do not depend on each other."""
        longest = _LONGEST_FLOAT32_SUM * (fused.builder.lanes if self._folds_lanes else 1)
        is_long = not dims.proves_at_least(longest, length(self._folded))
        totals = [_Total(fused, member, is_long=is_long) for member in members]
        visits = self._visit_row(fused, [total for total in totals if total.carries])
        for _ in stash.around(visits, [member.inputs[0] for member in members]):
            for total in totals:
                total.add_element()
        return [total.result(folds_lanes=self._folds_lanes) for total in totals]


def _least(formula: Dim, indices: Iterable[dims.Index]) -> Dim:
    """The least that `formula` gets over `indices`. Any in which it is not linear are left in."""
    for index in indices:
        slope, rest = dims.split_linear(formula, index)
        if isinstance(slope, int):
            formula = rest + min(slope, 0) * (index.extent - 1)
    return formula


def _runs(
    builder: KernelBuilder, count: Dim, carried: Sequence[_Total]
) -> Iterator[tuple[Dim, int | None]]:
    """The start and the length of each run of `count` iterations. Totals are carried after each."""
    if not carried:
        yield 0, None
        return
    with builder.loop(dims.ceildiv(count, _FLOAT32_RUN)) as run:
        yield run * _FLOAT32_RUN, _FLOAT32_RUN
        for total in carried:
            total.carry()
