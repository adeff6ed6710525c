"""Caches AOTAutograd's graphs on disk, since tracing takes longer than the rest of a start."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from preheat.cache import Store, digest, encode, own_digest, recall
from preheat.training.results import GraphResult
from preheat.training.tracing import AotGraphs, is_plain_value

_PYTORCH_MODULES = re.compile(r"(torch|_operator|operator|math|builtins)(\.|$)")
_PYTORCH_NAMESPACES = ("aten", "prims")
_MOST_VARIANTS = 8


class _Uncacheable(Exception):
    """The graph's meaning may change while its code, which is the key, stays the same."""


class AotCache:
    """The entry for one of Dynamo's graphs. It replays the shape guards that tracing added."""

    def __init__(self, captured: fx.GraphModule, examples: Sequence[Any], store: Store) -> None:
        inputs = captured.graph.find_nodes(op="placeholder")
        symbolic = [x.meta.get("example_value", y) for x, y in zip(inputs, examples, strict=True)]
        self._store = store
        self._symbols = [x for x in symbolic if isinstance(x, torch.SymInt)]
        self._shapes = torch._guards.TracingContext.get().fake_mode.shape_env
        try:
            facts = (*_modes(), *_code(captured), *map(self._describe, symbolic))
            self._key: str | None = digest(own_digest(), *map(str, facts))
        except _Uncacheable:
            self._key = None

    def find(self) -> AotGraphs | None:
        hints = [symbol.node.hint for symbol in self._symbols]
        for guards, stored in self._listed():
            if self._shapes.evaluate_guards_expression(guards, hints):
                self._shapes.evaluate_guards_expression(guards, self._symbols)
                *graphs, levels = stored
                return AotGraphs._make(
                    [*graphs, tuple((*map(GraphResult._make, x),) for x in levels)]
                )
        return None

    def add(self, graphs: AotGraphs) -> None:
        if self._key:
            known = self._shapes.get_pruned_guards(self._symbols)
            guards = self._shapes.produce_guards_expression(self._symbols, guards=known)
            listed = [(guards or "True", tuple(graphs)), *self._listed()]
            self._store.put("plans", self._key, encode(listed[:_MOST_VARIANTS]))

    def _listed(self) -> Sequence[tuple[str, Any]]:
        return (self._key and recall(self._store, "plans", self._key)) or ()

    def _describe(self, example: Any) -> object:
        if not is_plain_value(example):
            raise _Uncacheable
        if not isinstance(example, torch.Tensor):
            numbers, facts = [example], None
        elif example.layout is torch.strided and not (example.is_neg() or example.is_conj()):
            numbers = [*example.shape, *example.stride(), example.storage_offset()]
            facts = example.dtype, example.device, example.requires_grad
        else:
            raise _Uncacheable
        # Guards can be replayed only on symbols that are inputs, and have a value.
        given = {x.node.expr for x in self._symbols if x.node.hint is not None}
        if any(isinstance(n, torch.SymInt) and n.node.expr.free_symbols - given for n in numbers):
            raise _Uncacheable
        return numbers, facts


def _modes() -> Iterator[object]:
    yield torch.__version__, torch.version.git_version, torch.get_default_dtype()
    yield torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    yield torch.are_deterministic_algorithms_enabled(), torch.get_default_device()
    yield torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    for device in ("cpu", "cuda"):
        yield torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _code(captured: fx.GraphModule) -> Iterator[str]:
    for name, module in captured.named_modules():
        if not isinstance(module, fx.GraphModule):
            raise _Uncacheable
        yield from (name, module.code)
        for node in module.graph.nodes:
            is_graph = node.op == "get_attr" and node.target in dict(module.named_children())
            if node.op == "get_attr" and not is_graph:
                raise _Uncacheable
            if node.op == "call_function" and not _is_pytorchs(node.target):
                raise _Uncacheable


def _is_pytorchs(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(function).partition(".")[0] in _PYTORCH_NAMESPACES
    if "triton" in getattr(function, "__name__", ""):  # The kernel's source is not in the graph.
        return False
    return bool(_PYTORCH_MODULES.match(getattr(function, "__module__", None) or ""))
