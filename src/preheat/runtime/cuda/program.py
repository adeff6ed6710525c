"""A plan that is loaded on a device."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preheat.plan import Binary, Kernel, Plan
from preheat.runtime.buffers import Request
from preheat.runtime.cuda.allocator import Allocator
from preheat.runtime.cuda.device import Device
from preheat.runtime.cuda.driver import Handle, resources_of
from preheat.runtime.cuda.lane import Lane, Loaded
from preheat.runtime.cuda.weights import upload
from preheat.runtime.timetable import Timetable


class Program:
    """Calls from several threads run at once, each in a lane of its own."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        binaries: Mapping[Kernel, Binary],
        allocator: Allocator | None = None,
        stream: int = 0,
    ) -> None:
        self._driver = device.driver
        self._allocator = allocator or Allocator(device.driver)
        self._idle: list[Lane] = []
        self._resources = resources_of(self, self._driver)

        self._driver.activate()
        functions = {kernel: self._load(kernel, binaries[kernel]) for kernel in plan.kernels}
        weights, self._blocks = upload(
            self._driver, self._allocator, plan.weights, plan.weight_keys
        )
        plan, overlaps = replace(plan, weights=()), device.target.overlaps_launches
        self._loaded = Loaded(plan, Timetable(plan), functions, weights, overlaps, stream)
        self._allocator.register(self)

    @property
    def loaded(self) -> Loaded:
        return self._loaded

    def run(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], request: Request | None = None
    ) -> list[Any]:
        """All outputs. Only with a request may a feed be a `DeviceArray`."""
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
        """Free the arenas that no call is using."""
        self._driver.activate()
        taken = []
        try:
            with contextlib.suppress(IndexError):
                while True:
                    taken.append(self._idle.pop())
            for lane in taken:
                lane.shrink()
        finally:
            self._idle += taken

    def _take_lane(self) -> Lane:
        self._driver.activate()
        try:
            return self._idle.pop()
        except IndexError:
            lane = Lane(self._driver, self._allocator, self._loaded)
            self._resources.callback(lane.close)
            return lane

    def _load(self, kernel: Kernel, binary: Binary) -> Handle:
        function = self._driver.load(kernel, binary)
        self._resources.callback(self._driver.unload, function)
        return function
