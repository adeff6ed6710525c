"""Every test of a small tree is made on a whole tile of rows, with a byte for each row.

That is several times the tests that a descent makes, but 32 or 64 rows share each instruction,
and nothing is gathered until the leaves.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.template import Work
from preheat.compiler.codegen.llvm.trees.flattened import (
    BAND,
    BYTE,
    FIRST_LEAF,
    LIMIT,
    PIVOTS,
    SHIFT,
    TEST_WORDS,
    Bands,
    Flattened,
    Tests,
    WeightsInOrder,
)
from preheat.compiler.codegen.llvm.trees.totals import Totals, tiles_of, trees_at_once
from preheat.dtypes import DType

_LEAF_ZERO = -BYTE // 2
"""Leaves are numbered from here, since x86 compares bytes as signed."""
_CYCLES_FOR_A_VECTOR, _CYCLES_FOR_A_RANK = 1.5, 6


@dataclass(frozen=True)
class BySweep:
    vectors: int

    def __str__(self) -> str:
        return f"a sweep of every test, in tiles of {self.vectors} vectors of rows"

    def rows(self, lanes: int) -> int:
        return 4 * lanes * self.vectors

    def cycles(self, flattened: Flattened) -> tuple[int, int]:
        """For a tile, however few rows it has, and for each row."""
        forest = flattened.forest
        for_a_tile = _CYCLES_FOR_A_VECTOR * self.vectors * flattened.leaf_counts.sum()
        for_leaves = forest.roots.size * (1 + forest.weights.shape[1] / 4)
        return int(for_a_tile), int(_CYCLES_FOR_A_RANK * flattened.bands.count + for_leaves)

    def write(self, flattened: Flattened, fused: LlvmFused) -> Work:
        frame, fn, forest = fused.frame, fused.fn, flattened.forest
        (parts, trees), together = forest.roots.shape, trees_at_once(forest)
        height, stride = self.rows(frame.lanes), flattened.stride
        counts = tiles_of(fused, height), parts
        ranks, reached = (
            replace(frame.scratch(lines * height // 4), dtype=DType.INT8)
            for lines in (flattened.bands.count, together)
        )
        tests = frame.pointer(Tests(flattened, height), DType.UINT32)
        ranked = fn.variable(fn.constant(-1))
        with frame.tasks(*counts) as (tile, part):
            totals = Totals(fused, forest, height, tile)
            weights = frame.pointer(WeightsInOrder(flattened, totals.width), DType.FLOAT64)
            with fn.when(~ranked.get().equals(frame.formula(tile))):
                _rank(flattened.bands, fused, totals, ranks, height)
                ranked.set(frame.formula(tile))
            totals.clear()
            with frame.loop(trees // together) as group:
                first = frame.formula(part * trees + group * together)
                with fn.loop(0, together) as tree:
                    records = tests + (first + tree) * (stride * TEST_WORDS)
                    self._sweep(fused, records, ranks, reached + tree * height)
                own = weights + first * (stride * totals.width)
                with totals.each_row() as (line, _):
                    leaves = []
                    for n in range(together):
                        leaf = (reached + line + n * height).load().to(DType.INT64)
                        leaves.append(
                            own + leaf * totals.width + (n * stride - _LEAF_ZERO) * totals.width
                        )
                    totals.add(line, leaves)
            totals.store(part)
        for_a_tile, for_a_row = self.cycles(flattened)
        cycles = counts[0] * for_a_tile + fused.group.anchor.shape[1] * for_a_row
        return Work(dims.product(counts), cycles)

    def _sweep(self, fused: LlvmFused, records: Pointer, ranks: Pointer, reached: Pointer) -> None:
        """Find each row's leaf in one tree.

        Tests come in order of the leaf that their second child begins with. A row moves on to that
        leaf if it fails the test, and is among the leaves of the first child.
        """
        fn, lanes = fused.fn, 4 * fused.frame.lanes
        start = fn.constant(_LEAF_ZERO, DType.INT8).spread(lanes)
        second, *leaves = (fn.variable(start) for _ in range(1 + self.vectors))
        stop = records.load().to(DType.INT64) * TEST_WORDS
        with fn.loop(TEST_WORDS, stop, TEST_WORDS) as test:
            band = ranks + (records + test + BAND).load().to(DType.INT64)
            shift, limit, first = (
                _as_bytes((records + test + word).load().spread(lanes // 4))
                for word in (SHIFT, LIMIT, FIRST_LEAF)
            )
            second.set(second.get() + 1)
            for vector, leaf in enumerate(leaves):
                outside = (band + vector * lanes).load(lanes) + shift > limit
                leaf.set((outside & (leaf.get() >= first)).select(second.get(), leaf.get()))
        for vector, leaf in enumerate(leaves):
            (reached + vector * lanes).store(leaf.get())


def _rank(bands: Bands, fused: LlvmFused, totals: Totals, ranks: Pointer, height: int) -> None:
    frame, (keys,) = fused.frame, fused.group.anchor.inputs
    with fused.fn.loop(0, bands.count) as band, totals.each_row() as (line, row):
        words = frame.pointer(bands, keys.dtype) + band * Bands.WORDS
        key = fused.element(keys, (row, frame.index(words.load().to(DType.INT64), keys.shape[1])))
        coarse = _count((words + 1).load(PIVOTS) < key) * PIVOTS
        fine = _count((words + (1 + PIVOTS) + coarse).load(PIVOTS) < key)
        (ranks + band * height + line).store((coarse + fine).to(DType.INT8))


def _as_bytes(words: Val) -> Val:
    kind = Type(DType.INT8, 4 * words.type.lanes)
    return words.fn.pure(kind, f"bitcast {words} to {kind}", words)


def _count(flags: Val) -> Val:
    bits = flags.fn.pure(Type(DType.UINT16), f"bitcast {flags} to i16", flags)
    return bits.to(DType.INT64).intrinsic("ctpop")
