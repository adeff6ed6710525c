"""Finding a GPU that preheat can use."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from preheat.errors import EPFail
from preheat.plan.target import OLDEST_ARCH, GpuTarget
from preheat.runtime.cuda.driver import Driver


@dataclass(frozen=True)
class Device:
    name: str
    target: GpuTarget
    driver: Driver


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
