"""Small trees as flat lists of tests on bytes, for the sweep."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from preheat.compiler.codegen.tree_tables import LeafWeights
from preheat.compiler.ir.forest import Forest
from preheat.dtypes import Array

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
    """Of those branches."""


@dataclass(frozen=True, eq=False)
class Flattened:
    """A key is replaced by its rank: how many of a *band* of edges lie below it.

    The edges are the ends of the ranges that a feature is tested for. A feature with more of them
    than a byte can count has several bands.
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
    """If every tree is small enough."""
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
class Tests:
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
