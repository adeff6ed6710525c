"""An int8 or bfloat16 GEMM on Intel AMX, over packed panels of 32 rows of A and 32 columns of B.

A task is one square of results: a panel of A times one of B. A thread packs a block of A's panels
once, and multiplies them all by each of B's in turn, so it reads B from memory once for a block.
Tile loads bound the speed, so both operands are prefetched in software.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler.codegen.llvm import tile_registers
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.row_copy import RowCopy, can_copy_rows
from preheat.compiler.codegen.llvm.template import ParallelWork
from preheat.compiler.codegen.llvm.tile_registers import BYTES, ROWS, SIDE, Matrix
from preheat.compiler.codegen.llvm.word_gemm import WordPanels
from preheat.dtypes import Array, DType
from preheat.runtime.memory import CACHE_LINE

_VECTORS = 2
"""The width of a square of results, in AVX-512's vectors."""
_STEP = SIDE * BYTES
"""The bytes of a panel that one step along K takes: two tiles."""

# Sizes in bytes, from timings on Emerald Rapids.
_BLOCK = 300 << 10
"""Of A. With more, each of many threads packs too much of it. With less, B is read more often."""
_SMALL_WEIGHTS = 1200 << 10
"""Every thread may as well read all of these, and pack only its own rows of A."""
_STAYS_IN_L2 = 1 << 20
_LEAD = 8 << 10
"""The least distance by which prefetches into L2 run ahead."""
_BURST = 4 * CACHE_LINE
"""Those are issued for so much at a time."""


def suits(matmul: MatmulProblem) -> bool:
    """Whether its rows can be copied, K fills half a tile and N a whole one."""
    if not can_copy_rows(matmul):
        return False
    depth, columns = (dims.evaluate(size, {}) for size in (matmul.k, matmul.n))
    return bool(depth * matmul.a.dtype.itemsize >= BYTES // 2 and columns >= ROWS)


def _panel_bytes(matmul: MatmulProblem) -> int:
    return int(dims.evaluate(dims.ceildiv(matmul.k * matmul.a.dtype.itemsize, BYTES), {})) * _STEP


@dataclass(frozen=True)
class AmxGemm:
    panels: int
    """The most panels of A in a block."""

    @classmethod
    def by_rule(cls, matmul: MatmulProblem) -> AmxGemm:
        size = _panel_bytes(matmul)
        is_small = dims.evaluate(dims.ceildiv(matmul.n, SIDE), {}) * size <= _SMALL_WEIGHTS
        return cls(1 if is_small else max(1, min(_BLOCK // size, 8)))

    def __str__(self) -> str:
        return f"AMX tiles, blocks of up to {self.panels * SIDE} rows"

    def write(self, matmul: MatmulProblem, fused: LlvmFused) -> ParallelWork:
        return _Kernel(matmul, fused, self.panels).write()


@dataclass(frozen=True)
class TilePanels(WordPanels):
    """B with contiguous tiles: each step of a panel is its left tile and then its right one."""

    def pack(self) -> Array:
        packed = super().pack()
        for panel in packed.reshape(-1, packed.shape[-2] // ROWS, ROWS, 2, ROWS):
            panel.reshape(-1)[:] = panel.swapaxes(1, 2).flatten()
        return packed


class _Kernel:
    def __init__(self, matmul: MatmulProblem, fused: LlvmFused, most_panels: int) -> None:
        self.matmul, self.fused, self.fn, builder = matmul, fused, fused.fn, fused.builder
        self.panel_bytes = size = _panel_bytes(matmul)
        self.steps = size // _STEP
        self.a_panels, self.b_panels = (dims.ceildiv(n, SIDE) for n in (matmul.m, matmul.n))
        most = min(most_panels, _STAYS_IN_L2 // size, dims.interval(self.a_panels)[1])
        self.slots = int(max(1, most))
        self.copies = RowCopy.allocate(builder, matmul, self.slots * SIDE)
        self.sums = builder.scratch_of(matmul.group.anchor.dtype, SIDE * SIDE)
        layout = TilePanels(matmul.b, SIDE, self.steps * BYTES // matmul.a.dtype.itemsize, steps=1)
        self.weights = builder.pointer(layout, DType.INT8)
        self.cursor = builder.last_prepared()
        """The offset in B up to which this thread has prefetched into L2."""
        self.tags = builder.scratch_of(DType.INT64, self.slots)
        """The first row of A in each slot of `copies`, counted over the whole batch."""
        with self.fn.when(builder.tasks_done.equals(0)):
            self.tags.store(self.fn.constant(-1).spread(self.slots))

    def write(self) -> ParallelWork:
        """Tasks are ordered by block, by panel of B, and then by slot in the block."""
        matmul, fused, fn, builder = self.matmul, self.fused, self.fn, self.fused.builder
        blocks = dims.ceildiv(self.a_panels, self.slots)
        each = 1 if self.slots == 1 else dims.ceildiv(self.a_panels, dims.maximum(blocks, 1))
        counts, height = (matmul.batch, blocks, self.b_panels), builder.formula(each)
        with tile_registers.configured(fn), fn.loop(builder.first_task, builder.stop_task) as task:
            unit, slot = builder.index(task / height, dims.product(counts)), task % height
            group, block, panel = dims.unflatten(unit, counts)
            a_panel = builder.formula(block) * height + slot
            # How many tasks from here share this panel of B. The last block may be short.
            uses = (builder.formula(self.a_panels) - a_panel).at_most(height - slot)
            with fn.when(uses > 0):
                fused.bind(matmul.batch_loops, group)
                row = a_panel * SIDE
                left = self._pack(slot, builder.formula(group * matmul.m), row)
                start = builder.formula((group * self.b_panels + panel) * self.panel_bytes)
                limit = self._limit(start, task - slot, height)
                rows = builder.formula(matmul.m) - row
                self._multiply(left, start, rows, self._pace(start, limit, uses), limit)
                with matmul.each_row(fused, row, SIDE) as line:
                    matmul.finish_row(fused, self.sums + line * SIDE, panel, _VECTORS)
        squares = matmul.batch * self.a_panels * self.b_panels
        return ParallelWork(dims.product(counts) * each, squares * (100 * self.steps + 400))

    def _pack(self, slot: Val, earlier_rows: Val, row: Val) -> Matrix:
        """The panel of A from `row`, which is copied unless this thread still has it."""
        tag, pitch = self.tags + slot, self.copies.pitch
        copy = replace(self.copies, start=self.copies.start + slot * (SIDE * pitch))
        with self.fn.when(~tag.load().equals(earlier_rows + row)):
            tag.store(earlier_rows + row)
            copy.fill(self.matmul, self.fused, row, SIDE)
        return Matrix(copy.start, pitch)

    def _limit(self, start: Val, task: Val, height: Val) -> Val:
        """Where to stop prefetching B, during the `height` tasks from `task` that share a panel.

        That is the end of the next panel, if this thread is likely to multiply it. The pool hands
        out half of what is left of a share, so about as many tasks again follow this call's.
        """
        builder = self.fused.builder
        first, stop = builder.first_task, builder.stop_task
        goes_on = task + height < stop + (stop - first - 1)
        lead = goes_on.select(self.fn.constant(max(self.panel_bytes, _LEAD)), _LEAD)
        total = self.matmul.batch * self.b_panels * self.panel_bytes
        limit = (start + self.panel_bytes + lead).at_most(builder.formula(total))
        if self.matmul.batch == 1 and dims.evaluate(total, {}) <= _STAYS_IN_L2:
            done = builder.tasks_done + (task - first)
            is_first_pass = done < height * builder.formula(self.b_panels)
            return is_first_pass.select(limit, 0)
        return limit

    def _pace(self, start: Val, limit: Val, uses: Val) -> Val:
        """The bytes to prefetch at each step, to reach `limit` evenly in `uses` tasks."""
        end, cursor = start + self.panel_bytes, self.cursor.load()
        has_jumped = (cursor < start) | (cursor > end + (max(self.panel_bytes, _LEAD) + _STEP))
        cursor = self._prefetch(has_jumped.select(start, cursor), (start + _LEAD).at_most(limit))
        self.cursor.store(cursor)
        urgent, even = (end + _LEAD - cursor) / self.steps, (limit - cursor) / (uses * self.steps)
        return ((urgent.at_least(even).at_least(0) + (_BURST - 1)) & -_BURST).at_most(_STEP)

    def _prefetch(self, start: Val, stop: Val) -> Val:
        """Prefetch B into L2, and return where that ended."""
        reached = self.fn.variable(start)
        with self.fn.loop(start, stop, _BURST) as at:
            for line in range(0, _BURST, CACHE_LINE):
                (self.weights + at + line).prefetch(cache_level=2)
            reached.set(at + _BURST)
        return reached.get()

    def _multiply(self, left: Matrix, start: Val, rows: Val, pace: Val, limit: Val) -> None:
        fn, cursor = self.fn, self.fn.variable(self.cursor.load())
        with (
            tile_registers.accumulating(Matrix(self.sums, 4 * SIDE)) as square,
            fn.loop(0, self.steps) as step,
        ):
            a, b = left.tile(0, step), Matrix(self.weights + start + step * _STEP, BYTES)

            def prefetch_to_l1(lines: range) -> None:
                """Two steps ahead, and between the multiplications, which hide it."""
                for line in lines:
                    (a.start + (2 * BYTES + line * a.pitch)).prefetch(cache_level=1)
                    (b.start + (2 * _STEP + line * BYTES)).prefetch(cache_level=1)

            square.add(0, 0, a, b)
            prefetch_to_l1(range(8))
            square.add(0, 1, a, b.tile(1, 0))
            prefetch_to_l1(range(8, 16))
            with fn.when(rows > ROWS):
                square.add(1, 0, a.tile(1, 0), b)
                square.add(1, 1, a.tile(1, 0), b.tile(1, 0))
            prefetch_to_l1(range(16, SIDE))
            cursor.set(self._prefetch(at := cursor.get(), (at + pace).at_most(limit)))
        self.cursor.store(cursor.get())
