"""Finding a GPU that preheat can use."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from preheat.errors import EPFail
from preheat.plan.target import OLDEST_ARCH, GpuTarget
from preheat.runtime.buffers import Buffer, DeviceArray
from preheat.runtime.cuda.driver import DEFAULT_STREAM, Driver
from preheat.runtime.cuda.pool import Pool


@dataclass(frozen=True)
class Device:
    name: str
    target: GpuTarget
    driver: Driver

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.driver)

    def copy(self, destination: Buffer, source: Buffer, stream: int) -> None:
        """As `buffers.copy`, where at least one of the two is on this device."""
        driver = self.driver
        driver.activate()
        queue = driver.foreign_stream(stream or DEFAULT_STREAM)
        if stream:
            driver.follow_default(queue)
        if isinstance(source, DeviceArray):
            if isinstance(destination, DeviceArray):
                driver.copy_within(destination.address, source.address, source.nbytes, queue)
            else:
                driver.copy_out(destination, source.address, queue)
        else:
            assert isinstance(destination, DeviceArray)
            driver.copy_in(destination.address, source := np.ascontiguousarray(source), queue)
        driver.synchronize(queue)


@cache
def open_device(ordinal: int) -> Device:
    """Raises `EPFail`, with the reason, if the device cannot be used."""
    try:
        from preheat.runtime.cuda.nvidia import NvidiaDriver
    except ImportError as error:
        raise EPFail(
            f"cuda-bindings cannot be imported ({error}). Install preheat with its [cuda] extra."
        ) from None
    driver = NvidiaDriver(ordinal)
    if driver.target.arch < OLDEST_ARCH:
        raise EPFail(f"{driver.name} is {driver.target}, and sm_{OLDEST_ARCH} or later is needed.")
    return Device(driver.name, driver.target, driver)
