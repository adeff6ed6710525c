"""Tree ensembles, in which every test asks whether an integer key lies in a range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from preheat.compiler.ir.elementwise import DEFINITIONS, Op
from preheat.compiler.ir.heavy import Heavy
from preheat.compiler.ir.value import Value, apply
from preheat.dtypes import Array, DType


@dataclass(frozen=True, eq=False, repr=False)
class Nodes:
    """The nodes of all trees, as arrays with an entry for each.

    A node leads to its first child if `low <= keys[feature] <= high`, and else to its second. A
    leaf is both of its own children, and only a leaf's range holds every key. A node may have
    several parents.
    """

    feature: Array
    low: Array
    high: Array
    children: Array

    def __len__(self) -> int:
        return len(self.children)

    @cached_property
    def is_leaf(self) -> Array:
        return np.asarray(self.children[:, 0] == np.arange(len(self)))

    @cached_property
    def leaf_number(self) -> Array:
        return np.asarray(np.cumsum(self.is_leaf) - 1)

    @cached_property
    def levels(self) -> list[Array]:
        """The branches, each in a later level than its parents. A cycle leaves some out."""
        parents = np.bincount(self.children[~self.is_leaf].reshape(-1), minlength=len(self))
        levels, ready = [], np.flatnonzero(parents == 0)
        while (ready := ready[~self.is_leaf[ready]]).size:
            levels.append(ready)
            below, edges = np.unique(self.children[ready], return_counts=True)
            parents[below] -= edges
            ready = below[parents[below] == 0]
        return levels

    @cached_property
    def heights(self) -> Array:
        """The most tests between each node and a leaf."""
        zeros = np.zeros(self.leaf_number[-1] + 1, np.int64)
        return self.upwards(zeros, lambda first, second: np.maximum(first, second) + 1)

    def upwards(self, of_leaves: Array, combine: Callable[[Array, Array], Array]) -> Array:
        """A value for every node: a leaf's is given, and a branch combines its children's."""
        values = of_leaves[self.leaf_number]
        for level in reversed(self.levels):
            values[level] = combine(*values[self.children[level].T])
        return np.asarray(values)


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Trees in parts of equal size. A part folds the weights of the leaves that its trees reach."""

    nodes: Nodes
    roots: Array
    """`[parts, trees]`"""
    weights: Array
    """`[leaves, width]`"""
    op: Op

    @property
    def height(self) -> int:
        return int(self.nodes.heights[self.roots].max())


@dataclass(frozen=True)
class WalkTrees(Heavy):
    """Tree traversal: keys `[rows, features]` give float64 totals `[parts, rows, width]`."""

    forest: Forest = field(repr=False)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        forest, (keys,) = self.forest, operands
        nodes, rows, totals = forest.nodes, np.arange(len(keys)), None
        for roots in forest.roots.T:
            at = np.repeat(roots[:, None], len(keys), 1)
            while not nodes.is_leaf[at].all():
                key = keys[rows, nodes.feature[at]]
                outside = (key < nodes.low[at]) | (key > nodes.high[at])
                at = nodes.children[at, outside.view(np.uint8)]
            reached = forest.weights[nodes.leaf_number[at]].astype(np.float64)
            totals = reached if totals is None else DEFINITIONS[forest.op](totals, reached)
        return np.asarray(totals)


def walk_trees(keys: Value, forest: Forest) -> Value:
    """`keys` is `[rows, features]`. It is stored first, since every tree reads it."""
    assert (keys.rank, keys.dtype.numpy) == (2, forest.nodes.low.dtype)
    shape = (len(forest.roots), keys.shape[0], forest.weights.shape[1])
    return Value(WalkTrees(forest), (apply(Op.COPY, keys),), DType.FLOAT64, shape)
