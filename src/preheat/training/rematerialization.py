"""Chooses what the forward pass saves, and what the backward pass computes again."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition
from torch.utils.checkpoint import CheckpointPolicy

from preheat.training import aliasing
from preheat.training.operators import draw_seeds_at_once, ours

_aten = torch.ops.aten
_NEGLIGIBLE_SHARE = 8
"""A tensor with this many times fewer elements, such as a row's mean, costs nothing to save."""
_UNKNOWN_LENGTH = 1024
_CHEAP = {
    ours.kept.default,
    _aten._to_copy.default,
    _aten.native_dropout_backward.default,
    _aten.constant_pad_nd.default,
}


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """The forward and the backward graph."""
    draw_seeds_at_once(joint.graph)
    saved_anyway = aliasing.saved_by_eager(_forward_nodes(joint.graph))
    _merge_equal_casts(joint.graph)
    forward = _forward_nodes(joint.graph)
    # PyTorch refuses to recompute anything in a graph that has side effects.
    calls = (x for x in forward if x.op == "call_function")
    if forward and not any(x.is_impure(impure_random=False) for x in calls):
        for node in _worth_recomputing(forward, _changed_inputs(joint.graph)):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    forward_pass, backward_pass = default_partition(joint, inputs, **options)
    aliasing.protect_saved(forward_pass, options["num_fwd_outputs"], exempt=saved_anyway)
    aliasing.separate_gradients(backward_pass)
    return forward_pass, backward_pass


def _merge_equal_casts(graph: fx.Graph) -> None:
    """Autocast casts an activation once for each of its users, and each cast would be saved."""
    given_out = {_base(node) for node in graph.output_node().all_input_nodes}
    first: dict[object, fx.Node] = {}
    for node in [x for x in graph.nodes if x.target is _aten._to_copy.default]:
        region = node.meta.get("partitioner_tag"), node.meta.get("ac_graph_id")
        key = node.args, tuple(node.kwargs.items()), region
        if node not in given_out and first.setdefault(key, node) is not node:
            node.replace_all_uses_with(first[key])
            graph.erase_node(node)


def _base(node: fx.Node) -> fx.Node:
    return _base(node.args[0]) if _is_view(node) else node


def _forward_nodes(graph: fx.Graph) -> list[fx.Node]:
    nodes = [x for x in graph.nodes if not x.name.startswith("tangents")]
    tagged = [n for n, x in enumerate(nodes) if x.meta.get("partitioner_tag") == "is_forward"]
    return nodes[: max(tagged, default=-1) + 1]


def _changed_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Such as a running mean, whose old value is gone by the backward pass."""
    changed = [getattr(x, "mutated_input", None) for x in graph.output_node().meta["desc"]]
    return {x for x in graph.find_nodes(op="placeholder") if x.meta["desc"] in changed}


def _worth_recomputing(forward: list[fx.Node], changed: set[fx.Node]) -> list[fx.Node]:
    """Views, and elementwise work that the backward kernels can do on what they load anyway.

    So of an activation only its input is saved, of a log-softmax only the logits, and of a dropout
    only a seed.
    """
    wanted, inside = set(), set(forward)
    for node in reversed(forward):
        if any(x not in inside or (_is_view(x) and x in wanted) for x in node.users):
            wanted.add(node)
    # A maximum's gradient looks for the equal element, which must not differ in its last bit.
    tests = forward[0].graph.find_nodes(op="call_function", target=_aten.eq.Tensor)
    exact = {_base(x) for test in tests for x in test.all_input_nodes if _is_real(x)}
    saved = {x for x in wanted if x in exact or not (_is_cheap(x) or _is_view(x))}
    sources: dict[fx.Node, set[fx.Node]] = {}
    for node in forward:
        if node in saved or not (_is_view(node) or _is_cheap(node)):
            continue
        own = {y for x in node.all_input_nodes for y in sources.get(x, {x})}
        if not (own.isdisjoint(changed) or _is_view(node)):
            continue
        if node in wanted and not _is_view(node):
            large = {x for x in own if _count(x) * _NEGLIGIBLE_SHARE > _count(node)}
            is_no_dearer = all(_bytes(x) <= _bytes(node) for x in large)
            if not (is_no_dearer and (len(large) == 1 or large <= saved)):
                saved.add(node)
                continue
            saved |= own
        sources[node] = own
    return list(sources)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is _aten._unsafe_view.default


def _is_cheap(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or not _count(node):
        return False
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    tensors = [x.meta["val"] for x in node.all_input_nodes if _count(x)]
    if any(x.device != node.meta["val"].device for x in tensors):
        return False
    is_made_up = node.target.namespace == "aten" and not tensors
    return is_made_up or node.target in _CHEAP or torch.Tag.pointwise in node.target.tags


def _is_real(node: fx.Node) -> bool:
    return bool(_count(node) and node.meta["val"].is_floating_point())


def _count(node: fx.Node) -> int:
    """Of elements, in the example. What is no tensor has none."""
    if not isinstance(example := node.meta.get("val"), torch.Tensor):
        return 0
    lengths = (n if isinstance(n, int) else n.node.hint or _UNKNOWN_LENGTH for n in example.shape)
    return max(1, int(math.prod(lengths)))


def _bytes(node: fx.Node) -> int:
    return int(_count(node) * node.meta["val"].element_size())
