"""Runs an ATen graph: compiled segments, and between them the operators left to PyTorch."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from preheat import dims
from preheat.compiler.frontend import aten
from preheat.compiler.frontend.aten.graph import (
    CONSTANT,
    AtenGraph,
    Named,
    Operation,
    Ref,
    mapped,
    references,
)
from preheat.engine.straight_line import Function, Statement, straight_line, timed
from preheat.training import memory_pool, operators
from preheat.training.arrays import to_array, to_tensor
from preheat.training.fx_reader import ATTRIBUTE
from preheat.training.names import Names
from preheat.training.segments import SegmentRunner
from preheat.training.settings import CompileFailure, Settings, compiling

_MOST_SHAPES = 128
_TIMED_CALLS = 4
"""The first calls are timed, and `explain` reports the last of those."""


class Executable:
    """It compiles at its first call. With `in_pytorch`, nothing is compiled.

    The first `results` outputs go to the model's caller, who may keep them. Autograd gets the rest.
    """

    def __init__(
        self,
        graph: AtenGraph,
        names: Names,
        settings: Settings,
        *,
        results: int = 0,
        in_pytorch: bool = False,
    ) -> None:
        self.graph, self._names, self._settings = graph, names, settings
        self._results, self._in_pytorch = results, in_pytorch
        self._marks: list[tuple[Any, Any]] = []
        self._calls = 0
        self._bound = functools.lru_cache(_MOST_SHAPES)(self._bind)
        devices = (kind.device for kind in graph.types if kind and kind.device != "cpu")
        self._gpu = next(devices, None)

    @functools.cached_property
    def stages(self) -> Sequence[SegmentRunner | Operation]:
        if self._in_pytorch:
            return self.graph.operations
        stages = aten.cut(self.graph, deterministic=torch.are_deterministic_algorithms_enabled())
        for stage in stages:
            if isinstance(stage, Operation) and _is_ours(stage):
                raise CompileFailure(f"{stage.operator} is used in a way that has no lowering.")
        symbols, returned = tuple(self.graph.symbols), self._returned
        return [
            x if isinstance(x, Operation) else SegmentRunner(x, symbols, self._settings, returned)
            for x in stages
        ]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties `inputs`, so that each can be freed after its last use."""
        lengths = tuple(
            inputs[position] if axis is None else inputs[position].shape[axis]
            for position, axis in self.graph.symbols.values()
        )
        functions, constants = self._bound(lengths)
        marks: list[tuple[Any, Any]] = []
        self._calls += 1
        if self._calls <= _TIMED_CALLS and not self._is_capturing():
            functions = [timed(x, self._mark, lambda *pair: marks.append(pair)) for x in functions]
        with torch.no_grad(), torch._C._DisableAutocast():
            # A search may fail halfway, and the caller then needs the inputs again.
            outputs = self._run(functions, inputs[:] if self._settings.tune else inputs)
        self._marks = marks or self._marks
        for position, constant in constants:
            outputs[position] = constant
        return outputs

    def timings(self) -> list[tuple[SegmentRunner | Operation, float]]:
        """Each stage with its seconds, once a call has been timed."""
        if not self._marks:
            return []
        if self._gpu is None:
            seconds = [stop - start for start, stop in self._marks]
        else:
            self._marks[-1][1].synchronize()
            seconds = [start.elapsed_time(stop) / 1e3 for start, stop in self._marks]
        return list(zip(self.stages, seconds, strict=True))

    def _mark(self) -> Any:
        """The time, or on a GPU an event, which does not make it wait."""
        if self._gpu is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def _is_capturing(self) -> bool:
        return self._gpu is not None and torch.cuda.is_current_stream_capturing()

    @functools.cached_property
    def _run(self) -> Callable[[Sequence[Function], list[Any]], list[Any]]:
        statements = list(map(_statement, self.stages))
        outputs = [x.number if type(x) is Ref else None for x in self.graph.outputs]
        return straight_line(range(self.graph.inputs), statements, outputs, {})

    @functools.cached_property
    def _returned(self) -> set[int]:
        """The results, and the values that they are views of."""
        returned = set(references(self.graph.outputs[: self._results]))
        for operation in reversed(self.graph.operations):
            if not returned.isdisjoint(operation.results) and aten.is_view(operation):
                returned.update(operation.reads)
        return returned

    def _bind(self, lengths: tuple[int, ...]) -> tuple[list[Function], list[tuple[int, Any]]]:
        """A function for each stage, and the outputs that no stage gives, with their positions."""
        sizes = dict(zip(self.graph.symbols, lengths, strict=True))
        with compiling():
            functions = [
                self._operation(x, sizes) if isinstance(x, Operation) else x.at(sizes)
                for x in self.stages
            ]
        outputs = enumerate(self._resolved(self.graph.outputs, sizes))
        return functions, [(n, x) for n, x in outputs if type(x) is not Ref and x is not None]

    def _resolved(self, argument: Any, sizes: Mapping[str, int]) -> Any:
        def resolve(x: Any) -> Any:
            return self._names.find(x.name) if isinstance(x, Named) else dims.evaluate(x, sizes)

        return mapped(resolve, argument)

    def _operation(self, operation: Operation, sizes: Mapping[str, int]) -> Function:
        """A function of the values that the operation reads."""
        if _is_ours(operation):
            return functools.partial(self._in_numpy, operation, sizes)
        arguments = self._resolved(operation.arguments, sizes)
        keywords = {name: self._resolved(x, sizes) for name, x in operation.keywords.items()}
        function, rest = self._function(operation), arguments[1:]
        if self._draws_seeds(operation, sizes):
            device = torch.device(self.graph.tensor(operation.results[0]).device)
            draw = functools.partial(function, *arguments, **keywords)
            return functools.partial(memory_pool.allocate, device, draw)
        others = [*references((rest, *keywords.values()))]
        if arguments and type(arguments[0]) is Ref and not others:
            # Most are views of one tensor, which are quicker than a walk through their arguments.
            return lambda x: function(x, *rest, **keywords)
        positions = {number: n for n, number in enumerate(operation.reads)}

        def run(*operands: Any) -> Any:
            def read(x: Any) -> Any:
                return operands[positions[x.number]] if type(x) is Ref else x

            options = {name: mapped(read, x) for name, x in keywords.items()}
            return function(*mapped(read, arguments), **options)

        return run

    def _draws_seeds(self, operation: Operation, sizes: Mapping[str, int]) -> bool:
        """Every kernel with dropout reads them, so they too belong in the pool."""
        if operation.operator != "aten.randint.low" or operation.reads:
            return False
        kind = self.graph.types[number := operation.results[0]]
        if kind is None or number in self._returned:
            return False
        return bool(dims.evaluate(kind.span, sizes) * kind.dtype.itemsize <= memory_pool.MOST_BYTES)

    def _function(self, operation: Operation) -> Callable[..., Any]:
        if operation.operator == CONSTANT:
            made = to_tensor(operation.arguments[0], self.graph.tensor(operation.results[0]).device)
            return lambda _: made
        if operation.operator == ATTRIBUTE:
            return lambda thing: thing
        function: Callable[..., Any] = self._names.find(operation.operator)
        if function is torch.ops.aten._unsafe_view.default:
            # Its source may be saved, so a change to either has to be seen in both.
            return lambda x, shape: x.view(shape).detach()
        return function

    def _in_numpy(
        self, operation: Operation, sizes: Mapping[str, int], *operands: Any
    ) -> list[Any]:
        results = dict.fromkeys(operation.results)
        arrays = aten.evaluate(self.graph, operation, [*map(to_array, operands)], sizes)
        for n, array in arrays.items():
            kind = self.graph.tensor(n)
            strides = [dims.evaluate(stride, sizes) for stride in kind.strides]
            given = to_tensor(array, kind.device)
            results[n] = given.new_empty_strided(given.shape, strides).copy_(given)
        return list(results.values())


def _statement(stage: SegmentRunner | Operation) -> Statement:
    if isinstance(stage, SegmentRunner):
        return Statement(stage.segment.reads, stage.segment.results)
    return Statement(stage.reads, stage.results, stage.gives_several or _is_ours(stage))


def _is_ours(operation: Operation) -> bool:
    return operation.operator.startswith(f"{operators.NAMESPACE}.")
