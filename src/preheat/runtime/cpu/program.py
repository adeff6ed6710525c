"""A plan that is loaded into this process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from preheat.dtypes import Array
from preheat.plan import Kernel, Plan
from preheat.runtime.cpu.jit import Linker
from preheat.runtime.cpu.lane import Lane, Loaded
from preheat.runtime.cpu.pool import shared_pool
from preheat.runtime.hooks import RunHooks, Timing
from preheat.runtime.lanes import LanePool
from preheat.runtime.memory import as_aligned


class Program(LanePool[Lane]):
    """The machine code and the weights, which every lane shares.

    Args:
        objects: For each kernel, an object file that exports it under its name, as
            `void(ptr arguments, i64 first_task, i64 stop_task, ptr scratch)`.
        threads: The most that one call uses, or 0 for one on each usable core.
    """

    def __init__(self, plan: Plan, objects: Mapping[Kernel, bytes], threads: int) -> None:
        super().__init__()
        self._linker = Linker()
        self._weights = [as_aligned(weight) for weight in plan.weights]
        plan = replace(plan, weights=())
        self.loaded = Loaded(
            plan,
            {
                kernel: self._linker.load(objects[kernel], [kernel.name])[0]
                for kernel in plan.kernels
            },
            [weight.ctypes.data for weight in self._weights],
            shared_pool(threads),
        )

    def time_calls(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> list[float]:
        """Runs the plan once, and gives the seconds that each of `plan.calls(sizes)` took."""
        timings: list[Timing] = []
        with RunHooks(lambda: None, timings).on():
            self.run(feeds, sizes)
        return [timing.seconds for timing in timings]

    def _open_lane(self) -> Lane:
        return Lane(self.loaded)
