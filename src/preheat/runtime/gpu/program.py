"""A plan that is loaded on a device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from preheat.plan import Binary, Kernel, Plan
from preheat.runtime.gpu.allocator import Allocator
from preheat.runtime.gpu.device import Device
from preheat.runtime.gpu.driver import Handle, resources_of
from preheat.runtime.gpu.lane import Lane, Loaded
from preheat.runtime.gpu.weights import upload
from preheat.runtime.lanes import LanePool


class Program(LanePool[Lane]):
    """The kernels and the weights, which every lane shares."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        binaries: Mapping[Kernel, Binary],
        allocator: Allocator | None = None,
        stream: int = 0,
    ) -> None:
        super().__init__()
        self._driver = device.driver
        self.allocator = allocator or Allocator(device.driver)
        self._resources = resources_of(self, self._driver)

        self._driver.activate()
        functions = {kernel: self._load(kernel, binaries[kernel]) for kernel in plan.kernels}
        weights, self._blocks = upload(self._driver, self.allocator, plan.weights, plan.weight_keys)
        plan, overlaps = replace(plan, weights=()), device.target.has_pdl
        self.loaded = Loaded(plan, functions, weights, overlaps, stream)
        self._lanes: set[Lane] = set()
        self._resources.callback(_close_all, self._lanes)
        self.allocator.register(self)

    def _take_lane(self) -> Lane:
        self._driver.activate()
        return super()._take_lane()

    def _open_lane(self) -> Lane:
        self._lanes.add(lane := Lane(self._driver, self.allocator, self.loaded))
        return lane

    def _close_lane(self, lane: Lane) -> None:
        self._driver.activate()
        self._lanes.remove(lane)
        lane.close()

    def _load(self, kernel: Kernel, binary: Binary) -> Handle:
        function = self._driver.load(kernel, binary)
        self._resources.callback(self._driver.unload, function)
        return function


def _close_all(lanes: set[Lane]) -> None:
    for lane in lanes:
        lane.close()
