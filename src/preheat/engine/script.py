"""A script as a variant: from a call's feeds to outputs that belong to the caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from preheat import errors
from preheat.dtypes import DType
from preheat.engine.feeds import as_strings
from preheat.engine.graphs import LoadedGraph
from preheat.engine.opening import OpenModel
from preheat.engine.stages import LoadedSegment, Start
from preheat.host import OPERATORS
from preheat.plan import Declaration, PartitionedModel, Segment

_RENAMERS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class LoadedScript:
    def __init__(self, script: PartitionedModel, model: OpenModel, start: Start) -> None:
        self._inputs = inputs = tuple(script.signature.ranks)
        self.graph = LoadedGraph(
            inputs, script.stages, script.outputs, script.constants, model, start
        )
        self._strings = [
            (inputs.index(x.name), x.name)
            for x in model.interface.all_inputs
            if x.name in inputs and x.dtype is DType.STRING and not x.containers
        ]
        """The type of such an array does not tell what it holds, so each call must look."""
        declared = {x.name: x for x in model.interface.outputs}
        self._borrowed = [(n, declared.get(script.outputs[n])) for n in _borrowed(script)]

    def start_early(self) -> None:
        for stage in self.graph.stages:
            if isinstance(stage, LoadedSegment):
                stage.start_early()

    def run(self, feeds: Mapping[str, Any], _sizes: Mapping[str, int]) -> list[Any]:
        inputs = [*map(feeds.__getitem__, self._inputs)]
        for position, name in self._strings:
            inputs[position] = as_strings(name, inputs[position])
        outputs = self.graph.run(*inputs)
        for position, declared in self._borrowed:
            outputs[position] = _copy(outputs[position], declared)
        return outputs


def _borrowed(script: PartitionedModel) -> list[int]:
    """The outputs that may share memory with a feed, a constant or another output."""
    owners: dict[str, str] = {}
    for stage in script.stages:
        if isinstance(stage, Segment) or not (stage.bodies or OPERATORS[stage.operator].shares):
            owners.update(zip(stage.outputs, stage.outputs, strict=True))
        elif stage.operator in _RENAMERS and stage.inputs[0] in owners:
            owners[stage.outputs[0]] = owners[stage.inputs[0]]
    unclaimed, positions = set(owners.values()), []
    for position, name in enumerate(script.outputs):
        if owners.get(name) in unclaimed:
            unclaimed.remove(owners[name])
        else:
            positions.append(position)
    return positions


def _copy(value: Any, declared: Declaration | None) -> Any:
    if isinstance(value, list):
        return [_copy(item, declared) for item in value]
    if not isinstance(value, np.ndarray):
        return None if value is None else dict(value)
    if declared and value.dtype != declared.dtype.numpy:
        raise errors.InvalidGraph(
            f"The output {declared.name!r} is declared {declared.dtype}, but is {DType.of(value)}."
        )
    return value.copy()
