"""Lays out checked trees as a `Forest`, and applies it to features of shape `[rows, features]`."""

from __future__ import annotations

import math

import numpy as np

from preheat import dims, errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import check, check_exact_rank
from preheat.compiler.frontend.onnx.operators.ml.trees.keys import keys_of
from preheat.compiler.frontend.onnx.operators.ml.trees.ranges import as_ranges
from preheat.compiler.frontend.onnx.operators.ml.trees.tables import Mode, Tables, Votes
from preheat.compiler.ir import Op, Value
from preheat.compiler.ir.forest import Forest
from preheat.dtypes import Array, DType

_TREES_IN_A_PART = 64
"""The trees of a part fit in a core's cache. Parts also let threads share one row's work."""
_MOST_SUBTOTALS = 64
"""The most partial sums for each row, unless there are more targets than this."""
_TREES_AT_ONCE = 8
_MOST_WEIGHTS = 2**28
_FOLDS = {Op.ADD: np.add, Op.MIN: np.minimum, Op.MAX: np.maximum}


class Ensemble:
    def __init__(self, context: Context, x: Value, tables: Tables, targets: int) -> None:
        check(targets > 0, "it has no targets")
        votes = tables.votes
        for target in votes.target[(votes.target < 0) | (votes.target >= targets)][:1]:
            raise errors.InvalidGraph(f"a leaf has target {target}, but there are only {targets}")
        if targets == 1:  # ONNX Runtime then counts only a leaf's first weight.
            firsts = np.unique(votes.node, return_index=True)[1]
            votes = Votes(*(column[firsts] for column in votes))
        # Only the span of targets that get votes is computed. Of two classes, that is often one.
        first, last = (
            int(end(votes.target)) if votes.target.size else 0 for end in (np.min, np.max)
        )
        self._margins, self._targets = (first, targets - 1 - last), last + 1 - first
        self.votes, self.trees = votes._replace(target=votes.target - first), len(tables.roots)
        self.precision = DType.FLOAT64 if x.dtype is DType.FLOAT64 else DType.FLOAT32

        compared = DType.FLOAT64 if tables.threshold.dtype == np.float64 else self.precision
        columns, feature = _tested_columns(context, x, tables)
        self._keys = keys_of(columns.cast(compared))
        self._nodes = as_ranges(tables, feature, compared)
        self._leaves = int(self._nodes.leaf_number[-1]) + 1
        self._check_size(targets * _TREES_AT_ONCE, targets)
        groups = self._target_groups(tables.roots)
        self._width = self._targets // len(groups)
        self._check_size(self._leaves * self._width, targets)
        self._roots = self._in_parts(groups)

    def fold(self, op: Op) -> Value:
        """`[rows, targets]`, in float64. A target that gets no vote has 0."""
        folded = self._fold(op, self.votes.weight)
        return folded if op is Op.ADD else ir.where(folded.equals(_identity(op)), 0, folded)

    def has_votes(self) -> Value:
        """`[rows, targets]`: whether a row reaches any leaf for that target. Often a constant."""
        ones = np.ones(len(self.votes.node), np.float32)
        always = self._nodes.upwards(self._weights(Op.ADD, ones) > 0, np.logical_and)
        sure = always[self._roots].any((1, 2)).reshape(-1)
        if np.array_equal(np.flatnonzero(sure), np.unique(self.votes.target)):
            sure = np.pad(sure, self._margins)
            known = ir.constant(True if sure.all() else sure)
            return ir.broadcast(known, (self._keys.shape[0], len(sure)))
        return self._fold(Op.ADD, ones) > 0

    def _fold(self, op: Op, weights: Array) -> Value:
        groups, parts, trees = self._roots.shape
        forest = Forest(self._nodes, self._roots.reshape(-1, trees), self._weights(op, weights), op)
        subtotals, rows = ir.walk_trees(self._keys, forest), self._keys.shape[0]
        by_group = ir.reshape(subtotals, (groups, parts, rows, self._width))
        by_row = ir.reshape(ir.transpose(by_group, (2, 0, 3, 1)), (rows, self._targets, parts))
        return ir.pad(ir.reduce(op, by_row, [2]), [self._margins])

    def _weights(self, op: Op, weights: Array) -> Array:
        table = np.full(self._leaves * self._width, _identity(op), weights.dtype)
        leaf = self._nodes.leaf_number[self.votes.node]
        _FOLDS[op].at(table, leaf * self._width + self.votes.target % self._width, weights)
        return table.reshape(self._leaves, self._width)

    def _target_groups(self, roots: Array) -> list[Array]:
        """Groups the trees by target if each has one, as in boosting. Otherwise gives one group."""
        leaf = self._nodes.leaf_number[self.votes.node]
        bounds = []
        for fold, neutral in ((np.minimum, self._targets - 1), (np.maximum, 0)):
            of_leaves = np.full(self._leaves, neutral)
            fold.at(of_leaves, leaf, self.votes.target)
            bounds.append(self._nodes.upwards(of_leaves, fold)[roots])
        least, greatest = bounds
        sizes = np.bincount(least, minlength=self._targets)
        is_lopsided = sizes.max() * self._targets > 2 * len(roots)
        if (least < greatest).any() or is_lopsided:
            return [roots]
        return np.split(roots[np.argsort(least, kind="stable")], np.cumsum(sizes)[:-1])

    def _in_parts(self, groups: list[Array]) -> Array:
        """Roots as `[groups, parts, trees]`, sorted by height and padded with empty trees."""
        most = max(map(len, groups))
        parts = min(math.ceil(most / _TREES_IN_A_PART), math.ceil(_MOST_SUBTOTALS / self._targets))
        trees = math.ceil(most / parts)
        if trees > _TREES_AT_ONCE:
            trees += -trees % _TREES_AT_ONCE
        roots = np.full((len(groups), parts * trees), len(self._nodes) - 1)
        for places, group in zip(roots, groups, strict=True):
            places[: len(group)] = group[np.argsort(self._nodes.heights[group], kind="stable")]
        return roots.reshape(len(groups), parts, trees)

    def _check_size(self, weights: int, targets: int) -> None:
        if weights > _MOST_WEIGHTS:
            raise errors.NotImplemented(f"{self._leaves - 1} leaves with {targets} targets")


def _identity(op: Op) -> float:
    return ir.identity_of(op, DType.FLOAT64)


def _tested_columns(context: Context, x: Value, tables: Tables) -> tuple[Value, Array]:
    """The part of `x` that the trees need, and each node's column in it."""
    check_exact_rank("its input", x, 1, 2)
    x = ir.insert_axes(x, [0]) if x.rank == 1 else x
    is_branch = tables.mode != Mode.LEAF
    feature = np.where(is_branch, tables.feature, 0)
    for place in np.flatnonzero(feature < 0)[:1]:
        raise errors.InvalidGraph(f"{tables.describe(place)} tests feature {feature[place]}")
    used, column = np.unique(feature, return_inverse=True)
    needed = int(used[-1]) + 1
    reason = f"its trees test feature {needed - 1}, but its input has only {{}}"
    context.require(dims.at_least(x.shape[1], needed), reason, x.shape[1])
    if 4 * len(used) < needed:
        return ir.take(x, ir.constant(used), 1, str(context.origin)), column
    return ir.narrow(x, 1, 0, needed), feature
