"""A sweep of all of a small tree's tests over a tile of rows, much as in V-QuickScorer.

Features are first binned to one-byte ranks. A sweep makes several times the tests that a descent
does, but 32 or 64 rows share each instruction, and nothing is gathered until the leaves.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.llvm.template import ParallelWork
from preheat.compiler.codegen.llvm.trees.totals import Totals, tiles_of, trees_at_once
from preheat.compiler.codegen.tree_tables import LeafWeights
from preheat.compiler.ir.forest import Forest
from preheat.dtypes import Array, DType

BYTE = 256
"""The most leaves in a tree, and the most ranks in a band."""
PIVOTS = 16
"""A band's edges are searched in two rounds, each among this many."""

BAND, SHIFT, LIMIT, FIRST_LEAF = range(TEST_WORDS := 4)


class _InOrder(NamedTuple):
    """`[trees, leaves]`. Leaves are numbered with a first child's before a second child's."""

    leaves: Array
    branches: Array
    """At each place but 0, the branch whose second child begins with that leaf. Else -1."""
    first_leaves: Array
    """The first leaf under each of those branches."""


@dataclass(frozen=True, eq=False)
class Flattened:
    """A forest whose trees are flat lists of tests on ranks.

    A key's rank is how many of a *band* of edges lie below it. The edges are the ends of the ranges
    that a feature is tested for. A feature with more of them than a byte can count has several
    bands.
    """

    forest: Forest
    sizes: Array
    """How many paths lead down from each node."""

    @property
    def leaf_counts(self) -> Array:
        return np.asarray(self.sizes[self.forest.roots.reshape(-1)])

    @property
    def stride(self) -> int:
        """The room that each tree has for its leaves, and for its tests."""
        return int(self.leaf_counts.max())

    @cached_property
    def in_order(self) -> _InOrder:
        nodes, at = self.forest.nodes, self.forest.roots.reshape(-1)
        leaves, branches, first_leaves = (np.full(len(at) * self.stride, n) for n in (0, -1, 0))
        start = np.arange(len(at)) * self.stride
        while at.size:
            is_leaf = nodes.is_leaf[at]
            leaves[start[is_leaf]] = nodes.leaf_number[at[is_leaf]]
            at, start = at[~is_leaf], start[~is_leaf]
            middle = start + self.sizes[nodes.children[at, 0]]
            branches[middle], first_leaves[middle] = at, start % self.stride
            at, start = nodes.children[at].T.reshape(-1), np.concatenate([start, middle])
        return _InOrder(*(x.reshape(-1, self.stride) for x in (leaves, branches, first_leaves)))

    @cached_property
    def bands(self) -> Bands:
        return Bands(self.forest)


def flatten(forest: Forest) -> Flattened | None:
    """`None` unless every tree has at most 256 leaves."""
    ones = np.ones(len(forest.weights), np.int64)
    sizes = forest.nodes.upwards(ones, lambda first, second: np.minimum(first + second, BYTE + 1))
    flattened = Flattened(forest, sizes)
    return flattened if 1 < flattened.stride <= BYTE else None


class Bands:
    """Each band is a feature, then every 16th of its edges, then all of them."""

    WORDS = 1 + PIVOTS + BYTE

    def __init__(self, forest: Forest) -> None:
        nodes = forest.nodes
        at = np.flatnonzero(~nodes.is_leaf)
        at = at[np.lexsort((nodes.low[at], nodes.high[at], nodes.feature[at]))]
        feature, low, high = nodes.feature[at], nodes.low[at], nodes.high[at]
        limits = np.iinfo(low.dtype)
        starts_feature = np.diff(feature, prepend=-1) != 0
        # Most ranges begin at one of the two least keys, which one edge in each band tells apart.
        is_new_high = starts_feature | (high != np.roll(high, 1))
        is_new_low = (low > limits.min + 1) & (is_new_high | (low != np.roll(low, 1)))
        new_edges = is_new_high.astype(np.int64) + is_new_low
        before = np.cumsum(new_edges) - new_edges
        before -= np.maximum.accumulate(np.where(starts_feature, before, 0))
        piece = (before + new_edges - 1) // (BYTE - 4)
        band = np.cumsum(starts_feature | (piece != np.roll(piece, 1))) - 1

        self.count = int(band[-1]) + 1
        self.band, self.low, self.high = (np.zeros(len(nodes), np.int64) for _ in range(3))
        self.band[at] = band
        self._words = np.full((self.count, self.WORDS), limits.max, low.dtype)
        for words, own in zip(
            self._words, np.split(at, np.flatnonzero(np.diff(band)) + 1), strict=True
        ):
            low, high = nodes.low[own], nodes.high[own]
            edges = np.union1d(low[low > limits.min] - 1, high)
            assert len(edges) < BYTE
            words[0], words[1 + PIVOTS :][: len(edges)] = nodes.feature[own[0]], edges
            words[1 : 1 + PIVOTS] = words[2 * PIVOTS :: PIVOTS]
            self.low[own], self.high[own] = np.searchsorted(edges, [low, high])

    def pack(self) -> Array:
        return self._words


@dataclass(frozen=True)
class TestTable:
    """For each tree, a record whose first word counts its leaves, and then one for each test.

    A row takes the second child if `rank + shift > limit`. Those are signed bytes, as leaves'
    numbers are, and each is repeated to fill its word, which is the cheapest size to broadcast.
    """

    flattened: Flattened
    band_bytes: int

    def pack(self) -> Array:
        bands, (_, branches, first_leaves) = self.flattened.bands, self.flattened.in_order
        low, high = bands.low[branches], bands.high[branches]
        words = np.empty((*branches.shape, TEST_WORDS), np.uint32)
        words[..., BAND] = bands.band[branches] * self.band_bytes
        for word, unsigned in ((SHIFT, -low), (LIMIT, high - low), (FIRST_LEAF, first_leaves)):
            words[..., word] = (unsigned + BYTE // 2) % BYTE * 0x01010101
        words[:, 0, 0] = self.flattened.leaf_counts
        return words


@dataclass(frozen=True)
class WeightsInOrder:
    flattened: Flattened
    width: int

    def pack(self) -> Array:
        weights = LeafWeights(self.flattened.forest, self.width).pack()
        return np.asarray(weights[self.flattened.in_order.leaves])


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
        """The estimated cycles for a tile, however few rows it has, and for each row."""
        forest = flattened.forest
        for_a_tile = _CYCLES_FOR_A_VECTOR * self.vectors * flattened.leaf_counts.sum()
        for_leaves = forest.roots.size * (1 + forest.weights.shape[1] / 4)
        return int(for_a_tile), int(_CYCLES_FOR_A_RANK * flattened.bands.count + for_leaves)

    def write(self, flattened: Flattened, fused: LlvmFused) -> ParallelWork:
        builder, fn, forest = fused.builder, fused.fn, flattened.forest
        (parts, trees), together = forest.roots.shape, trees_at_once(forest)
        height, stride = self.rows(builder.lanes), flattened.stride
        counts = tiles_of(fused, height), parts
        ranks, reached = (
            replace(builder.scratch(lines * height // 4), dtype=DType.INT8)
            for lines in (flattened.bands.count, together)
        )
        tests = builder.pointer(TestTable(flattened, height), DType.UINT32)
        ranked = fn.variable(fn.constant(-1))
        with builder.tasks(*counts) as (tile, part):
            totals = Totals(fused, forest, height, tile)
            weights = builder.pointer(WeightsInOrder(flattened, totals.width), DType.FLOAT64)
            with fn.when(~ranked.get().equals(builder.formula(tile))):
                _rank(flattened.bands, fused, totals, ranks, height)
                ranked.set(builder.formula(tile))
            totals.clear()
            with builder.loop(trees // together) as group:
                first = builder.formula(part * trees + group * together)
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
        return ParallelWork(dims.product(counts), cycles)

    def _sweep(self, fused: LlvmFused, records: Pointer, ranks: Pointer, reached: Pointer) -> None:
        """Find each row's leaf in one tree.

        Tests come in order of the leaf that their second child begins with. A row moves on to that
        leaf if it fails the test, and is among the leaves of the first child.
        """
        fn, lanes = fused.fn, 4 * fused.builder.lanes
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
    builder, (keys,) = fused.builder, fused.group.anchor.inputs
    with fused.fn.loop(0, bands.count) as band, totals.each_row() as (line, row):
        words = builder.pointer(bands, keys.dtype) + band * Bands.WORDS
        key = fused.element(keys, (row, builder.index(words.load().to(DType.INT64), keys.shape[1])))
        coarse = _count((words + 1).load(PIVOTS) < key) * PIVOTS
        fine = _count((words + (1 + PIVOTS) + coarse).load(PIVOTS) < key)
        (ranks + band * height + line).store((coarse + fine).to(DType.INT8))


def _as_bytes(words: Val) -> Val:
    kind = Type(DType.INT8, 4 * words.type.lanes)
    return words.fn.pure(kind, f"bitcast {words} to {kind}", words)


def _count(flags: Val) -> Val:
    bits = flags.fn.pure(Type(DType.UINT16), f"bitcast {flags} to i16", flags)
    return bits.to(DType.INT64).intrinsic("ctpop")
