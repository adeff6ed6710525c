"""Rewrites every kind of split as one test: is the feature's integer key within a range?"""

from __future__ import annotations

import numpy as np

from preheat.compiler.frontend.onnx.operators.ml.trees.keys import constant_keys
from preheat.compiler.frontend.onnx.operators.ml.trees.tables import Mode, Tables
from preheat.compiler.ir.forest import Nodes
from preheat.dtypes import Array, DType
from preheat.errors import InvalidGraph

_NEGATED = (Mode.BRANCH_GTE, Mode.BRANCH_GT, Mode.BRANCH_NEQ)
_SETS = (Mode.BRANCH_EQ, Mode.BRANCH_NEQ, Mode.BRANCH_MEMBER)


def as_ranges(tables: Tables, feature: Array, precision: DType) -> Nodes:
    """The nodes as range tests, in their order. Binary searches for sets and one leaf follow."""
    mode, is_leaf = tables.mode, tables.mode == Mode.LEAF
    key = constant_keys(tables.threshold.astype(precision.numpy))
    missing, last = np.iinfo(key.dtype).min, np.iinfo(key.dtype).max
    nothing = missing + 1  # No number has this key.

    # Ranges state <=, < and membership. The other modes are those with their children swapped.
    negated = np.isin(mode, _NEGATED)
    children = np.where(negated[:, None], tables.children[:, ::-1], tables.children)
    holds_missing = (tables.missing_is_true | (mode == Mode.BRANCH_NEQ)) != negated
    low = np.where(holds_missing | is_leaf, missing, nothing).astype(key.dtype)
    high = key - np.isin(mode, (Mode.BRANCH_LT, Mode.BRANCH_GTE))
    # Every comparison with a threshold of NaN is false.
    high = np.where(key == missing, np.where(negated, last - 1, nothing), high)
    high = np.where(is_leaf, last, high).astype(key.dtype)

    is_set = np.isin(mode, _SETS)
    has_own_key = is_set & (mode != Mode.BRANCH_MEMBER) & (key != missing)
    owners = [tables.member_of, np.flatnonzero(has_own_key), np.flatnonzero(is_set & holds_missing)]
    members = [constant_keys(tables.members.astype(precision.numpy)), key[has_own_key]]
    members.append(np.full(len(owners[-1]), missing, key.dtype))
    low[is_set] = high[is_set] = nothing
    nodes = _with_searches(
        Nodes(feature, low, high, children), np.concatenate(owners), np.concatenate(members)
    )
    nodes = _joined(nodes, Nodes(*(np.array([x]) for x in (0, missing, last, [len(nodes)] * 2))))
    _check_acyclic(tables, nodes)
    return nodes


def _with_searches(nodes: Nodes, owner: Array, member: Array) -> Nodes:
    """Make each owner the top of a binary search among its members.

    Each member gets a node that tests for it. Each but the first of a set gets another, which
    tests for less than it, and which splits the span that its lowest set bit gives it.
    """
    order = np.lexsort((member, owner))
    owner, member = owner[order], member[order]
    owners, starts, sizes = np.unique(owner, return_index=True, return_counts=True)
    place = np.arange(len(owner)) - np.repeat(starts, sizes)
    first_split = len(nodes) + len(owner) + np.arange(len(owner)) - np.cumsum(place == 0)

    def search(start: Array, size: Array) -> Array:
        """The node that looks among `size` members from `start`."""
        half = 1 << np.frexp(size - 1)[1].astype(np.int64) >> 1
        return np.where(size == 1, len(nodes) + start, first_split[start + half])

    splits = np.flatnonzero(place)
    span = place[splits] & -place[splits]
    after = np.minimum(span, np.repeat(sizes, sizes)[splits] - place[splits])
    halves = np.stack([search(splits - span, span), search(splits, after)], 1)
    least = np.full(len(splits), np.iinfo(member.dtype).min)
    joined = _joined(
        nodes,
        Nodes(nodes.feature[owner], member, member, nodes.children[owner]),
        Nodes(nodes.feature[owner[splits]], least, member[splits] - 1, halves),
    )
    tops = search(starts, sizes)
    for column in (joined.low, joined.high, joined.children):
        column[owners] = column[tops]
    return joined


def _joined(*lists: Nodes) -> Nodes:
    kind = lists[0].low.dtype
    return Nodes(
        np.concatenate([nodes.feature for nodes in lists]),
        np.concatenate([nodes.low.astype(kind) for nodes in lists]),
        np.concatenate([nodes.high.astype(kind) for nodes in lists]),
        np.concatenate([nodes.children for nodes in lists]),
    )


def _check_acyclic(tables: Tables, nodes: Nodes) -> None:
    count = len(tables.mode)
    is_branch = tables.mode != Mode.LEAF
    is_own_child = (tables.children == np.arange(count)[:, None]).any(1)
    for place in np.flatnonzero(is_branch & is_own_child)[:1]:
        raise InvalidGraph(f"{tables.describe(place)} is its own child")
    is_ordered = np.zeros(len(nodes), bool)
    is_ordered[np.concatenate([np.zeros(0, np.int64), *nodes.levels])] = True
    for place in np.flatnonzero(is_branch & ~is_ordered[:count])[:1]:
        raise InvalidGraph(f"a cycle leads to {tables.describe(place)}")
