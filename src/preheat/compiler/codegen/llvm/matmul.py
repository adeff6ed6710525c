"""Matrix products. A direct convolution is one whose left operand is a view.

The right operand is read as packed panels of columns. The left is read where it lies, one scalar
at a time, so a convolution needs no copy of its patches.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.memory import ZEROS_BYTES, Pointer
from preheat.compiler.codegen.llvm.microkernel import (
    FLOATS_IN_A_LINE,
    Sums,
    most_rows,
    most_vectors,
)
from preheat.compiler.codegen.llvm.packing import Panels
from preheat.compiler.codegen.llvm.template import LlvmTemplate, Tile, Work, length
from preheat.compiler.codegen.template import SizeClasses, reachable
from preheat.compiler.schedule.estimate import typical
from preheat.dims import Dim, Shape
from preheat.dtypes import DType

_BLOCK_DEPTH = 512
"""This much of a panel stays in the L2 cache while a block of rows goes by."""
_TILES_IN_A_PART = 9
_PARTS = 4
"""A block's rows are this many tasks. A thread that gets several works through them as one."""
_PREFETCH_FLOATS = 512


class _Runs(NamedTuple):
    """The depth, as runs along which the left operand has a fixed stride and does not end."""

    length: int
    stride: Dim


class Matmul(LlvmTemplate):
    @property
    def kind(self) -> str:
        from_conv = any(origin.op_type.startswith("Conv") for origin in self.group.anchor.origins)
        return "convolution" if from_conv else "matmul"

    @property
    def problem(self) -> str:
        groups, rows = length(self._batch), length(self._rows)
        copies = "" if groups == 1 else f"{groups} of "
        return f"{copies}({rows} x {self._depth}) by ({self._depth} x {self._columns})"

    @cached_property
    def _batch(self) -> Shape:
        return self.group.loops[: self.group.anchor.inputs[1].rank - 2]

    @cached_property
    def _rows(self) -> Shape:
        return self.group.loops[len(self._batch) : -1]

    @property
    def _depth(self) -> Dim:
        return self.group.anchor.inputs[0].shape[-1]

    @property
    def _columns(self) -> Dim:
        return self.group.anchor.shape[-1]

    def size_classes(self) -> SizeClasses[Tile]:
        needed = typical(dims.ceildiv(self._columns, self.target.lanes))
        # A narrower tile is a little slower, which pays only if it saves more than that in padding.
        widths = range(most_vectors(self.target), 0, -1)
        vectors = min(widths, key=lambda v: math.ceil(needed / v) * (v + 0.25))
        rows, tallest = length(self._rows), most_rows(vectors, self.target)
        fewest = int(max(dims.interval(rows)[0], dims.content(rows), 1))
        heights = range(tallest, tallest * 3 // 4, -1) if fewest > 1 else [tallest]
        height = min(heights, key=lambda h: math.ceil(fewest / h) * (h + 0.1))
        ladder = [(2, Tile(1, vectors)), (math.inf, Tile(height, vectors))]
        return reachable(rows, ladder[fewest > 2 :])

    def write(self, tile: Tile, fused: LlvmFused) -> Work:
        frame, fn = fused.frame, fused.fn
        rows, width = length(self._rows), tile.vectors * frame.lanes
        parts = _PARTS if tile.rows > 1 else 1
        tiles, panels = dims.ceildiv(rows, tile.rows), dims.ceildiv(self._columns, width)
        blocks = dims.ceildiv(tiles, parts * _TILES_IN_A_PART)
        part_rows = dims.ceildiv(tiles, blocks * parts) * tile.rows
        counts = length(self._batch), blocks, panels

        with fn.loop(frame.first_task / parts, (frame.stop_task + (parts - 1)) / parts) as unit:
            group, block, panel = dims.unflatten(frame.index(unit, dims.product(counts)), counts)
            fused.bind(self._batch, group)
            first_part, stop_part = (
                (task - unit * parts).at_least(0).at_most(parts) + frame.formula(block * parts)
                for task in (frame.first_task, frame.stop_task)
            )
            first = first_part * frame.formula(part_rows)
            stop = (stop_part * frame.formula(part_rows)).at_most(frame.formula(rows))
            with fn.when(first < stop):
                self._write_block(tile, fused, first, stop, panel, group * panels + panel)
        cycles = (
            counts[0] * tiles * panels * (self._depth + 16) * max(tile.rows * tile.vectors // 2, 8)
        )
        return Work(dims.product(counts) * parts, cycles)

    def _write_block(
        self, tile: Tile, fused: LlvmFused, first: Val, stop: Val, panel: Dim, packed_panel: Dim
    ) -> None:
        frame, fn, weights = fused.frame, fused.fn, self.group.anchor.inputs[1]
        width, runs = tile.vectors * frame.lanes, self._find_runs(fused)
        run_count = dims.maximum(dims.ceildiv(self._depth, runs.length), 1)
        together = max(1, _BLOCK_DEPTH // runs.length)
        if isinstance(run_count, int):
            together = math.ceil(run_count / math.ceil(run_count / together))
        is_one_pass = dims.proves_at_least(together, run_count)
        partial = frame.scratch(
            tile.rows * width * (1 if is_one_pass else _PARTS * _TILES_IN_A_PART)
        )
        block_floats = together * runs.length * width

        with fn.loop(0, frame.formula(run_count), together) as first_run:
            stop_run = (first_run + together).at_most(frame.formula(run_count))
            if isinstance(weights.op, ir.Constant):
                packed = frame.pointer(Panels(weights, width), DType.FLOAT32)
                right = frame.address(packed, packed_panel * self._depth * width)
                right += first_run * (runs.length * width)
            else:
                right = frame.scratch(block_floats)
                depths = first_run * runs.length, stop_run * runs.length
                self._pack(tile, fused, right, panel, *depths)
            # The weights that come next are fetched from memory little by little, over this block.
            ahead = fn.variable((stop_run - first_run) * (runs.length * width))
            pace = (width * tile.rows / (stop - first) + 1).at_most(FLOATS_IN_A_LINE)

            with fn.loop(first, stop, tile.rows) as row:
                saved = partial if is_one_pass else partial + (row - first) * width
                sums = Sums(frame, tile)
                if not is_one_pass:
                    with fn.when(first_run > 0):
                        sums.load(saved)
                last_row = frame.formula(length(self._rows) - 1)
                tile_rows = [(row + spare).at_most(last_row) for spare in range(tile.rows)]
                with fn.loop(first_run, stop_run) as run:
                    start = frame.index(run, run_count) * runs.length
                    left = [self._left_row(fused, at, start) for at in tile_rows]
                    depth = frame.formula(dims.minimum(self._depth - start, runs.length))
                    run_weights = right + (run - first_run) * (runs.length * width)
                    with fn.loop(0, depth) as k:
                        line = run_weights + k * width
                        for at in range(0, width, FLOATS_IN_A_LINE):
                            (line + (at + _PREFETCH_FLOATS)).prefetch(cache_level=1)
                        (right + ahead.get()).prefetch(cache_level=2)
                        ahead.set(ahead.get() + pace)
                        step = k * frame.formula(runs.stride)
                        sums.add_outer_product([(x + step).load() for x in left], line)
                sums.store(saved)
                with fn.when(stop_run.equals(frame.formula(run_count))):
                    self._write_epilogue(tile, fused, saved, row, panel)

    def _find_runs(self, fused: LlvmFused) -> _Runs:
        depth = self._depth
        whole = dims.Index("k", depth)
        if (stride := self._stride_along(fused, whole, whole.expr)) is not None:
            pieces = math.ceil(depth / _BLOCK_DEPTH) if isinstance(depth, int) else 0
            return _Runs(math.ceil(typical(depth) / pieces) if pieces else _BLOCK_DEPTH, stride)
        factor = dims.content(depth)
        for run in (n for n in range(min(factor, ZEROS_BYTES // 4), 1, -1) if factor % n == 0):
            inner = dims.Index("k", run)
            position = dims.index("run", dims.floordiv(depth, run)) * run + inner.expr
            if (stride := self._stride_along(fused, inner, position)) is not None:
                return _Runs(run, stride)
        return _Runs(1, 0)

    def _stride_along(self, fused: LlvmFused, k: dims.Index, position: Dim) -> Dim | None:
        left = self.group.anchor.inputs[0]
        _, offset, valid = fused.locate(left, (*self.group.loops[:-1], position))
        stride, rest = dims.split_linear(offset, k)
        # A run that is padding is read from a short row of zeros.
        regular = k not in dims.indices(stride, rest, *valid) and (not valid or stride == 1)
        return stride if regular else None

    def _left_row(self, fused: LlvmFused, row: Val, start: Dim) -> Pointer:
        fused.bind(self._rows, fused.frame.index(row, length(self._rows)))
        position = (*self.group.loops[:-1], start)
        stored, offset, valid = fused.locate(self.group.anchor.inputs[0], position)
        pointer = fused.frame.address(fused.buffer(stored), fused.bound(offset))
        inside = fused.tests(valid)
        return pointer.or_zeros(fused.all_of(inside)) if inside else pointer

    def _pack(
        self, tile: Tile, fused: LlvmFused, packed: Pointer, panel: Dim, first: Val, stop: Val
    ) -> None:
        frame, width = fused.frame, tile.vectors * fused.frame.lanes
        zeros = fused.number(0, DType.FLOAT32).spread(width)
        with frame.loop(self._depth, first, stop) as k:
            line = packed + (frame.formula(k) - first) * width
            line.store(zeros)
            for column in frame.vectors(self._columns, panel * tile.vectors, tile.vectors):
                element = fused.element(self.group.anchor.inputs[1], (*self._batch, k, column))
                fused.write(line, column - panel * width, element)

    def _write_epilogue(
        self, tile: Tile, fused: LlvmFused, sums: Pointer, first: Val, panel: Dim
    ) -> None:
        """A rolled loop over the tile that was just stored: little code, and all from L1."""
        frame, width = fused.frame, tile.vectors * fused.frame.lanes
        with frame.loop(length(self._rows), first, first + tile.rows) as row:
            fused.bind(self._rows, row)
            line = sums + (frame.formula(row) - first) * width
            for column in frame.vectors(self._columns, panel * tile.vectors, tile.vectors):
                fused.bind(self.group.loops[-1:], column)
                fused.provide(self.group.anchor, fused.read(line, column - panel * width))
                fused.finish()
