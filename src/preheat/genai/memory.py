"""The memory of a model's KV caches and logits, on the host or on a GPU."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from preheat import machine
from preheat.dtypes import Array
from preheat.engine import Backend, GpuBackend
from preheat.errors import Misuse, RuntimeException
from preheat.runtime import buffers
from preheat.runtime.buffers import Buffer, DeviceArray, Layout
from preheat.runtime.memory import aligned_empty

if TYPE_CHECKING:
    from preheat.runtime.gpu.allocator import Holder


class Memory:
    """On a GPU it shares the weights' allocator, and so their limit, and uses the user's stream."""

    def __init__(self, backend: Backend) -> None:
        self.ordinal, self._stream = backend.ordinal, backend.stream
        self._allocator = backend.allocator if isinstance(backend, GpuBackend) else None

    def empty(self, layout: Layout) -> Buffer:
        shape, dtype = layout
        if self._allocator is None or self.ordinal is None:
            return aligned_empty(shape, dtype)
        from preheat.runtime.gpu.driver import resources_of

        driver, owner = buffers.gpu(self.ordinal).driver, _Allocation()
        driver.activate()
        address = self._allocator.allocate(math.prod(shape) * dtype.itemsize)
        resources_of(owner, driver).callback(self._allocator.free, address)
        return DeviceArray(self.ordinal, address, shape, dtype, owner)

    def room(self, needed: int, wanted: int) -> int:
        """`wanted`, unless `arena_extend_strategy` allows only what is needed."""
        return min(wanted, self._allocator.grown(needed, wanted)) if self._allocator else wanted

    def register(self, holder: Holder) -> None:
        """It will be asked to free what it can spare when a GPU's memory is short."""
        if self._allocator:
            self._allocator.register(holder)

    def read(self, buffer: Buffer) -> Array:
        """On the host, this is the buffer itself."""
        return buffers.to_host(buffer, self._stream)

    def write(self, buffer: Buffer, values: Array) -> None:
        buffers.copy(buffer, values, self._stream)

    def copy_within(self, pairs: Iterable[tuple[int, ...]], size: int) -> None:
        """On the GPU, to the first address of each pair from the second."""
        from preheat.runtime.gpu.commands import Copy
        from preheat.runtime.gpu.driver import DEFAULT_STREAM

        assert self.ordinal is not None
        driver = buffers.gpu(self.ordinal).driver
        driver.activate()
        stream = driver.foreign_stream(self._stream or DEFAULT_STREAM)
        driver.enqueue([Copy(destination, source, size) for destination, source in pairs], stream)
        driver.synchronize(stream)


class _Allocation:
    """Device memory is freed when the last array that holds this is collected."""


@contextlib.contextmanager
def explaining_shortage() -> Iterator[None]:
    """Raise a GPU's lack of memory as the `RuntimeError` that onnxruntime-genai's users catch."""
    try:
        yield
    except RuntimeException as error:
        if "out of memory" not in str(error):
            raise
        raise Misuse(
            f"There is too little memory to run the model. {error} "
            "A smaller chunk_size, a smaller batch or fewer beams need less."
        ) from None


def check_host_memory(needed: int) -> None:
    """The system would promise the memory, and end the process when it came to be used."""
    if needed > (free := machine.available_memory()):
        raise MemoryError(f"{needed >> 20:,} MiB more are needed, and {free >> 20:,} MiB are free.")
