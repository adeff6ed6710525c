"""Plans that run one after another, again and again, on the same buffers.

All that a call would work out is settled once, so a run costs a few microseconds of Python. Nothing
is checked or copied for safety's sake: an output may share an input's memory only where its plan
updates that input in place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from preheat.runtime.buffers import Buffer
from preheat.runtime.ranks import Transport

Routine: TypeAlias = Callable[[], None]
"""Reads what the inputs hold now, and returns once the outputs are written. For one thread."""


class Invocation(NamedTuple):
    """Buffers are contiguous. On a GPU, those on the host cross the bus at every run."""

    program: Any
    """A `Program` of the device that the routine is for."""
    sizes: Mapping[str, int]
    inputs: Mapping[str, Buffer]
    outputs: Sequence[Buffer]
    transport: Transport | None = None
    """For a plan with collectives. Before each run, the caller has the ranks agree on it."""

    @property
    def buffers(self) -> list[Any]:
        """The plan's inputs, then its outputs."""
        return [*(self.inputs[x.name] for x in self.program.loaded.plan.inputs), *self.outputs]


def prepare(invocations: Sequence[Invocation], ordinal: int | None) -> Routine:
    if ordinal is None:
        from preheat.runtime.cpu.routine import CpuRoutine

        return CpuRoutine(invocations).run
    from preheat.runtime.gpu.routine import GpuRoutine

    return GpuRoutine(invocations, ordinal).run
