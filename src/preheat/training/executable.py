"""Runs a trace: preheat's parts, and between them the operators that stay with PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from preheat import dims
from preheat.compiler.frontend import aten
from preheat.plan import AtenGraph, Named, Operation, Ref
from preheat.plan.aten_graph import CONSTANT, mapped, references
from preheat.training import operators
from preheat.training.arrays import to_array, to_tensor
from preheat.training.importing import ITSELF
from preheat.training.names import Names
from preheat.training.parts import LoadedPart
from preheat.training.settings import CompileFailure, Settings, compiling
from preheat.training.stopwatch import Stopwatch

Step: TypeAlias = Callable[[list[Any]], None]
_MOST_SHAPES = 128
_TIMED_CALLS = 4
"""The last of them is what `explain` reports."""


class Executable:
    """It compiles at its first call. With `in_pytorch`, nothing is compiled."""

    def __init__(
        self, trace: AtenGraph, names: Names, settings: Settings, *, in_pytorch: bool = False
    ) -> None:
        self.trace, self._names, self._settings = trace, names, settings
        self._in_pytorch = in_pytorch
        self.stopwatch: Stopwatch | None = None
        self._calls = 0
        self._bound = functools.lru_cache(_MOST_SHAPES)(self._bind)
        devices = (kind.device for kind in trace.types if kind and kind.device != "cpu")
        self._gpu = next(devices, None)

    @functools.cached_property
    def stages(self) -> Sequence[LoadedPart | Operation]:
        if self._in_pytorch:
            return self.trace.operations
        stages = aten.cut(self.trace, deterministic=torch.are_deterministic_algorithms_enabled())
        for stage in stages:
            if isinstance(stage, Operation) and _is_ours(stage):
                raise CompileFailure(f"{stage.operator} is used in a way that has no lowering.")
        return [x if isinstance(x, Operation) else LoadedPart(x, self._settings) for x in stages]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties `inputs`, so that each can be freed after its last use."""
        lengths = tuple(
            inputs[position] if axis is None else inputs[position].shape[axis]
            for position, axis in self.trace.symbols.values()
        )
        steps, outputs = self._bound(lengths)
        values = inputs + [None] * (len(self.trace.types) - len(inputs))
        if not self._settings.tune:  # A search may fail halfway, and its caller start again.
            inputs.clear()
        stopwatch = self._start_stopwatch()
        with torch.no_grad(), torch._C._DisableAutocast():
            for step, spent in steps:
                step(values)
                for number in spent:
                    values[number] = None
                if stopwatch:
                    stopwatch.mark()
        self.stopwatch = stopwatch or self.stopwatch
        return [values[x.number] if type(x) is Ref else x for x in outputs]

    def _start_stopwatch(self) -> Stopwatch | None:
        self._calls += 1
        if self._calls > _TIMED_CALLS or (self._gpu and torch.cuda.is_current_stream_capturing()):
            return None
        return Stopwatch(self._gpu)

    def _bind(self, lengths: tuple[int, ...]) -> tuple[list[tuple[Step, set[int]]], Sequence[Any]]:
        sizes = dict(zip(self.trace.symbols, lengths, strict=True))
        with compiling():
            steps = [
                self._operation(x, sizes) if isinstance(x, Operation) else x.at(sizes)
                for x in self.stages
            ]
        outputs = self._resolved(self.trace.outputs, sizes)
        return list(zip(steps, self._last_reads, strict=True)), outputs

    @functools.cached_property
    def _last_reads(self) -> list[set[int]]:
        later, spent = set(references(self.trace.outputs)), []
        for stage in reversed(self.stages):
            own = stage if isinstance(stage, Operation) else stage.part
            spent.append({*own.reads, *own.results} - later)
            later |= spent[-1]
        return spent[::-1]

    def _resolved(self, argument: Any, sizes: Mapping[str, int]) -> Any:
        def resolve(x: Any) -> Any:
            return self._names.find(x.name) if isinstance(x, Named) else dims.evaluate(x, sizes)

        return mapped(resolve, argument)

    def _operation(self, operation: Operation, sizes: Mapping[str, int]) -> Step:
        if _is_ours(operation):
            return functools.partial(self._in_numpy, operation, sizes)
        arguments = self._resolved(operation.arguments, sizes)
        keywords = {name: self._resolved(x, sizes) for name, x in operation.keywords.items()}
        function = self._function(operation)

        def step(values: list[Any]) -> None:
            def read(x: Any) -> Any:
                return values[x.number] if type(x) is Ref else x

            options = {name: mapped(read, x) for name, x in keywords.items()}
            given = function(*mapped(read, arguments), **options)
            listed = given if operation.gives_several else [given]
            for number, value in zip(operation.results, listed, strict=False):
                values[number] = value

        return step

    def _function(self, operation: Operation) -> Callable[..., Any]:
        if operation.operator == CONSTANT:
            made = to_tensor(operation.arguments[0], self.trace.tensor(operation.results[0]).device)
            return lambda _: made
        if operation.operator == ITSELF:
            return lambda thing: thing
        function: Callable[..., Any] = self._names.find(operation.operator)
        if function is torch.ops.aten._unsafe_view.default:
            # Its source may be saved, so a change to either has to be seen in both.
            return lambda x, shape: x.view(shape).detach()
        return function

    def _in_numpy(self, operation: Operation, sizes: Mapping[str, int], values: list[Any]) -> None:
        operands = [to_array(values[number]) for number in operation.reads]
        for number, array in aten.evaluate(self.trace, operation, operands, sizes).items():
            kind = self.trace.tensor(number)
            strides = [dims.evaluate(n, sizes) for n in kind.strides]
            given = to_tensor(array, kind.device)
            values[number] = given.new_empty_strided(given.shape, strides).copy_(given)


def _is_ours(operation: Operation) -> bool:
    return operation.operator.startswith(f"{operators.NAMESPACE}.")
