"""The tuner's hold on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.errors import RuntimeException
from preheat.plan import Kernel
from preheat.runtime.gpu.allocator import Allocator
from preheat.runtime.gpu.commands import KernelLaunch
from preheat.runtime.gpu.device import Device
from preheat.runtime.gpu.driver import Handle
from preheat.runtime.rig import Job, Rig

_EVICTOR_CACHES = 4


@contextlib.contextmanager
def open_rig(device: Device, allocator: Allocator) -> Iterator[Rig]:
    device.driver.activate()
    rig = _CudaRig(device, allocator)
    with rig.scope():
        rig.start()
        yield rig


class _CudaRig(Rig):
    def __init__(self, device: Device, allocator: Allocator) -> None:
        super().__init__()
        self._driver, self._allocator = device.driver, allocator
        self._overlaps = device.target.has_pdl
        self.cache_bytes = self._driver.cache_bytes

    def start(self) -> None:
        self._stream = self._held(self._driver.create_stream(), self._driver.destroy_stream)
        self._evictor = self.allocate(_EVICTOR_CACHES * self.cache_bytes)

    def _load(self, kernel: Kernel, code: Any) -> Handle:
        return self._held(self._driver.load(kernel, code), self._driver.unload)

    def allocate(self, size: int) -> int:
        address: int = self._held(self._allocator.allocate(max(size, 1)), self._allocator.free)
        self.fill(address, 0, max(size, 1))
        return address

    def fill(self, address: int, byte: int, size: int) -> None:
        self._driver.fill(address, byte, size, self._stream)

    def write(self, address: int, array: Array) -> None:
        contiguous = np.ascontiguousarray(array)
        self._driver.copy_in(address, contiguous, self._stream)
        self._driver.synchronize(self._stream)

    def reader(self, address: int, size: int) -> Callable[[], Array]:
        host: Array = self._held(self._driver.allocate_pinned(size), self._driver.free_pinned)

        def read() -> Array:
            self._driver.copy_out(host, address, self._stream)
            self._driver.synchronize(self._stream)
            return host

        return read

    def run(self, jobs: Sequence[Job]) -> None:
        self._driver.enqueue(self._launches(jobs), self._stream)
        self._driver.synchronize(self._stream)

    def timer(self, lead_in: Job, jobs: Sequence[Job]) -> Callable[[], float]:
        driver, stream = self._driver, self._stream
        graph = driver.build_graph(self._launches(jobs), stream)
        self._held(graph, driver.destroy_graph)

        def prepare() -> None:
            # This also keeps the device busy while the host submits the graph.
            self.fill(self._evictor, 0, _EVICTOR_CACHES * self.cache_bytes)
            driver.enqueue(self._launches([lead_in]), stream)

        return lambda: driver.time_replay(graph, stream, prepare)

    def _launches(self, jobs: Sequence[Job]) -> list[KernelLaunch]:
        return [
            KernelLaunch(self._functions[x.kernel], x.blocks, x.arguments, self._overlaps and n > 0)
            for n, x in enumerate(jobs)
        ]

    def _held(self, resource: Any, release: Callable[[Any], None]) -> Any:
        def release_when_idle() -> None:
            # A device that has failed frees nothing, and its first error is the one to report.
            with contextlib.suppress(RuntimeException):
                self._driver.synchronize(self._stream)
                release(resource)

        self._acquired.callback(release_when_idle)
        return resource
