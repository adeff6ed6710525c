"""Results that other results of the same graph are computed from, as a loss is from logits.

To autograd they are all outputs of one node. So the gradient that flows from one to another never
leaves the kernels, and a hook or `retain_grad` on the earlier one would miss it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx


def find(captured: fx.GraphModule) -> dict[int, list[int]]:
    """The position of each such result, with those of the results that depend on it."""
    examples = (
        getattr(x, "meta", {}).get("example_value") for x in captured.graph.output_node().args[0]
    )
    edges = {
        (x.grad_fn, x.output_nr): position
        for position, x in enumerate(examples)
        if getattr(x, "grad_fn", None) is not None
    }
    dependents: dict[int, list[int]] = {}
    for (node, _), position in edges.items():
        for edge in _edges_behind(node) & edges.keys():
            dependents.setdefault(edges[edge], []).append(position)
    return dependents


def _edges_behind(node: Any) -> set[tuple[Any, int]]:
    found, pending = set(), [node]
    while pending:
        for edge in pending.pop().next_functions:
            if edge[0] is not None and edge not in found:
                found.add(edge)
                pending.append(edge[0])
    return found


def refuse_hooks(results: Sequence[Any], dependents: Mapping[int, Sequence[int]]) -> None:
    """Have the backward pass raise an error where it would withhold a gradient that is watched."""
    watched: dict[Any, list[tuple[weakref.ref[torch.Tensor], list[int]]]] = {}
    for position, later in dependents.items():
        if (node := (result := results[position]).grad_fn) is not None:
            slots = [results[n].output_nr for n in later if results[n].grad_fn is node]
            watched.setdefault(node, []).append((weakref.ref(result), slots))
    for node, entries in watched.items():
        node.register_prehook(functools.partial(_check, entries))


def _check(
    entries: Sequence[tuple[weakref.ref[torch.Tensor], Sequence[int]]], grads: Sequence[Any]
) -> None:
    for reference, slots in entries:
        result = reference()
        if result is not None and _is_watched(result) and any(grads[n] is not None for n in slots):
            raise RuntimeError(
                "preheat cannot give a hook or retain_grad() the gradient of a tensor that the "
                "model both hands out and goes on to use. Register it in a forward hook of the "
                "submodule that makes the tensor, or call the original model, `model.module`."
            )


def _is_watched(result: torch.Tensor) -> bool:
    """FSDP hooks every result, but only to learn that the backward pass has begun."""
    hooks = (getattr(hook, "func", hook) for hook in (result._backward_hooks or {}).values())
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return result.retains_grad or any(not name.startswith("torch.distributed.") for name in modules)
