"""The stages of a script, loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from preheat import errors
from preheat.host import OPERATORS
from preheat.plan import HostCall, Segment

if TYPE_CHECKING:
    from preheat.engine.engine import Engine
    from preheat.engine.opening import OpenModel

Start: TypeAlias = "Callable[[OpenModel], Engine]"


class LoadedSegment:
    """Has variants and guards of its own. It starts once the types of its inputs are known."""

    def __init__(self, segment: Segment, model: OpenModel, start: Start) -> None:
        self._segment, self._model, self._start = segment, model, start
        self.engine: Engine | None = None

    def start_early(self) -> None:
        """If it reads only the model's inputs."""
        if self._model.declared.keys() >= set(self._segment.inputs):
            self._started({}).start()

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return (self.engine or self._started(feeds)).run(feeds)

    def _started(self, feeds: Mapping[str, Any]) -> Engine:
        with self._model.starting():
            self.engine = self.engine or self._start(self._model.part(self._segment, feeds))
            return self.engine


class LoadedCall:
    def __init__(self, call: HostCall, model: OpenModel) -> None:
        self.call, operator = call, OPERATORS[call.operator]
        try:
            self.run = operator.bind(call.attributes)
        except errors.NotImplemented as feature:  # Another machine may have stored the script.
            raise errors.NotImplemented(f"Not supported: {feature}, in {call}.") from None
        fixed = operator.fixed_axes
        model.note_fixed_axes(call.outputs[0], call.inputs[0] if fixed is None else fixed)


def blame(call: HostCall, fault: Exception) -> Exception:
    """The error for a fault in a host operator: the user's only if the operator says so."""
    if OPERATORS[call.operator].blames_operands(fault):
        return misfit(call, fault)
    return errors.Fail(f"preheat has a bug, which {call} has met: {fault!r}. Please report it.")


def misfit(call: HostCall, reason: object) -> errors.InvalidArgument:
    return errors.InvalidArgument(f"The inputs do not fit {call}: {str(reason).rstrip('.')}.")
