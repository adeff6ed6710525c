"""The general product: vectors run along the columns, in packed panels of the right operand."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.microkernel import Lookahead, Sums
from preheat.compiler.codegen.llvm.packing import Panels
from preheat.compiler.codegen.llvm.template import Tile, Work
from preheat.dims import Dim
from preheat.dtypes import DType

_PARTS = 4
"""A block's rows are this many tasks. A thread that gets several works through them as one."""


@dataclass(frozen=True)
class Packing:
    """How the right operand is laid out and multiplied: here, a line of floats for each depth."""

    product: MatmulProblem
    dtype = DType.FLOAT32
    """Of the sums, and of a panel's 32-bit entries."""

    @property
    def lines_in_a_run(self) -> int:
        return self.product.runs.length

    @property
    def lines(self) -> Dim:
        return self.product.depth

    def constant(self, width: int) -> Hashable:
        return Panels(self.product.right, width)

    def pack(
        self, fused: LlvmFused, packed: Pointer, panel: Dim, vectors: int, first: Val, stop: Val
    ) -> None:
        """Lay out some runs of a panel that is not constant."""
        product, frame, width = self.product, fused.frame, vectors * fused.frame.lanes
        first, stop = first * product.runs.length, stop * product.runs.length
        zeros = fused.number(0, DType.FLOAT32).spread(width)
        with frame.loop(product.depth, first, stop) as k:
            line = packed + (frame.formula(k) - first) * width
            line.store(zeros)
            for column in frame.vectors(product.columns, panel * vectors, vectors):
                element = fused.element(product.right, (*product.batch_loops, k, column))
                fused.write(line, column - panel * width, element)

    def multiply(
        self,
        fused: LlvmFused,
        sums: Sums,
        left: Sequence[Pointer],
        right: Pointer,
        run: Dim,
        lookahead: Lookahead,
    ) -> None:
        """Add one run of the depth."""
        stride, depth = self.product.runs.stride, self.product.length_of(run)
        sums.add_product(left, stride, right, depth, lookahead)


@dataclass(frozen=True)
class ByPanels(Tile):
    part: int
    """How many tiles of rows make a task."""

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.part} to a task"

    def write(self, packing: Packing, fused: LlvmFused) -> Work:
        product, frame, fn = packing.product, fused.frame, fused.fn
        parts = _PARTS if self.rows > 1 else 1
        tiles = dims.ceildiv(product.rows, self.rows)
        panels = dims.ceildiv(product.columns, self.vectors * frame.lanes)
        blocks = dims.ceildiv(tiles, parts * self.part)
        part_rows = frame.formula(dims.ceildiv(tiles, blocks * parts) * self.rows)
        counts = product.batch, blocks, panels

        with frame.shares(*counts, parts=parts) as ((group, block, panel), first_part, stop_part):
            fused.bind(product.batch_loops, group)
            earlier = frame.formula(block * parts)
            first = (earlier + first_part) * part_rows
            stop = ((earlier + stop_part) * part_rows).at_most(frame.formula(product.rows))
            with fn.when(first < stop):
                self._write_block(packing, fused, first, stop, panel, group * panels + panel)
        per_tile = (packing.lines + 16) * max(self.rows * self.vectors // 2, 8)
        return Work(dims.product(counts) * parts, product.batch * tiles * panels * per_tile)

    def _write_block(
        self, packing: Packing, fused: LlvmFused, first: Val, stop: Val, panel: Dim, number: Dim
    ) -> None:
        """Each pass takes as much depth of the panel as stays in the cache while the rows go by."""
        product = packing.product
        frame, fn, runs, run_count = fused.frame, fused.fn, product.runs, product.run_count
        width = self.vectors * frame.lanes
        together = max(1, product.longest_run // runs.length)
        if isinstance(run_count, int):
            together = math.ceil(run_count / math.ceil(run_count / together))
        is_one_pass = dims.proves_at_least(together, run_count)
        partial = frame.scratch(self.rows * width * (1 if is_one_pass else _PARTS * self.part))
        partial = replace(partial, dtype=packing.dtype)
        run_size = packing.lines_in_a_run * width

        with fn.loop(0, frame.formula(run_count), together) as first_run:
            stop_run = (first_run + together).at_most(frame.formula(run_count))
            is_last = stop_run.equals(frame.formula(run_count))
            if product.has_constant_weights:
                packed = frame.pointer(packing.constant(width), packing.dtype)
                right = frame.address(packed, number * packing.lines * width)
                right += first_run * run_size
            else:
                right = replace(frame.scratch(together * run_size), dtype=packing.dtype)
                packing.pack(fused, right, panel, self.vectors, first_run, stop_run)
            following = right + (stop_run - first_run) * run_size
            lookahead = Lookahead(following, width * self.rows / (stop - first) + 1)

            with fn.loop(first, stop, self.rows) as row:
                saved = partial if is_one_pass else partial + (row - first) * width
                with fn.when(is_last), product.each_row(fused, row, self.rows):
                    product.prefetch_row(fused, panel, self.vectors)
                sums = Sums(frame, self, packing.dtype)
                if not is_one_pass:
                    with fn.when(first_run > 0):
                        sums.load(saved)
                with fn.loop(first_run, stop_run) as run:
                    index = frame.index(run, run_count)
                    left = product.left_rows(fused, row, self.rows, index * runs.length)
                    weights = right + (run - first_run) * run_size
                    packing.multiply(fused, sums, left, weights, index, lookahead)
                sums.store(saved)
                with fn.when(is_last), product.each_row(fused, row, self.rows) as line:
                    product.finish_row(fused, saved + line * width, panel, self.vectors)
