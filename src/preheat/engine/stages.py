"""The stages of a script, loaded. Each reads from one table of values, and adds to it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from preheat import errors
from preheat.host import OPERATORS
from preheat.plan import HostCall, Segment
from preheat.runtime.watch import Timing, Watch

if TYPE_CHECKING:
    from preheat.engine.engine import Engine
    from preheat.engine.opening import OpenModel

Values: TypeAlias = dict[str, Any]
Start: TypeAlias = "Callable[[OpenModel], Engine]"


class LoadedStage(Protocol):
    def run(self, values: Values) -> None: ...


class LoadedSegment:
    """Has variants and guards of its own. It starts once the types of its inputs are known."""

    def __init__(self, segment: Segment, model: OpenModel, start: Start) -> None:
        self._inputs, self._outputs = segment.inputs, segment.outputs
        self._segment, self._model, self._start = segment, model, start
        self.engine: Engine | None = None

    def start_early(self) -> None:
        """If it reads only the model's inputs."""
        if self._model.declared.keys() >= set(self._inputs):
            self._started({}).start()

    def run(self, values: Values) -> None:
        feeds = {}
        for name in self._inputs:
            feeds[name] = values[name]
        results = (self.engine or self._started(feeds)).run(feeds)
        values.update(zip(self._outputs, results))  # noqa: B905 - a keyword would slow every call

    def _started(self, feeds: Mapping[str, Any]) -> Engine:
        with self._model.starting:
            self.engine = self.engine or self._start(self._model.part(self._segment, feeds))
            return self.engine


class LoadedCall:
    def __init__(self, call: HostCall, model: OpenModel) -> None:
        self.call, operator = call, OPERATORS[call.operator]
        self._inputs, self._outputs = call.inputs, call.outputs
        try:
            self._function = operator.bind(call.attributes)
        except errors.NotImplemented as feature:  # Another machine may have stored the script.
            raise errors.NotImplemented(f"Not supported: {feature}, in {call}.") from None
        fixed = operator.fixed_axes
        model.note_fixed_axes(call.outputs[0], call.inputs[0] if fixed is None else fixed)

    def run(self, values: Values) -> None:
        try:
            result = self._function(*map(values.get, self._inputs))
        except (ValueError, IndexError, OverflowError, TypeError) as fault:
            raise misfit(self.call, str(fault)) from None
        if type(result) is tuple:
            values.update(pair for pair in zip(self._outputs, result, strict=False) if pair[0])
        else:
            values[self._outputs[0]] = result


def run_watched(stage: LoadedStage, values: Values, watch: Watch) -> None:
    watch.check()
    start = time.perf_counter()
    stage.run(values)
    if watch.timings is not None and isinstance(stage, LoadedCall):
        nodes = [(stage.call.op_type, stage.call.name)]
        watch.timings.append(Timing("host", nodes, start, time.perf_counter() - start))


def misfit(call: HostCall, reason: str) -> errors.InvalidArgument:
    return errors.InvalidArgument(f"The inputs do not fit {call}: {reason.rstrip('.')}.")
