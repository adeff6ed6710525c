"""Depthwise convolutions and pools, register-blocked along an axis that the window slides on.

Neighbouring windows overlap. So a block of them loads each input once and each weight once, where
the pointwise template would load both for every tap (unroll-and-jam). The window's other axes
stay a loop, which keeps the kernel short.

A pool has no weights, and so is separable: each line of its input is reduced along the other axes
once, for all the windows that hold it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Literal, NamedTuple, TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.dsl import Val, Variable
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import (
    LoopNestTemplate,
    ParallelWork,
    accesses,
    is_dense,
    length,
)
from preheat.compiler.codegen.template import Declined, SizeClasses, implements
from preheat.compiler.ir import Op, Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.schedule.group import extent, reduction_input
from preheat.dims import Dim, Shape
from preheat.dtypes import DType
from preheat.plan import CpuTarget

_MOST_WINDOWS = 8
_FEW_WINDOWS = 5
"""For an axis of free length, where loads are cheap. More would only take longer to compile."""
_POOLED_WINDOWS = 32
"""They take no registers, so one block of them is a task's whole height."""
_WIDEST_WINDOW = 8
_BLOCKS_IN_A_TASK, _VECTORS_IN_A_TASK = 4, 8

_Totals: TypeAlias = Callable[[Dim], Val]
"""Reads a window's total from scratch, by its number in the block."""


@dataclass(frozen=True)
class WindowBlock:
    windows: int
    registers: int

    def __str__(self) -> str:
        return f"blocks of {self.windows} windows by {self.registers} vectors"


class _Slide(NamedTuple):
    """One iteration of `loop` moves the window by `step` of its taps along `tap`."""

    loop: Dim
    tap: Dim
    step: int
    source: Value
    """The factor that slides. Any other, such as a filter, is the same for every window."""


@implements(ir.Elementwise, on=CpuTarget, priority=1)
class SlidingWindow(LoopNestTemplate[WindowBlock]):
    def can_run(self) -> Literal[True] | Declined:
        anchor = self.group.anchor
        if not (isinstance(anchor.op, ir.Reduce) and anchor is next(iter(self.group.members))):
            return Declined("it does not start with a window")
        if anchor.dtype.arithmetic not in (DType.FLOAT32, DType.INT32):
            return Declined("its sums are not of 32 bits")
        if not self._slide:
            return Declined("its windows overlap only along its vectors, if at all")
        if 4 * typical(extent(self._loops[-1])) < self.target.lanes:
            return Declined("its innermost loop would leave most lanes idle")
        return True

    @cached_property
    def _taps(self) -> Shape:
        anchor = self.group.anchor
        assert isinstance(anchor.op, ir.Reduce)
        return tuple(dims.index(f"tap{n}", anchor.inputs[0].shape[n]) for n in anchor.op.axes)

    @cached_property
    def _position(self) -> Shape:
        """Where a tap of a window lies in the anchor's operand."""
        anchor = self.group.anchor
        return reduction_input(anchor, self.group.members[anchor], self._taps)

    @cached_property
    def _factors(self) -> tuple[Value, ...]:
        (terms,) = self.group.anchor.inputs
        is_stored = any(read.value is terms for read in self.group.reads)
        return terms.inputs if terms.applies(Op.MUL) and not is_stored else (terms,)

    @property
    def _is_pool(self) -> bool:
        return len(self._factors) == 1

    @cached_property
    def _slide(self) -> _Slide | None:
        formulas = [(x, self._view_formulas(x)) for x in self._factors]
        for loop in reversed(self._loops[:-1]):
            moving = [pair for pair in formulas if dims.indices(loop) & dims.indices(*pair[1])]
            for tap in self._taps if len(moving) == 1 else ():
                ((source, view),) = moving
                width, step = extent(tap), _step(view, loop, tap)
                if isinstance(width, int) and 0 < step < width <= _WIDEST_WINDOW:
                    return _Slide(loop, tap, step, source)
        return None

    def _view_formulas(self, factor: Value) -> Shape:
        """All that decides which element a factor is: the indices and the tests of its view."""
        stored = {read.value for read in self.group.reads}
        while factor.applies(Op.CAST) and factor not in stored:
            (factor,) = factor.inputs
        if not isinstance(view := factor.op, ir.Reindex) or factor in stored:
            return self._position
        return ir.at((*view.index, *view.valid), factor.shape, self._position)

    @cached_property
    def _stops_at_its_end(self) -> bool:
        """Whether the sliding view's padding already keeps spare windows inside their buffer."""
        assert self._slide
        loop, _, _, source = self._slide
        stored = {read.value for read in self.group.reads}
        is_view = isinstance(source.op, ir.Reindex) and source not in stored
        if not (is_view and source.inputs[0] in stored):
            return False
        view = source.op
        assert isinstance(view, ir.Reindex)
        index, valid = (ir.at(x, source.shape, self._position) for x in (view.index, view.valid))
        for at, size in zip(index, source.inputs[0].shape, strict=True):
            slope = dims.substitute(at, dict.fromkeys(dims.indices(loop), loop + 1)) - at
            if slope != 0 and (size - 1 - at if dims.is_nonnegative(slope) else at) not in valid:
                return False
        return True

    def size_classes(self) -> SizeClasses[WindowBlock]:
        assert self._slide
        count, width = extent(self._slide.loop), typical(extent(self._slide.tap))
        registers = min(self.registers_along(self._loops[-1:]), self.target.registers // 16)
        most = min(_MOST_WINDOWS, self.target.registers // registers - width - 1)
        most = _POOLED_WINDOWS if self._is_pool else most
        if isinstance(count, int) and count:
            most = -(-count // -(-count // most))  # As few blocks as will do, of equal length.
        elif not self._is_pool and is_dense(self.schedule, accesses(self.group), self._loops[-1:]):
            most = _FEW_WINDOWS
        return SizeClasses((WindowBlock(most, registers),))

    def write(self, block: WindowBlock, fused: LlvmFused) -> ParallelWork:
        assert self._slide
        builder, along = fused.builder, self._slide.loop
        *outer, column = (loop for loop in self._loops if loop != along)
        images, planes = length(tuple(outer[:-1])), length(tuple(outer[-1:]))
        blocks = dims.ceildiv(extent(along), block.windows)
        vectors = dims.ceildiv(extent(column), builder.lanes)
        # A task takes several small planes, since finding its place takes several divisions.
        height = 1 if self._is_pool else _BLOCKS_IN_A_TASK
        room, area = height * _VECTORS_IN_A_TASK, dims.maximum(blocks * vectors, 1)
        together = dims.maximum(dims.floordiv(room, area), 1)
        counts = (
            images,
            dims.ceildiv(planes, together),
            dims.ceildiv(blocks, height),
            dims.ceildiv(vectors, _VECTORS_IN_A_TASK),
        )
        run = _VECTORS_IN_A_TASK // block.registers
        with (
            builder.widened(block.registers),
            builder.tasks(*counts) as (image, stack, band, part),
            builder.loop(planes, *_span(fused, stack, together)) as plane,
            builder.loop(blocks, *_span(fused, band, height)) as number,
        ):
            fused.bind(outer[:-1], image)
            fused.bind(outer[-1:], plane)
            for position in builder.vectors(extent(column), part * run, run):
                fused.bind([column], position)
                self._write_block(fused, number, block.windows)
        cycles = images * planes * extent(along) * vectors * (8 + length(self._taps))
        return ParallelWork(dims.product(counts), cycles)

    def _write_block(self, fused: LlvmFused, number: Dim, windows: int) -> None:
        """The totals pass through scratch, so that the epilogue is written only once."""
        assert self._slide
        builder, along, first = fused.builder, self._slide.loop, number * windows
        fused.computed.update(self.group.anchor.inputs)
        total_of = (self._pool if self._is_pool else self._convolve)(fused, first, windows)
        with builder.loop(extent(along), *_span(fused, number, windows)) as row:
            fused.bind([along], row)
            fused.provide(self.group.anchor, total_of(row - first))
            fused.finish()

    def _pool(self, fused: LlvmFused, first: Dim, windows: int) -> _Totals:
        anchor, builder, slide = self.group.anchor, fused.builder, self._slide
        assert isinstance(anchor.op, ir.Reduce)
        assert slide
        fold = partial(reduce, partial(scalars.operation, anchor.op.op))
        width, lanes, top = typical(extent(slide.tap)), builder.lanes, first * slide.step
        height = (windows - 1) * slide.step + width
        table = builder.scratch_of(anchor.dtype.arithmetic, height * lanes)
        others = [tap for tap in self._taps if tap != slide.tap]
        lines, start = (extent(slide.loop) - 1) * slide.step + width, builder.formula(top)
        with builder.loop(lines, start, start + height) as line:
            terms = []
            for taps in itertools.product(*(range(typical(extent(tap))) for tap in others)):
                places = [(slide.loop, 0), (slide.tap, line), *zip(others, taps, strict=True)]
                terms.append(fused.element(slide.source, self._position_at(places)))
            builder.address(table, (line - top) * lanes).store(fold(terms).spread(lanes))
        return lambda window: fold(
            builder.address(table, (window * slide.step + tap) * lanes).load(lanes)
            for tap in range(width)
        )

    def _convolve(self, fused: LlvmFused, first: Dim, windows: int) -> _Totals:
        builder, lanes = fused.builder, fused.builder.lanes
        table = builder.scratch_of(self.group.anchor.dtype.arithmetic, windows * lanes)
        for window, total in enumerate(self._fold(fused, first, windows)):
            (table + window * lanes).store(total.get())
        return lambda window: builder.address(table, window * lanes).load(lanes)

    def _position_at(self, places: Iterable[tuple[Dim, Dim]]) -> Shape:
        binding = {atom: at for index, at in places if (atom := dims.as_atom(index))}
        return tuple(dims.substitute(x, binding) for x in self._position)

    def _fold(self, fused: LlvmFused, first: Dim, windows: int) -> list[Variable]:
        """The totals of the windows from `first` on. Those past the axis's end are not used."""
        anchor, builder, slide = self.group.anchor, fused.builder, self._slide
        assert isinstance(anchor.op, ir.Reduce)
        assert slide
        op, dtype, width = anchor.op.op, anchor.dtype, typical(extent(slide.tap))
        identity = fused.number(ir.identity_of(op, dtype), dtype).spread(builder.lanes)
        totals = [fused.fn.variable(identity) for _ in range(windows)]

        def element(factor: Value, window: Dim, tap: int, *conditions: Val) -> Val:
            position = self._position_at([(slide.loop, window), (slide.tap, tap)])
            return fused.element(factor, position, conditions)

        others = tuple(tap for tap in self._taps if tap != slide.tap)
        with builder.loop(length(others)) as other:
            fused.bind(others, other)
            fixed = [x for x in self._factors if x is not slide.source]
            weights = [[element(x, slide.loop, tap) for x in fixed] for tap in range(width)]
            reach = (extent(slide.loop) - 1 - first) * slide.step + width - 1
            for shift in range((windows - 1) * slide.step + width):
                taps = {n: shift - n * slide.step for n in range(windows)}
                users = [(n, tap) for n, tap in taps.items() if 0 <= tap < width]
                window, tap = users[0]
                on_axis = () if self._stops_at_its_end else fused.tests([reach - shift])
                shared = element(slide.source, first + window, tap, *on_axis)
                for window, tap in users:
                    term = reduce(Val.__mul__, weights[tap], shared)
                    totals[window].set(scalars.operation(op, totals[window].get(), term))
        return totals


def _span(fused: LlvmFused, number: Dim, size: Dim) -> tuple[Val, Val]:
    """Where piece `number` of an axis starts and stops, if each has that size."""
    start = fused.builder.formula(number * size)
    return start, start + fused.builder.formula(size)


def _step(formulas: Shape, loop: Dim, tap: Dim) -> int:
    """The `n` for which `formulas` depend only on `n * loop + tap`, or else 0."""
    along, across, steps = dims.as_atom(loop), dims.as_atom(tap), set()
    if along is None or across is None:
        return 0
    for formula in formulas:
        slope, rest = dims.split_linear(formula, along)
        unit, rest = dims.split_linear(rest, across)
        is_linear = dims.indices(rest).isdisjoint((along, across))
        if not (is_linear and isinstance(slope, int) and isinstance(unit, int)):
            return 0
        if slope or unit:
            steps.add(slope // unit if unit and slope % unit == 0 else 0)
    return steps.pop() if len(steps) == 1 else 0
