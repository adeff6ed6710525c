"""Memory and kernels for running and timing single steps, as the tuner does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.plan import Kernel
from preheat.runtime import buffers
from preheat.runtime.buffers import Buffer, DeviceArray
from preheat.runtime.device import Device
from preheat.runtime.work import BoundLaunch, Module


class Benchmarker:
    """Owns a search's buffers and kernels. Each lasts until the innermost `scope` ends."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._modules: dict[Kernel, Module] = {}
        self._blocks: dict[int, Buffer] = {}
        self._acquired = contextlib.ExitStack()

    @contextlib.contextmanager
    def scope(self) -> Iterator[Benchmarker]:
        outer = self._acquired
        try:
            with contextlib.ExitStack() as self._acquired:
                yield self
        finally:
            self._acquired = outer

    def load(self, kernel: Kernel, code: Any) -> None:
        if kernel not in self._modules:
            self._modules[kernel] = self.device.load_kernels({kernel: code})
            self._acquired.callback(self._modules.pop, kernel)

    def launch(
        self,
        kernel: Kernel,
        blocks: int,
        pointers: Sequence[int],
        sizes: Sequence[int],
        cycles: int,
        workspace: tuple[int, int] | None = None,
    ) -> BoundLaunch:
        """A launch of a kernel that has been loaded."""
        function = self._modules[kernel].functions[kernel]
        return BoundLaunch(kernel, function, blocks, pointers, sizes, cycles, workspace=workspace)

    def allocate(self, size: int) -> int:
        """The address of that many zeros."""
        block = self.device.empty(((max(size, 1),), np.dtype(np.uint8)))
        self._blocks[address := buffers.address_of(block)] = block
        self._acquired.callback(self._blocks.pop, address)
        self.device.fill(block, 0)
        return address

    def upload(self, array: Array) -> int:
        self.write(address := self.allocate(array.nbytes), array)
        return address

    def fill(self, address: int, byte: int) -> None:
        self.device.fill(self._blocks[address], byte)

    def write(self, address: int, array: Array) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.device.write(self._start_of(address, data.size), data)

    def reader(self, address: int, size: int) -> Callable[[], Array]:
        """A function that gives those bytes. Its result holds until the device is next used."""
        block = self._start_of(address, size)
        if not isinstance(block, DeviceArray):
            return lambda: block
        host = np.empty(size, np.uint8)

        def read() -> Array:
            self.device.write(host, block)
            return host

        return read

    def _start_of(self, address: int, size: int) -> Buffer:
        block = self._blocks[address]
        return replace(block, shape=(size,)) if isinstance(block, DeviceArray) else block[:size]
