"""Runs a script: one pass down a list of stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from preheat import errors
from preheat.dtypes import DType
from preheat.engine.control import Driven
from preheat.engine.opening import OpenModel
from preheat.engine.stages import LoadedCall, LoadedSegment, LoadedStage, Start, Values, run_watched
from preheat.host import OPERATORS
from preheat.plan import Declaration, HostCall, Script, Segment, Stage
from preheat.runtime.watch import WATCH


class LoadedScript:
    def __init__(self, script: Script, model: OpenModel, start: Start) -> None:
        self.graph = LoadedGraph(script.stages, script.outputs, model, start)
        self._constants, self._outputs = dict(script.constants), script.outputs
        declared = {x.name: x for x in model.interface.outputs}
        fresh = {name for stage in script.stages if _is_fresh(stage) for name in stage.outputs}
        self._borrowed = [
            (position, declared.get(name))
            for position, name in enumerate(script.outputs)
            if name not in fresh or script.outputs.index(name) < position
        ]
        """The outputs that may share memory with a feed, a constant or another output."""

    def start_early(self) -> None:
        for stage in self.graph.stages:
            if isinstance(stage, LoadedSegment):
                stage.start_early()

    def run(self, feeds: Mapping[str, Any], _sizes: Mapping[str, int]) -> list[Any]:
        outputs = self.graph.run({**self._constants, **feeds})
        for position, declared in self._borrowed:
            outputs[position] = _copy(outputs[position], declared)
        return outputs


class LoadedGraph:
    """The model's own stages, or those of a body."""

    def __init__(
        self, stages: Sequence[Stage], outputs: Sequence[str], model: OpenModel, start: Start
    ) -> None:
        self.stages = [_load(stage, model, start) for stage in stages]
        self._outputs = outputs
        self._steps = list(zip(self.stages, _last_reads(stages, outputs), strict=True))

    def run(self, values: Values) -> list[Any]:
        watch = WATCH.get()
        for stage, spent in self._steps:
            if watch is None:
                stage.run(values)
            else:
                run_watched(stage, values, watch)
            for name in spent:
                del values[name]
        return list(map(values.__getitem__, self._outputs))


def _load(stage: Stage, model: OpenModel, start: Start) -> LoadedStage:
    if isinstance(stage, Segment):
        return LoadedSegment(stage, model, start)
    if not stage.bodies:
        return LoadedCall(stage, model)
    bodies = {
        name: LoadedGraph(x.stages, x.outputs, model, start) for name, x in stage.bodies.items()
    }
    return Driven(stage, bodies, model)


def _last_reads(stages: Sequence[Stage], outputs: Sequence[str]) -> list[list[str]]:
    """For each stage, the values made here that can be freed after it."""
    made = {name for stage in stages for name in stage.outputs if name}.difference(outputs)
    spent = []
    for stage in reversed(stages):
        bodies = stage.bodies.values() if isinstance(stage, HostCall) else ()
        read = made & {*stage.inputs, *(name for body in bodies for name in body.captures)}
        spent.append(list(read))
        made -= read
    return spent[::-1]


def _is_fresh(stage: Stage) -> bool:
    return isinstance(stage, Segment) or not (stage.bodies or OPERATORS[stage.operator].shares)


def _copy(value: Any, declared: Declaration | None) -> Any:
    if isinstance(value, list):
        return [_copy(item, declared) for item in value]
    if not isinstance(value, np.ndarray):
        return value and dict(value)
    if declared and value.dtype != declared.dtype.numpy:
        raise errors.InvalidGraph(
            f"The output {declared.name!r} is declared {declared.dtype}, but is {DType.of(value)}."
        )
    return value.copy()
