"""Partitions the joint graph: what the forward pass saves, and what the backward one recomputes."""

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
    ours.dropout_mask.default,
    _aten._to_copy.default,
    _aten.native_dropout_backward.default,
    _aten.constant_pad_nd.default,
}


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """AOTAutograd's `partition_fn`, which gives the forward and the backward graph."""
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
    """CSE for casts: autocast makes one for each user of an activation, and each would be saved."""
    returned = {_base(node) for node in graph.output_node().all_input_nodes}
    first: dict[object, fx.Node] = {}
    for node in [x for x in graph.nodes if x.target is _aten._to_copy.default]:
        region = node.meta.get("partitioner_tag"), node.meta.get("ac_graph_id")
        key = node.args, tuple(node.kwargs.items()), region
        if node not in returned and first.setdefault(key, node) is not node:
            node.replace_all_uses_with(first[key])
            graph.erase_node(node)


def _base(node: fx.Node) -> fx.Node:
    return _base(node.args[0]) if _is_view(node) else node


def _forward_nodes(graph: fx.Graph) -> list[fx.Node]:
    nodes = [x for x in graph.nodes if not x.name.startswith("tangents")]
    tagged = [n for n, x in enumerate(nodes) if x.meta.get("partitioner_tag") == "is_forward"]
    return nodes[: max(tagged, default=-1) + 1]


def _changed_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Inputs that change in place, such as a running mean. The backward pass cannot read them."""
    changed = [getattr(x, "mutated_input", None) for x in graph.output_node().meta["desc"]]
    return {x for x in graph.find_nodes(op="placeholder") if x.meta["desc"] in changed}


def _worth_recomputing(forward: list[fx.Node], changed: set[fx.Node]) -> list[fx.Node]:
    """Views, and elementwise work that the backward kernels can do on what they load anyway.

    An activation then saves only its input, a log-softmax only the logits, and dropout only a seed.
    """
    wanted, inside = set(), set(forward)
    for node in reversed(forward):
        if any(x not in inside or (_is_view(x) and x in wanted) for x in node.users):
            wanted.add(node)
    # A maximum's gradient looks for the equal element, which must not differ in its last bit.
    tests = forward[0].graph.find_nodes(op="call_function", target=_aten.eq.Tensor)
    exact = {_base(x) for test in tests for x in test.all_input_nodes if _is_float(x)}
    saved = {x for x in wanted if x in exact or not (_is_cheap(x) or _is_view(x))}
    sources: dict[fx.Node, set[fx.Node]] = {}
    for node in forward:
        if node in saved or not (_is_view(node) or _is_cheap(node)):
            continue
        own = {y for x in node.all_input_nodes for y in sources.get(x, {x})}
        if not (own.isdisjoint(changed) or _is_view(node)):
            continue
        if node in wanted and not _is_view(node):
            large = {x for x in own if _numel(x) * _NEGLIGIBLE_SHARE > _numel(node)}
            is_no_larger = all(_bytes(x) <= _bytes(node) for x in large)
            if not (is_no_larger and (len(large) == 1 or large <= saved)):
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
    if not isinstance(node.target, torch._ops.OpOverload) or not _numel(node):
        return False
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        return False
    tensors = [x.meta["val"] for x in node.all_input_nodes if _numel(x)]
    if any(x.device != node.meta["val"].device for x in tensors):
        return False
    is_factory = node.target.namespace == "aten" and not tensors
    return is_factory or node.target in _CHEAP or torch.Tag.pointwise in node.target.tags


def _is_float(node: fx.Node) -> bool:
    return bool(_numel(node) and node.meta["val"].is_floating_point())


def _numel(node: fx.Node) -> int:
    """The number of elements under the size hints, or 0 for what is not a tensor."""
    if not isinstance(example := node.meta.get("val"), torch.Tensor):
        return 0
    lengths = (n if isinstance(n, int) else n.node.hint or _UNKNOWN_LENGTH for n in example.shape)
    return max(1, int(math.prod(lengths)))


def _bytes(node: fx.Node) -> int:
    return int(_numel(node) * node.meta["val"].element_size())
