"""One graph of Dynamo's, as a function that autograd can differentiate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import fx

from preheat.cache import Store
from preheat.compiler.frontend import aten
from preheat.plan import AtenGraph, Ref
from preheat.training import intermediates, operators, tracing
from preheat.training.executable import Executable
from preheat.training.names import Names
from preheat.training.settings import CompileFailure, Settings, compiling
from preheat.training.stored_traces import StoredTraces
from preheat.training.tracing import Traces, Wrapped

_TANGENTS = "preheat.tangents"
"""In an autograd node's metadata: which inputs of the backward trace are absent, and present."""


class CompiledGraph:
    """After any failure to compile, Dynamo's own graph runs in its place."""

    def __init__(self, captured: fx.GraphModule, settings: Settings) -> None:
        operators.remove_noop_dropout(captured)
        self._captured, self._settings = captured, settings
        self._names = Names()
        self._intermediates = intermediates.find(captured)
        self._run: Callable[..., Any] = captured
        self.forward: Executable | None = None
        self.backward: Executable | None = None
        """The one that ran last."""

    def trace(self, examples: Sequence[Any]) -> None:
        with compiling():
            stored = StoredTraces(self._captured, examples, Store.open())
            traced: Traces | Wrapped | None = stored.find()
            if traced is None:
                traced = tracing.trace(self._captured, examples, self._names, self._runner_for)
                if isinstance(traced, Traces) and not self._names.numbered:
                    stored.add(traced)
        if isinstance(traced, Traces):
            self._run = self._function_of(traced)
        else:
            self._run = functools.partial(_run_wrapped, traced)

    def __call__(self, *inputs: Any) -> Any:
        try:
            results = self._run(*inputs)
        except CompileFailure as failure:
            self._give_up(failure)
        else:
            intermediates.refuse_hooks(results, self._intermediates)
            return results
        return self._captured(*inputs)

    def _give_up(self, failure: CompileFailure) -> None:
        self._settings.fall_back(failure)
        self._run, self.forward, self.backward = self._captured, None, None

    def _runner_for(self, trace: AtenGraph) -> Callable[[list[Any]], list[Any]]:
        """The forward trace comes first."""
        if self.forward is None:
            self.forward = Executable(trace, self._names, self._settings)
            return self.forward

        @functools.cache
        def backward_for(absent: tuple[int, ...], present: tuple[int, ...]) -> Executable:
            pruned = aten.without_gradients(trace, absent, present) if absent else trace
            return Executable(pruned, self._names, self._settings)

        def backward(inputs: list[Any]) -> list[Any]:
            node = torch._C._current_autograd_node()
            absent, present = node.metadata.get(_TANGENTS, ((), ()))
            return self._run_backward(backward_for(absent, present), inputs)

        return backward

    def _run_backward(self, executable: Executable, inputs: list[Any]) -> list[Any]:
        try:
            self.backward = executable
            return executable(inputs)
        except CompileFailure as failure:
            self._give_up(failure)
        # The forward pass has run, so this one step has to end with the same dropout masks.
        return Executable(executable.trace, self._names, self._settings, in_pytorch=True)(inputs)

    def _function_of(self, traces: Traces) -> Callable[..., Any]:
        forward = self.forward = Executable(traces.forward, self._names, self._settings)
        count, whole = len(traces.differentiable), traces.backward
        free_axes = [_free_axes(traces.forward, x) for x in traces.forward.outputs[:count]]
        passes = whole and self._passes(forward, whole, traces.differentiable)

        def run(*inputs: Any) -> Sequence[Any]:
            results = _Step.apply(passes, *inputs) if passes else [*map(_own, forward([*inputs]))]
            # So that a graph which comes after a break has free sizes too.
            for result, axes in zip(results, free_axes, strict=True):
                if axes:
                    torch._dynamo.maybe_mark_dynamic(result, axes)
            return results

        return run

    def _passes(
        self, forward: Executable, whole: AtenGraph, differentiable: Sequence[bool]
    ) -> _Passes:
        numbers = range(whole.inputs - sum(differentiable), whole.inputs)

        @functools.cache
        def backward_for(present: tuple[bool, ...]) -> Executable:
            given = set(compress(numbers, present))
            trace = aten.without_gradients(whole, set(numbers) - given, given)
            return Executable(trace, self._names, self._settings)

        def backward(inputs: list[Any], present: tuple[bool, ...]) -> list[Any]:
            return self._run_backward(backward_for(present), inputs)

        return _Passes(forward, backward, differentiable, [not whole.types[n] for n in numbers])


def _run_wrapped(wrapped: Wrapped, *inputs: Any) -> Any:
    """AOTAutograd turns an absent gradient into zeros, so a pre-hook has to note which arrive."""
    first = torch.autograd._get_sequence_nr()
    results = wrapped.run(*inputs)
    if wrapped.gradients and (node := _function_behind([*results, *inputs], first)):
        node.register_prehook(functools.partial(_note_tangents, wrapped.gradients, node.metadata))
    return results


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


def _note_tangents(gradients: dict[int, int], notes: dict[str, Any], grads: Sequence[Any]) -> None:
    absent = tuple(n for n, output in gradients.items() if grads[output] is None)
    notes[_TANGENTS] = absent, tuple(n for n in gradients if n not in absent)


@dataclass(frozen=True)
class _Passes:
    forward: Executable
    backward: Callable[[list[Any], tuple[bool, ...]], list[Any]]
    """Also takes which gradients have arrived."""
    differentiable: Sequence[bool]
    """For each result."""
    untyped: Sequence[bool]
    """For each gradient: whether only PyTorch can make zeros like it, as of complex numbers."""


class _Step(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *inputs: Any) -> tuple[Any, ...]:
        outputs, differentiable = passes.forward([*inputs]), passes.differentiable
        count = len(differentiable)
        results, saved = [*map(_own, outputs[:count])], outputs[count:]
        ctx.save_for_backward(*(x for x in saved if isinstance(x, torch.Tensor)))
        ctx.numbers = [x for x in saved if not isinstance(x, torch.Tensor)]
        ctx.passes = passes
        ctx.blanks = [
            x.new_zeros(()).expand(x.shape) if is_untyped else None
            for x, is_untyped in zip(compress(results, differentiable), passes.untyped, strict=True)
        ]
        ctx.set_materialize_grads(False)
        constant = (x for x, has_grad in zip(results, differentiable, strict=True) if not has_grad)
        ctx.mark_non_differentiable(*(x for x in constant if isinstance(x, torch.Tensor)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "preheat cannot differentiate a gradient (create_graph=True). Call the original "
                "model, `model.module`, for this loss."
            )
        given = [*compress(grads, ctx.passes.differentiable)]
        inputs = [*ctx.numbers, *ctx.saved_tensors, *map(_dense, given, ctx.blanks)]
        ctx.maybe_clear_saved_tensors()
        return None, *ctx.passes.backward(inputs, tuple(x is not None for x in given))


def _dense(grad: torch.Tensor | None, blank: torch.Tensor | None) -> torch.Tensor | None:
    if grad is not None:
        return grad.to_dense()
    return None if blank is None else blank.contiguous()


def _own(result: Any) -> Any:
    """Autograd would forbid changing a view that was made inside a function."""
    return result.detach() if isinstance(result, torch.Tensor) and result._is_view() else result


def _free_axes(trace: AtenGraph, output: object) -> list[int]:
    kind = trace.types[output.number] if isinstance(output, Ref) else None
    return [axis for axis, n in enumerate(kind.shape) if not isinstance(n, int)] if kind else []
