"""What every algorithm for a matrix product needs to know about it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.memory import ZEROS_BYTES, Pointer
from preheat.compiler.codegen.llvm.microkernel import FLOATS_IN_A_LINE
from preheat.compiler.codegen.llvm.template import accesses, is_dense, length
from preheat.compiler.ir import Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.ir.heavy import tile_source
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.dims import Dim, Shape

_LONGEST_RUN_BYTES = 2048


class Runs(NamedTuple):
    """The depth, as runs along which the left operand has a fixed stride and does not end."""

    length: int
    stride: Dim


@dataclass(frozen=True)
class MatmulProblem:
    """`[*batch, *rows, depth]` times `[*batch, depth, columns]`.

    The left operand is read where it lies, so a convolution needs no copy of its patches.
    """

    schedule: Schedule
    group: Group

    @property
    def left(self) -> Value:
        return self.group.anchor.inputs[0]

    @property
    def right(self) -> Value:
        return self.group.anchor.inputs[1]

    @property
    def has_constant_weights(self) -> bool:
        return isinstance(self.right.op, ir.Constant)

    @property
    def batch_loops(self) -> Shape:
        return self.group.loops[: self.right.rank - 2]

    @property
    def row_loops(self) -> Shape:
        return self.group.loops[self.right.rank - 2 : -1]

    @cached_property
    def batch(self) -> Dim:
        return length(self.batch_loops)

    @cached_property
    def rows(self) -> Dim:
        return length(self.row_loops)

    @property
    def depth(self) -> Dim:
        return self.left.shape[-1]

    @property
    def columns(self) -> Dim:
        return self.right.shape[-1]

    @property
    def longest_run(self) -> int:
        """This much depth of a panel stays in the cache."""
        return _LONGEST_RUN_BYTES // self.left.dtype.itemsize

    @cached_property
    def runs(self) -> Runs:
        depth = self.depth
        whole = dims.Index("k", depth)
        if (stride := self._stride_along(whole, whole.expr)) is not None:
            pieces = math.ceil(depth / self.longest_run) if isinstance(depth, int) else 0
            run = math.ceil(typical(depth) / pieces) if pieces else self.longest_run
            return Runs(run + -run % (4 // self.left.dtype.itemsize), stride)  # In whole words.
        factor = dims.content(depth)
        for run in (n for n in range(min(factor, ZEROS_BYTES // 4), 1, -1) if factor % n == 0):
            inner = dims.Index("k", run)
            position = dims.index("run", dims.floordiv(depth, run)) * run + inner.expr
            if (stride := self._stride_along(inner, position)) is not None:
                return Runs(run, stride)
        return Runs(1, 0)

    @property
    def run_count(self) -> Dim:
        return dims.maximum(dims.ceildiv(self.depth, self.runs.length), 1)

    def length_of(self, run: Dim) -> Dim:
        return dims.minimum(self.depth - run * self.runs.length, self.runs.length)

    def locate_left(self, k: Dim) -> tuple[Value, Dim, Shape]:
        """The left operand's buffer, offset and validity tests, over the group's loops."""
        return self.schedule.locate(self.group, self.left, (*self.group.loops[:-1], k))

    def left_rows(self, fused: LlvmFused, first: Val, count: int, start: Dim) -> list[Pointer]:
        """Where the run from `start` lies in each of some rows. The last row fills a short tile."""
        frame, pointers = fused.frame, []
        stored, offset, valid = fused.locate(self.left, (*self.group.loops[:-1], start))
        for spare in range(count):
            row = (first + spare).at_most(frame.formula(self.rows - 1))
            fused.bind(self.row_loops, frame.index(row, self.rows))
            pointer = frame.address(fused.buffer(stored), fused.bound(offset))
            inside = fused.tests(valid)
            pointers.append(pointer.or_zeros(fused.all_of(inside)) if inside else pointer)
        return pointers

    @contextmanager
    def each_row(self, fused: LlvmFused, first: Val, count: int) -> Iterator[Val]:
        """A rolled loop over some rows, which counts from zero."""
        with fused.frame.loop(self.rows, first, first + count) as row:
            fused.bind(self.row_loops, row)
            yield fused.frame.formula(row) - first

    def finish_row(self, fused: LlvmFused, sums: Pointer, panel: Dim, vectors: int) -> None:
        """The epilogue, for the row that is bound. It is little code, and reads from L1."""
        frame, width = fused.frame, vectors * fused.frame.lanes

        def finish(columns: Iterator[Dim]) -> None:
            for column in columns:
                fused.bind(self.group.loops[-1:], column)
                fused.provide(self.group.anchor, fused.read(sums, column - panel * width))
                fused.finish()

        # A whole panel is one wide vector, if memory allows.
        whole = dims.floordiv(self.columns, width) * width if self._has_dense_epilogue else 0
        with frame.widened(vectors):
            finish(frame.vectors(whole, panel, 1))
        first = panel * vectors - dims.floordiv(whole, frame.lanes)
        if whole != self.columns:
            with fused.fn.when(frame.formula(first) >= 0):
                finish(whole + at for at in frame.vectors(self.columns - whole, first, vectors))

    def prefetch_row(self, fused: LlvmFused, panel: Dim, vectors: int) -> None:
        """Ask for what `finish_row` will touch. Hardware cannot foresee a walk down a panel."""
        width, loops = vectors * fused.frame.lanes, dims.indices(*self.group.loops)
        fused.bind(self.group.loops[-1:], panel * width)
        for value, position in accesses(self.group):
            if dims.indices(*position) == loops:
                offset = fused.bound(self.schedule.layout.offset(value, position))
                start = fused.frame.address(fused.buffer(value), offset)
                for at in (
                    *range(0, width, 4 * FLOATS_IN_A_LINE // value.dtype.itemsize),
                    width - 1,
                ):
                    (start + at).prefetch(cache_level=2)

    @cached_property
    def _has_dense_epilogue(self) -> bool:
        others = (x for x in accesses(self.group) if x.value is not tile_source(self.right))
        is_static = isinstance(self.columns, int)
        return is_static and is_dense(self.schedule, others, self.group.loops[-1:])

    def _stride_along(self, k: dims.Index, position: Dim) -> Dim | None:
        _, offset, valid = self.locate_left(position)
        stride, rest = dims.split_linear(offset, k)
        # A run that is padding is read from a short row of zeros.
        regular = k not in dims.indices(stride, rest, *valid) and (not valid or stride == 1)
        return stride if regular else None
