"""A task's rows and the totals of the leaves that they reach, for both algorithms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.template import covering_width
from preheat.compiler.ir.forest import Forest
from preheat.dims import Dim
from preheat.dtypes import DType

_MOST_TREES_AT_ONCE = 8
"""Enough to hide the latency of a step, and as many as x86 has registers for."""
_MOST_TOTALS = 2**14


def trees_at_once(forest: Forest) -> int:
    trees = forest.roots.shape[1]
    return max(n for n in range(1, _MOST_TREES_AT_ONCE + 1) if trees % n == 0)


def most_rows(forest: Forest) -> int:
    """The most rows whose totals a task should keep."""
    return max(1, _MOST_TOTALS // int(forest.weights.shape[1]))


class Totals:
    """`[height, width]` float64 accumulators for tile number `tile`, in the thread's scratch."""

    def __init__(self, fused: LlvmFused, forest: Forest, height: int, tile: Dim) -> None:
        builder, targets = fused.builder, forest.weights.shape[1]
        self._fused, self._op, self._height = fused, forest.op, height
        self._lanes = covering_width(targets, 1, builder.lanes // 2)
        self.width: int = targets + -targets % self._lanes
        """The length of a row of totals or of weights, padded to whole vectors."""
        self._memory = replace(builder.scratch(2 * height * self.width), dtype=DType.FLOAT64)
        self._first = builder.formula(tile * height)

    @contextmanager
    def each_row(self) -> Iterator[tuple[Val, Dim]]:
        """Yields a row's line in the tile, and its position among all the rows."""
        builder, rows = self._fused.builder, self._fused.group.anchor.shape[1]
        with builder.fn.loop(
            0, (builder.formula(rows) - self._first).at_most(self._height)
        ) as line:
            yield line, builder.index(self._first + line, rows)

    def clear(self) -> None:
        identity = self._fused.number(ir.identity_of(self._op, DType.FLOAT64), DType.FLOAT64)
        with self.each_row() as (line, _), self._each_vector() as target:
            (self._memory + line * self.width + target).store(identity.spread(self._lanes))

    def add(self, line: Val, leaves: Sequence[Pointer]) -> None:
        """Fold in the weights that `leaves` point to."""
        with self._each_vector() as target:
            total = self._memory + line * self.width + target
            terms = [(place + target).load(self._lanes) for place in leaves]
            fold = partial(scalars.operation, self._op)
            total.store(reduce(fold, terms, total.load(self._lanes)))

    def store(self, part: Dim) -> None:
        fused, builder, anchor = self._fused, self._fused.builder, self._fused.group.anchor
        with self.each_row() as (line, row), builder.loop(anchor.shape[2]) as target:
            for loop, position in zip(fused.group.loops, (part, row, target), strict=True):
                fused.bind([loop], position)
            fused.provide(anchor, builder.address(self._memory + line * self.width, target).load())
            fused.store([anchor])

    @contextmanager
    def _each_vector(self) -> Iterator[Val | int]:
        if self.width == self._lanes:
            yield 0
            return
        with self._fused.fn.loop(0, self.width, self._lanes) as target:
            yield target


def tiles_of(fused: LlvmFused, height: int) -> Dim:
    return dims.ceildiv(fused.group.anchor.shape[1], height)
