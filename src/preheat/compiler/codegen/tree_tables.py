"""A forest packed as the tables that kernels traverse, on any device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from preheat.compiler import ir
from preheat.compiler.ir.forest import Forest
from preheat.compiler.schedule.group import Group
from preheat.dtypes import Array, DType

FEATURE, LOW, SPAN, NEXT = 0, 2, 4, 6
"""Where a node's words lie, from its position. Its sibling's are the words between."""
PAIR = 8

_LONGEST_BLIND_DESCENT = 10
_STEPS_BETWEEN_LOOKS = 4


@dataclass(frozen=True)
class Pairs:
    """Unsigned words, in which each branch has a copy of its two children side by side.

    So a step needs no jump: it goes to `next + (keys[feature] - low > span)`. A leaf has the widest
    span and is its own `next`, so further steps leave it there, and its `low` is its number.
    Tree `n` starts at `n * PAIR`.
    """

    forest: Forest

    @property
    def dtype(self) -> DType:
        return DType.UINT64 if self.forest.nodes.low.itemsize == 8 else DType.UINT32

    def pack(self) -> Array:
        nodes, roots = self.forest.nodes, self.forest.roots.reshape(-1, 1)
        branches = np.flatnonzero(~nodes.is_leaf)
        held = np.concatenate([roots.repeat(2, 1), nodes.children[branches]])
        below = PAIR * (len(roots) + np.cumsum(~nodes.is_leaf) - 1)
        here = PAIR * np.arange(len(held))[:, None] + np.arange(2)
        words = np.empty((len(held), PAIR // 2, 2), nodes.low.dtype)
        words[:, FEATURE // 2] = nodes.feature[held]
        words[:, LOW // 2] = np.where(nodes.is_leaf, nodes.leaf_number, nodes.low)[held]
        words[:, SPAN // 2] = (nodes.high - nodes.low)[held]
        words[:, NEXT // 2] = np.where(nodes.is_leaf[held], here, below[held])
        return words.view(self.dtype.numpy)


@dataclass(frozen=True)
class LeafWeights:
    """`[leaves, width]` in float64, padded with zeros."""

    forest: Forest
    width: int

    def pack(self) -> Array:
        leaves, targets = self.forest.weights.shape
        padded = np.zeros((leaves, self.width))
        padded[:, :targets] = self.forest.weights
        return padded


def steps_at_once(forest: Forest) -> int:
    """How many levels to descend between checks that every walk has reached a leaf."""
    return forest.height if forest.height <= _LONGEST_BLIND_DESCENT else _STEPS_BETWEEN_LOOKS


def forest_of(group: Group) -> Forest:
    assert isinstance(group.anchor.op, ir.WalkTrees)
    return group.anchor.op.forest


def describe(group: Group) -> str:
    forest, rows = forest_of(group), group.anchor.shape[1]
    parts, trees = forest.roots.shape
    return f"{rows} rows through {parts} x {trees} trees, up to {forest.height} deep"
