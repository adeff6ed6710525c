"""Branch-free tree traversal (VPred), with several trees interleaved. It serves any forest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from preheat import dims
from preheat.compiler.codegen import tree_tables
from preheat.compiler.codegen.llvm.dsl import Val, Variable
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.llvm.template import ParallelWork
from preheat.compiler.codegen.llvm.trees.totals import Totals, tiles_of, trees_at_once
from preheat.compiler.codegen.tree_tables import FEATURE, LOW, NEXT, PAIR, SPAN, LeafWeights, Pairs
from preheat.compiler.ir.forest import Forest
from preheat.dims import Dim
from preheat.dtypes import DType

_CYCLES_FOR_A_STEP = 2.5


def descent_cycles(forest: Forest) -> int:
    """The estimated cycles for one row."""
    steps = forest.nodes.heights[forest.roots].sum()
    return int(_CYCLES_FOR_A_STEP * steps + forest.roots.size * (1 + forest.weights.shape[1] / 4))


@dataclass(frozen=True)
class ByDescent:
    rows: int
    """How many rows go through the same few trees, while those are in L1."""

    def __str__(self) -> str:
        return f"descent, in tiles of {self.rows} rows"

    def write(self, forest: Forest, fused: LlvmFused) -> ParallelWork:
        builder, fn, table = fused.builder, fused.fn, Pairs(forest)
        (parts, trees), together = forest.roots.shape, trees_at_once(forest)
        counts = parts, tiles_of(fused, self.rows)
        pairs = builder.pointer(table, table.dtype)
        with builder.tasks(*counts) as (part, tile):
            totals = Totals(fused, forest, self.rows, tile)
            weights = builder.pointer(LeafWeights(forest, totals.width), DType.FLOAT64)
            totals.clear()
            with builder.loop(trees // together) as group, totals.each_row() as (line, row):
                first = builder.formula((part * trees + group * together) * PAIR).to(table.dtype)
                walkers = [fn.variable(first.pinned() + n * PAIR) for n in range(together)]
                _descend(forest, fused, pairs, row, walkers)
                leaves = (_word(pairs, at.get(), LOW).to(DType.INT64) for at in walkers)
                totals.add(line, [weights + leaf * totals.width for leaf in leaves])
            totals.store(part)
        return ParallelWork(
            dims.product(counts), fused.group.anchor.shape[1] * descent_cycles(forest)
        )


def _descend(
    forest: Forest, fused: LlvmFused, pairs: Pointer, row: Dim, walkers: Sequence[Variable]
) -> None:
    fn, (keys,) = fused.fn, fused.group.anchor.inputs
    steps = tree_tables.steps_at_once(forest)
    arrived = fn.variable(fn.constant(True, DType.BOOL))
    with fn.until(arrived):
        with fn.loop(0, steps):
            for walker in walkers:
                at = walker.get()
                feature = fused.builder.index(
                    _word(pairs, at, FEATURE).to(DType.INT64), keys.shape[1]
                )
                key = fused.element(keys, (row, feature)).to(pairs.dtype)
                outside = key - _word(pairs, at, LOW) > _word(pairs, at, SPAN)
                walker.set(_word(pairs, at, NEXT) + outside.to(pairs.dtype))
        if steps < forest.height:
            spans = (_word(pairs, walker.get(), SPAN) for walker in walkers)
            arrived.set(reduce(Val.__and__, spans).equals(-1))


def _word(pairs: Pointer, at: Val, word: int) -> Val:
    return (pairs + at.to(DType.INT64) + word).load()
