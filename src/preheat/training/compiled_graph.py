"""One graph of Dynamo's, as a function that autograd can differentiate."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import fx

from preheat.cache import Store
from preheat.compiler.frontend.aten.graph import AtenGraph, Ref
from preheat.training import operators, tracing
from preheat.training.aot_cache import AotCache
from preheat.training.backward import (
    BackwardGraph,
    ForwardCall,
    Runner,
    refuse_double_backward,
    saved_values,
)
from preheat.training.executable import Executable
from preheat.training.names import Names
from preheat.training.results import hoist_hooks
from preheat.training.settings import CompileFailure, Settings, compiling
from preheat.training.tracing import AotGraphs, WrappedGraphs


class CompiledGraph:
    """A captured graph, compiled. After any failure to compile, PyTorch runs it instead."""

    def __init__(self, captured: fx.GraphModule, settings: Settings) -> None:
        operators.remove_noop_dropout(captured)
        self._register_hooks = hoist_hooks(captured)
        self._captured, self._settings = captured, settings
        self._names = Names()
        self._run: Callable[..., Any] = captured
        self.forward: Executable | None = None
        self.backward: Executable | None = None
        """The backward graph that ran last."""

    def trace(self, examples: Sequence[Any]) -> None:
        with compiling():
            stored = AotCache(self._captured, examples, Store.open())
            traced: AotGraphs | WrappedGraphs | None = stored.find()
            if traced is None:
                traced = tracing.trace(self._captured, examples, self._names, self._runner_for)
                if isinstance(traced, AotGraphs) and not self._names.numbered:
                    stored.add(traced)
        if isinstance(traced, AotGraphs):
            self._run = self._function_of(traced)
        else:
            self._run = self._function_around(traced)

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self._register_hooks(self._run(*inputs))
        except CompileFailure as failure:
            self.fall_back(failure)
        return self._register_hooks(self._captured(*inputs))

    def fall_back(self, failure: CompileFailure) -> None:
        self._settings.fall_back(failure)
        self._run, self.forward, self.backward = self._captured, None, None

    def _runner_for(self, graph: AtenGraph, results: int) -> Runner:
        """What AOTAutograd's wrapper calls. It asks for the forward graph first."""
        if self.forward is None:
            self.forward = Executable(graph, self._names, self._settings, results=results)
            return self.forward
        return _finish_wrapped

    def _load_backward(self, graph: AtenGraph) -> Runner:
        return functools.partial(self._run_backward, Executable(graph, self._names, self._settings))

    def _run_backward(self, executable: Executable, inputs: list[Any]) -> list[Any]:
        try:
            self.backward = executable
            return executable(inputs)
        except CompileFailure as failure:
            self.fall_back(failure)
        # The forward pass has run, so this one step has to end with the same dropout masks.
        return Executable(executable.graph, self._names, self._settings, in_pytorch=True)(inputs)

    def _function_of(self, graphs: AotGraphs) -> Callable[..., Any]:
        differentiable, graph = graphs.differentiable, graphs.backward
        outputs = graphs.forward.outputs[: len(differentiable)]
        forward = Executable(graphs.forward, self._names, self._settings, results=len(outputs))
        self.forward = forward
        dynamic_axes = [_dynamic_axes(graphs.forward, x) for x in outputs]
        if graph:
            tangents = range(graph.inputs - sum(differentiable), graph.inputs)
            backward = BackwardGraph(graph, tangents, self._load_backward)

        def run(*inputs: Any) -> Sequence[Any]:
            if graph:
                call = ForwardCall(backward, graphs.levels)
                results = _apply(forward, differentiable, call, *inputs)
                results = call.link(
                    next(compress(results, differentiable)).grad_fn, results, inputs
                )
            else:
                results = [*map(_as_base, forward([*inputs]))]
            # The graph after a graph break then has dynamic shapes too.
            for result, axes in zip(results, dynamic_axes, strict=True):
                if axes:
                    torch._dynamo.maybe_mark_dynamic(result, axes)
            return results

        return run

    def _function_around(self, wrapped: WrappedGraphs) -> Callable[..., Any]:
        if wrapped.backward is None:
            return wrapped.run
        backward = BackwardGraph(wrapped.backward, wrapped.tangents, self._load_backward)

        def run(*inputs: Any) -> Sequence[Any]:
            first = torch.autograd._get_sequence_nr()
            results, call = wrapped.run(*inputs), ForwardCall(backward, wrapped.levels)
            if node := _function_behind([*results, *inputs], first):
                arrived: list[int] = []
                node.call, node.arrived = call, arrived

                # AOTAutograd turns an absent tangent into zeros, but only after the pre-hooks.
                def note(grads: Sequence[Any]) -> None:
                    arrived[:] = (n for n, x in wrapped.tangents.items() if grads[x] is not None)

                node.register_prehook(note)
            with torch.enable_grad():
                return call.link(node, results, inputs)

        return run


def _finish_wrapped(inputs: list[Any]) -> list[Any]:
    node = torch._C._current_autograd_node()
    call: ForwardCall = node.call
    return call.finish(inputs, {number: inputs[number] for number in node.arrived})


def _function_behind(tensors: Sequence[Any], first: int) -> Any:
    """The wrapper's autograd node, which views and copies made since `first` may hide."""
    pending = [getattr(x, "grad_fn", None) for x in reversed(tensors)]
    while pending:
        node = pending.pop()
        # A leaf's node has the greatest sequence number of all, and nothing behind it.
        if node is not None and node._sequence_nr() >= first:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return node
            pending += (earlier for earlier, _ in node.next_functions)
    return None


class _Graph(torch.autograd.Function):  # type: ignore[misc]
    """The autograd node of a graph that needs no wrapper."""

    @staticmethod
    def forward(
        ctx: Any, forward: Runner, differentiable: Sequence[bool], call: ForwardCall, *inputs: Any
    ) -> tuple[Any, ...]:
        outputs, count = forward([*inputs]), len(differentiable)
        results, saved = [*map(_as_base, outputs[:count])], outputs[count:]
        # The tensors come before the sizes, and are hundreds.
        first_size = bisect.bisect(saved, False, key=lambda x: not isinstance(x, torch.Tensor))
        ctx.save_for_backward(*saved[:first_size])
        ctx.symints = saved[first_size:]
        ctx.call, ctx.differentiable = call, differentiable
        ctx.set_materialize_grads(False)
        constant = (x for x, has_grad in zip(results, differentiable, strict=True) if not has_grad)
        ctx.mark_non_differentiable(*(x for x in constant if isinstance(x, torch.Tensor)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        refuse_double_backward()
        numbers = sorted(ctx.call.backward.tangents)
        tangents = ctx.call.as_traced(numbers, [*compress(grads, ctx.differentiable)])
        saved = saved_values(ctx)
        ctx.maybe_clear_saved_tensors()
        return None, None, None, *ctx.call.finish(saved, tangents)


_apply = super(torch.autograd.Function, _Graph).apply
"""Skips a search of every input for functorch's wrappers, which Dynamo's guards keep out."""


def _as_base(result: Any) -> Any:
    """Detach a view, since autograd forbids changing one that a custom function returns."""
    return result.detach() if isinstance(result, torch.Tensor) and result._is_view() else result


def _dynamic_axes(graph: AtenGraph, output: object) -> list[int]:
    kind = graph.types[output.number] if isinstance(output, Ref) else None
    return [axis for axis, n in enumerate(kind.shape) if not isinstance(n, int)] if kind else []
