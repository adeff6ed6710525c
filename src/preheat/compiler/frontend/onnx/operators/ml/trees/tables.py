"""Checks the two ways in which ONNX lists trees, and reads both into one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from preheat.compiler.frontend.onnx.operators.checks import check, check_choice, check_length
from preheat.dtypes import Array
from preheat.errors import InvalidGraph

_ID_LIMIT = 2**31


class Mode(IntEnum):
    """TreeEnsemble gives the branches these numbers, and the older operators these names."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


class Votes(NamedTuple):
    """An entry for each weight that a leaf gives to a target."""

    node: Array
    target: Array
    weight: Array


@dataclass(frozen=True)
class Tables:
    """An ensemble's nodes as arrays. The first five fields are indexed by node."""

    mode: Array
    feature: Array
    threshold: Array
    missing_is_true: Array
    children: Array
    """`[nodes, 2]`: the child for a true test, and the child for a false one."""
    roots: Array
    votes: Votes
    members: Array
    member_of: Array
    """For each of `members`, the node whose set it is in."""
    describe: Callable[[int], str]
    """Names a node by the model's own ids, for error messages."""


class Attributes:
    def __init__(self, given: dict[str, Any]) -> None:
        self._given = given

    def integers(self, name: str, length: int | None = None) -> Array:
        entries = self._given.get(name, ())
        return self._sized(name, np.asarray(entries, np.int64), length)

    def floats(self, name: str, length: int | None = None) -> Array:
        """A list of float32, or the tensor that `<name>_as_tensor` holds."""
        forms = [self._given[key] for key in (name, f"{name}_as_tensor") if key in self._given]
        check(len(forms) < 2, f"it has both {name} and {name}_as_tensor")
        entries = forms[0] if forms else ()
        is_wide = isinstance(entries, np.ndarray) and entries.dtype == np.float64
        return self._sized(name, np.asarray(entries, np.float64 if is_wide else np.float32), length)

    def flags(self, name: str, length: int) -> Array:
        """Booleans, padded with false up to `length`."""
        given = self.integers(name)[:length] == 1
        return np.pad(given, (0, length - len(given)))

    def names(self, name: str) -> Sequence[str]:
        return tuple(self._given.get(name, ()))

    @staticmethod
    def _sized(name: str, entries: Array, length: int | None) -> Array:
        if length is not None:
            check_length(name, entries.reshape(-1), length)
        return entries.reshape(-1)


def by_ids(given: Attributes, voter: str) -> Tables:
    """The older form, in which a node has a tree's id and one of its own.

    `voter` begins the names of the attributes that hold the leaves' weights.
    """
    mode = _modes(given.names("nodes_modes"))
    count, is_branch = len(mode), mode != Mode.LEAF
    check(count, "it has no trees")
    tree, node = (given.integers(f"nodes_{kind}ids", count) for kind in ("tree", "node"))
    ids = _Ids(tree, node)

    children = np.repeat(np.arange(count)[:, None], 2, 1)
    for side, name in enumerate(("nodes_truenodeids", "nodes_falsenodeids")):
        wanted = given.integers(name, count)[is_branch]
        children[is_branch, side] = ids.find(name, tree[is_branch], wanted)

    target = given.integers(f"{voter}_ids")
    voters = (given.integers(f"{voter}_{kind}ids", len(target)) for kind in ("tree", "node"))
    votes = Votes(
        ids.find(f"{voter}_nodeids", *voters), target, given.floats(f"{voter}_weights", len(target))
    )
    threshold = given.floats("nodes_values", count)
    return Tables(
        mode,
        given.integers("nodes_featureids", count),
        threshold,
        given.flags("nodes_missing_value_tracks_true", count),
        children,
        roots=np.flatnonzero(np.diff(tree, prepend=tree[0] - 1)),
        # Old converters gave weights to branches too, and ONNX Runtime ignores those.
        votes=Votes(*(column[~is_branch[votes.node]] for column in votes)),
        members=threshold[:0],
        member_of=node[:0],
        describe=lambda place: f"node {node[place]} of tree {tree[place]}",
    )


def by_position(given: Attributes) -> Tables:
    """TreeEnsemble's form, which lists branches and leaves apart. Here the leaves come last."""
    mode, target = given.integers("nodes_modes"), given.integers("leaf_targetids")
    branches, leaves = len(mode), np.arange(len(target))
    _check_below("nodes_modes", mode, Mode.LEAF)
    roots = given.integers("tree_roots")
    check(len(roots), "it has no trees")
    _check_below("tree_roots", roots, branches)

    sides = []
    for side in ("true", "false"):
        name = f"nodes_{side}nodeids"
        child = given.integers(name, branches)
        is_leaf = given.integers(f"nodes_{side}leafs", branches) != 0
        _check_below(name, child[is_leaf], len(leaves))
        _check_below(name, child[~is_leaf], branches)
        sides.append(np.concatenate([child + branches * is_leaf, branches + leaves]))

    listed, sets = given.floats("membership_values"), np.flatnonzero(mode == Mode.BRANCH_MEMBER)
    ends = np.isnan(listed)
    found = np.count_nonzero(ends) + np.count_nonzero(~ends[-1:])
    check(found == len(sets), f"membership_values has {found} sets, but needs {len(sets)}")

    def with_leaves(column: Array, fill: int = 0) -> Array:
        return np.pad(column, (0, len(leaves)), constant_values=fill)

    return Tables(
        with_leaves(mode, Mode.LEAF),
        with_leaves(given.integers("nodes_featureids", branches)),
        with_leaves(given.floats("nodes_splits", branches)),
        with_leaves(given.flags("nodes_missing_value_tracks_true", branches)),
        np.stack(sides, 1),
        roots,
        Votes(branches + leaves, target, given.floats("leaf_weights", len(leaves))),
        members=listed[~ends],
        member_of=sets[np.cumsum(ends)[~ends]],
        describe=lambda place: f"node {place}",
    )


def _modes(names: Sequence[str]) -> Array:
    known = {mode.name: int(mode) for mode in Mode if mode is not Mode.BRANCH_MEMBER}
    modes = np.fromiter(map(known.get, names, repeat(-1)), np.int64, len(names))
    for place in np.flatnonzero(modes < 0)[:1]:
        check_choice("a node's mode", names[place], *known)
    return modes


def _check_below(name: str, entries: Array, limit: int) -> None:
    for entry in entries[(entries < 0) | (entries >= limit)][:1]:
        raise InvalidGraph(f"{name} holds {entry}, which is not from 0 to {limit - 1}")


class _Ids:
    """Finds nodes by their pair of ids."""

    def __init__(self, tree: Array, node: Array) -> None:
        _check_below("nodes_treeids", tree, _ID_LIMIT)
        _check_below("nodes_nodeids", node, _ID_LIMIT)
        joined = tree * _ID_LIMIT + node
        self._order = np.argsort(joined, kind="stable")
        self._sorted = joined[self._order]
        for place in self._order[1:][np.diff(self._sorted) == 0][:1]:
            raise InvalidGraph(f"tree {tree[place]} has node {node[place]} twice")

    def find(self, name: str, tree: Array, node: Array) -> Array:
        nearest = np.searchsorted(self._sorted[:-1], tree * _ID_LIMIT + node)
        found_tree, found_node = np.divmod(self._sorted[nearest], _ID_LIMIT)
        for place in np.flatnonzero((found_tree != tree) | (found_node != node))[:1]:
            raise InvalidGraph(
                f"{name} names node {node[place]} of tree {tree[place]}, which is absent"
            )
        return np.asarray(self._order[nearest])
