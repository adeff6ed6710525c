"""The general product: vectors run along the columns, in packed panels of the right operand."""

from __future__ import annotations

import math
from dataclasses import dataclass

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.microkernel import Lookahead, Sums
from preheat.compiler.codegen.llvm.packing import Panels
from preheat.compiler.codegen.llvm.product import LONGEST_RUN, Product
from preheat.compiler.codegen.llvm.template import Tile, Work
from preheat.dims import Dim
from preheat.dtypes import DType

_PARTS = 4
"""A block's rows are this many tasks. A thread that gets several works through them as one."""


@dataclass(frozen=True)
class ByPanels(Tile):
    part: int
    """How many tiles of rows make a task."""

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.part} to a task"

    def write(self, product: Product, fused: LlvmFused) -> Work:
        frame, fn = fused.frame, fused.fn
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
                self._write_block(product, fused, first, stop, panel, group * panels + panel)
        per_tile = (product.depth + 16) * max(self.rows * self.vectors // 2, 8)
        return Work(dims.product(counts) * parts, product.batch * tiles * panels * per_tile)

    def _write_block(
        self, product: Product, fused: LlvmFused, first: Val, stop: Val, panel: Dim, number: Dim
    ) -> None:
        """Each pass takes as much depth of the panel as stays in the cache while the rows go by."""
        frame, fn, runs, run_count = fused.frame, fused.fn, product.runs, product.run_count
        width = self.vectors * frame.lanes
        together = max(1, LONGEST_RUN // runs.length)
        if isinstance(run_count, int):
            together = math.ceil(run_count / math.ceil(run_count / together))
        is_one_pass = dims.proves_at_least(together, run_count)
        partial = frame.scratch(self.rows * width * (1 if is_one_pass else _PARTS * self.part))
        run_floats = runs.length * width

        with fn.loop(0, frame.formula(run_count), together) as first_run:
            stop_run = (first_run + together).at_most(frame.formula(run_count))
            is_last = stop_run.equals(frame.formula(run_count))
            if product.has_constant_weights:
                packed = frame.pointer(Panels(product.right, width), DType.FLOAT32)
                right = frame.address(packed, number * product.depth * width)
                right += first_run * run_floats
            else:
                right = frame.scratch(together * run_floats)
                depths = first_run * runs.length, stop_run * runs.length
                self._pack(product, fused, right, panel, *depths)
            following = right + (stop_run - first_run) * run_floats
            lookahead = Lookahead(following, width * self.rows / (stop - first) + 1)

            with fn.loop(first, stop, self.rows) as row:
                saved = partial if is_one_pass else partial + (row - first) * width
                with fn.when(is_last), product.each_row(fused, row, self.rows):
                    product.prefetch_row(fused, panel, self.vectors)
                sums = Sums(frame, self)
                if not is_one_pass:
                    with fn.when(first_run > 0):
                        sums.load(saved)
                with fn.loop(first_run, stop_run) as run:
                    start = frame.index(run, run_count) * runs.length
                    left = product.left_rows(fused, row, self.rows, start)
                    depth = frame.formula(dims.minimum(product.depth - start, runs.length))
                    weights = right + (run - first_run) * run_floats
                    sums.add_product(left, frame.formula(runs.stride), weights, depth, lookahead)
                sums.store(saved)
                with fn.when(is_last), product.each_row(fused, row, self.rows) as line:
                    product.finish_row(fused, saved + line * width, panel, self.vectors)

    def _pack(
        self, product: Product, fused: LlvmFused, packed: Pointer, panel: Dim, first: Val, stop: Val
    ) -> None:
        frame, width = fused.frame, self.vectors * fused.frame.lanes
        zeros = fused.number(0, DType.FLOAT32).spread(width)
        with frame.loop(product.depth, first, stop) as k:
            line = packed + (frame.formula(k) - first) * width
            line.store(zeros)
            for column in frame.vectors(product.columns, panel * self.vectors, self.vectors):
                element = fused.element(product.right, (*product.batch_loops, k, column))
                fused.write(line, column - panel * width, element)
