"""Puts a plan on the caller's stream, over the caller's memory, and does not wait for it."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from preheat.plan import Space
from preheat.runtime.gpu.commands import KernelLaunch
from preheat.runtime.gpu.driver import DEFAULT_STREAM, Driver, Handle, resources_of
from preheat.runtime.gpu.faults import FAULT_BYTES
from preheat.runtime.gpu.frame import lay_out
from preheat.runtime.gpu.program import Program

_MOST_GRAPHS = 8
_RECENT_CALLS = 8


@dataclass(frozen=True, eq=False)
class Sized:
    """A plan at one set of sizes. Its launches name buffers by their place in one table."""

    launches: Sequence[tuple[Handle, int, Sequence[int], list[int]]]
    slots: Sequence[int]
    scratch_bytes: int


class Launcher:
    """Addresses that come a second time get a graph.

    A caching allocator repeats itself from step to step, so no tensor has to be copied to a fixed
    place, and a replay can never overwrite one that is still in use.
    """

    def __init__(self, driver: Driver, program: Program) -> None:
        self._driver, self._program = driver, program
        self._graphs: OrderedDict[Hashable, Handle] = OrderedDict()
        self._recent: deque[Hashable] = deque(maxlen=_RECENT_CALLS)
        self._lock = threading.Lock()
        resources_of(self, driver).callback(_destroy, driver, self._graphs)
        self.fault_bytes = FAULT_BYTES * len(program.loaded.plan.faults)
        """The size of the error flags, which must start as zeros."""

    def at(self, sizes: Mapping[str, int]) -> Sized:
        loaded = self._program.loaded
        plan = loaded.plan
        counts = {
            Space.INPUT: len(plan.inputs),
            Space.OUTPUT: len(plan.outputs),
            Space.WEIGHT: len(loaded.weights),
            Space.SCRATCH: len(plan.slots),
            Space.ERROR_FLAG: len(plan.faults),
        }
        first = {space: sum([*counts.values()][:n]) for n, space in enumerate(counts)}
        launches = [
            (
                loaded.functions[call.kernel],
                call.blocks,
                [first[buffer.space] + buffer.number for buffer in call.buffers],
                call.sizes,
            )
            for call in plan.calls(sizes)
        ]
        *slots, total = lay_out(plan.slot_bytes(sizes))
        return Sized(launches, slots, total)

    def enqueue(
        self,
        sized: Sized,
        tensors: tuple[int, ...],
        scratch: int,
        faults: int,
        stream: int,
        *,
        may_replay: bool,
    ) -> None:
        """`tensors` are the addresses of the plan's inputs, and then of its outputs."""
        driver, key = self._driver, (sized, tensors, scratch, faults)

        def commands() -> list[KernelLaunch]:
            loaded = self._program.loaded
            table = [*tensors, *loaded.weights, *(scratch + offset for offset in sized.slots)]
            table += range(faults, faults + self.fault_bytes, FAULT_BYTES)
            return [
                KernelLaunch(
                    function,
                    blocks,
                    [table[n] for n in places] + sizes,
                    loaded.has_pdl and number > 0,
                )
                for number, (function, blocks, places, sizes) in enumerate(sized.launches)
            ]

        driver.activate()
        queue = driver.foreign_stream(stream or DEFAULT_STREAM)
        with self._lock:
            if not may_replay or len(sized.launches) < 2:
                return driver.enqueue(commands(), queue)
            if key not in self._graphs:
                if key not in self._recent:
                    self._recent.append(key)
                    return driver.enqueue(commands(), queue)
                if len(self._graphs) == _MOST_GRAPHS:
                    driver.destroy_graph(self._graphs.popitem(last=False)[1])
                self._graphs[key] = driver.build_graph(commands(), queue)
            self._graphs.move_to_end(key)
            return driver.replay(self._graphs[key], queue)


def _destroy(driver: Driver, graphs: Mapping[Hashable, Handle]) -> None:
    driver.synchronize_all()  # The program's kernels go next, and may still be queued.
    for graph in graphs.values():
        driver.destroy_graph(graph)
