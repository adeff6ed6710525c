"""A routine on the CPU: a lane for each plan, with its arrays already in place."""

from __future__ import annotations

from collections.abc import Sequence

from preheat.runtime.cpu.lane import Lane
from preheat.runtime.routine import Invocation


class CpuRoutine:
    def __init__(self, invocations: Sequence[Invocation]) -> None:
        self._invocations = invocations  # They keep the code and the arrays alive.
        self._calls = [
            Lane(x.program.loaded).fix(x.sizes, x.buffers, x.transport) for x in invocations
        ]

    def run(self) -> None:
        for call in self._calls:
            call()
