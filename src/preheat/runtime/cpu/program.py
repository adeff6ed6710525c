"""A plan that is loaded into this process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preheat.dtypes import Array
from preheat.plan import Kernel, Plan
from preheat.runtime.buffers import Request
from preheat.runtime.cpu.jit import Linker
from preheat.runtime.cpu.lane import Lane, Loaded
from preheat.runtime.cpu.pool import shared_pool
from preheat.runtime.memory import as_aligned
from preheat.runtime.timetable import Timetable
from preheat.runtime.watch import Timing, Watch


class Program:
    """Calls from several threads run at once, each in a lane of its own.

    Args:
        objects: For each kernel, an object file that exports it under its name, as
            `void(ptr arguments, i64 first_task, i64 stop_task, ptr scratch)`.
        threads: The most that one call uses, or 0 for one on each usable core.
    """

    def __init__(self, plan: Plan, objects: Mapping[Kernel, bytes], threads: int) -> None:
        self._linker = Linker()
        self._weights = [as_aligned(weight) for weight in plan.weights]
        plan = replace(plan, weights=())
        self._loaded = Loaded(
            plan,
            Timetable(plan),
            {
                kernel: self._linker.load(objects[kernel], [kernel.name])[0]
                for kernel in plan.kernels
            },
            [weight.ctypes.data for weight in self._weights],
            shared_pool(threads),
        )
        self._idle: list[Lane] = []

    @property
    def loaded(self) -> Loaded:
        return self._loaded

    def run(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], request: Request | None = None
    ) -> list[Any]:
        """All outputs. With a request they are what it allocated, and otherwise fresh arrays."""
        lane = self._take_lane()
        try:
            return lane.run(feeds, sizes, request)
        finally:
            self._idle.append(lane)

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        lane = self._take_lane()
        try:
            lane.warm_up(sizes)
        finally:
            self._idle.append(lane)

    def shrink(self) -> None:
        """Give back the arenas that no call is using."""
        self._idle.clear()

    def time_calls(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> list[float]:
        """Runs the plan once, and gives the seconds that each of `plan.calls(sizes)` took."""
        timings: list[Timing] = []
        with Watch(lambda: None, timings).on():
            self.run(feeds, sizes)
        return [timing.seconds for timing in timings]

    def _take_lane(self) -> Lane:
        try:
            return self._idle.pop()
        except IndexError:
            return Lane(self._loaded)
