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

_SHARDING_LIBRARIES = ("torch.distributed.", "deepspeed.")
"""They hook every result, to learn that the backward pass has begun."""


def find(captured: fx.GraphModule) -> dict[int, list[int]]:
    """The position of each such result, with those of the results that depend on it."""
    results = captured.graph.output_node().args[0]
    examples: list[Any] = [getattr(x, "meta", {}).get("example_value") for x in results]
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
    """Have the backward pass raise an error where a hook would get only part of a gradient."""
    by_node: dict[Any, list[_Intermediate]] = {}
    for position, later in dependents.items():
        if (node := (result := results[position]).grad_fn) is not None:
            outputs = [results[n].output_nr for n in later if results[n].grad_fn is node]
            by_node.setdefault(node, []).append(_Intermediate(result, outputs))
    for node, intermediates in by_node.items():
        node.register_prehook(functools.partial(_check, intermediates))


class _Intermediate:
    """Holds a result's hooks, which outlive it, but not the result, whose memory may be freed."""

    def __init__(self, result: torch.Tensor, dependents: Sequence[int]) -> None:
        self.dependents = dependents
        """The outputs of the autograd node that are computed from this one."""
        result.register_hook(lambda _: None).remove()  # The first hook makes the table.
        self._result, self._hooks = weakref.ref(result), result._backward_hooks

    def is_observed(self) -> bool:
        if (result := self._result()) is not None and result.retains_grad:
            return True
        functions = (getattr(hook, "func", hook) for hook in self._hooks.values())
        modules = (getattr(function, "__module__", None) or "" for function in functions)
        return not all(name.startswith(_SHARDING_LIBRARIES) for name in modules)


def _check(intermediates: Sequence[_Intermediate], grads: Sequence[Any]) -> None:
    for each in intermediates:
        if each.is_observed() and any(grads[n] is not None for n in each.dependents):
            raise RuntimeError(
                "preheat cannot give a hook or retain_grad() the gradient of a tensor that the "
                "model both returns and goes on to use. Register it in a forward hook of the "
                "submodule that makes the tensor, or call the original model, `model.module`."
            )
