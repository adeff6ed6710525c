"""A GPU, as all its clients share it, and finding one that preheat can use."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from preheat.errors import EPFail, InvalidArgument
from preheat.options import forced_target
from preheat.plan.gpus import ARCHITECTURES, GpuTarget, architecture_of, capability
from preheat.runtime.buffers import Buffer, DeviceArray, Layout
from preheat.runtime.gpu.allocator import Allocation, Allocator
from preheat.runtime.gpu.commands import Copy
from preheat.runtime.gpu.driver import DEFAULT_STREAM, Driver

if TYPE_CHECKING:
    from preheat.runtime.gpu.hip import HipDriver
    from preheat.runtime.gpu.nvidia import NvidiaDriver

_FIRST_UNPORTABLE = 90
"""From here on, Triton's PTX runs on no other architecture."""


@dataclass(frozen=True)
class Gpu:
    """One card, which all its clients share."""

    name: str
    target: GpuTarget
    driver: Driver
    ordinal: int = 0

    @cached_property
    def allocator(self) -> Allocator:
        """For the tensors that callers hold, which outlive any session."""
        return Allocator(self.driver)

    def empty(self, layout: Layout, allocate: Callable[[int], Allocation]) -> DeviceArray:
        shape, dtype = layout
        allocation = allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self.ordinal, allocation.address, shape, dtype, allocation)

    def copy(self, destination: Buffer, source: Buffer, stream: int) -> None:
        """As `transfers.copy`, where at least one of the two is on this device."""
        if not source.nbytes:
            return
        driver = self.driver
        driver.activate()
        queue = driver.foreign_stream(stream or DEFAULT_STREAM)
        if stream:
            driver.follow_default(queue)
        if isinstance(source, DeviceArray):
            if isinstance(destination, DeviceArray):
                driver.enqueue([Copy(destination.address, source.address, source.nbytes)], queue)
            else:
                driver.copy_out(destination, source.address, queue)
        else:
            assert isinstance(destination, DeviceArray)
            driver.copy_in(destination.address, source := np.ascontiguousarray(source), queue)
        driver.synchronize(queue)


def open_gpu(ordinal: int) -> Gpu:
    """Raises `EPFail`, with the reason, if the device cannot be used."""
    return _gpu(open_driver(ordinal), ordinal, forced_target(gpu=True))


def has_usable_gpu() -> bool:
    """Whether any GPU is of an architecture that we compile for. It opens none of them."""
    try:
        drivers = map(open_driver, range(open_driver(0).device_count))
        return any(architecture_of(driver.target.name) for driver in drivers)
    except EPFail:
        return False


def open_driver(ordinal: int) -> NvidiaDriver | HipDriver:
    driver = _driver(ordinal, uses_amd())
    driver.owner.check(EPFail)
    return driver


def uses_amd() -> bool:
    """A process uses one maker's GPUs. Where both have a driver, `PREHEAT_TARGET` picks AMD."""
    if forced := forced_target(gpu=True):
        return forced.startswith("gfx")
    return _has_only_amd()


@cache
def _has_only_amd() -> bool:
    nvidia = Path("/dev/nvidiactl"), Path("/proc/driver/nvidia")
    return Path("/dev/kfd").exists() and not any(path.exists() for path in nvidia)


@cache
def _driver(ordinal: int, is_amd: bool) -> NvidiaDriver | HipDriver:
    if is_amd:
        from preheat.runtime.gpu.hip import HipDriver

        return HipDriver(ordinal)
    if sys.platform == "darwin":
        raise EPFail("macOS has no driver for NVIDIA's or AMD's GPUs.")
    try:
        from preheat.runtime.gpu.nvidia import NvidiaDriver
    except ImportError as error:
        raise EPFail(
            f"cuda-bindings cannot be imported ({error}). Install preheat with its [cuda] extra, "
            "or run `pip install cuda-bindings`."
        ) from None
    return NvidiaDriver(ordinal)


@cache
def _gpu(driver: NvidiaDriver | HipDriver, ordinal: int, forced: str | None) -> Gpu:
    own = driver.target
    if architecture_of(own.name) is None:
        known = ", ".join(ARCHITECTURES)
        raise EPFail(f"{driver.name} is {own}, and preheat compiles for {known} and later sm.")
    with driver.visit():
        pass  # A card that another process holds exclusively fails here, and not in a later call.
    if forced in (None, own.name):
        return Gpu(driver.name, own, driver, ordinal)
    limit = min(capability(own.name), _FIRST_UNPORTABLE)
    older = [name for name in ARCHITECTURES if 0 < capability(name) < limit]
    if forced not in older:
        raise InvalidArgument(
            f"PREHEAT_TARGET is {forced!r}, which {driver.name} cannot run. "
            f"Choose one of {', '.join([*older, own.name])}."
        )
    shared_bytes = min(own.shared_bytes, GpuTarget.named(forced).shared_bytes)
    return Gpu(driver.name, replace(own, name=forced, shared_bytes=shared_bytes), driver, ordinal)
