"""The back end that Dynamo calls with each graph that it captures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis

from preheat.errors import InvalidArgument
from preheat.training.compiled_graph import CompiledGraph
from preheat.training.guards import guard_modules
from preheat.training.settings import CompileFailure, Settings

_OPTIONS = ("strict", "tune")


class DynamoBackend:
    """Compiles the graphs of one model, and keeps them for `explain`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.graphs: list[CompiledGraph] = []

    def __call__(self, captured: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        guard_modules(captured)
        graph = CompiledGraph(captured, self.settings)
        try:
            graph.trace(examples)
        except CompileFailure as failure:
            if isinstance(failure.__cause__, RestartAnalysis):  # Dynamo wants to trace again.
                raise failure.__cause__ from None
            graph.fall_back(failure)
        else:
            self.graphs.append(graph)
        return torch.compiler.disable(graph.__call__)  # type: ignore[no-any-return]


def preheat(
    captured: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, bool] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="preheat")` finds, through an entry point."""
    chosen = {"tune": (mode or "").startswith("max-autotune"), **(options or {})}
    if unknown := sorted(chosen.keys() - _OPTIONS):
        raise InvalidArgument(f"preheat has no option {unknown[0]!r}. It has {_OPTIONS}.")
    settings = Settings(chosen.get("strict", False), chosen["tune"])
    return DynamoBackend(settings)(captured, examples)
