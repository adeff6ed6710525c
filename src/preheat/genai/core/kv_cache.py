"""The memory of the paged KV cache, which grows as blocks are needed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from preheat.dtypes import Array
from preheat.errors import RuntimeException
from preheat.genai.core.network import Network
from preheat.genai.core.slot_copies import SlotCopies
from preheat.runtime.buffers import Buffer, address_of, rows_of

_LEAST_TOKENS = 512
_ROOMY_BYTES = 2 << 30
_IDLE_SHARE = 0.25
"""An idle cache may stay on a GPU while it is no larger than this share of the free memory."""


class KVCache:
    """A tensor `[blocks, heads, block size, head size]` for each of the decoder's past inputs.

    Args:
        wait: Returns once no step is running.
        forget: Drops every call that refers to the tensors.
    """

    def __init__(
        self, network: Network, wait: Callable[[], None], forget: Callable[[], None]
    ) -> None:
        io, self._batching = network.model_config.io, network.model_config.batching
        self._device, self._count = network.device, len(io.pasts)
        self._wait, self._forget = wait, forget
        # Ranks must schedule alike, however much memory each has free.
        self._may_idle = network.ordinal is not None and network.parallel is None
        self.block_size = self._batching.block_size
        self._block = (io.kv_heads, self.block_size, io.head_size), network.cache_type
        self._block_bytes = math.prod(self._block[0]) * network.cache_type.itemsize
        self.capacity, self.is_roomy = 0, False
        self.tensors: list[Buffer] = []
        self.copies = SlotCopies(network)
        self.limit = self._batching.num_blocks
        """The most blocks, if there is a bound other than free memory."""

    def affordable(self) -> int:
        """How many blocks its share of memory holds. The rest is left for scratch."""
        memory = self.capacity + self._device.free_bytes() / (self._block_bytes * self._count)
        return int(memory * self._batching.gpu_utilization_factor)

    @property
    def is_too_large_to_idle(self) -> bool:
        """Whether to free it when no block is in use. A GPU is slow to rebuild its CUDA graphs."""
        if not (self.is_roomy and self._may_idle):
            return self.is_roomy
        size = self.capacity * self._block_bytes * self._count
        return size > _IDLE_SHARE * self._device.free_bytes()

    def grow(self, needed: int) -> None:
        """By half as much again, since each growth copies the cache and ends its CUDA graphs."""
        if needed <= self.capacity:
            return
        wanted = max(needed + needed // 2, _LEAST_TOKENS // self.block_size)
        most = self.limit or self.affordable()
        capacity = min(self._device.room_to_grow(needed, wanted), most)
        # Free memory wavers, and a sliver of it is not worth a copy.
        if capacity > self.capacity and (self.limit or most > self.capacity * 17 // 16):
            self._wait()
            self._forget()
            self.copies.forget()
            with contextlib.suppress(MemoryError, RuntimeException):
                self._move(capacity)

    def clear(self) -> None:
        self._forget()
        self.copies.forget()
        self.copies.discard()
        self.capacity, self.is_roomy, self.tensors = 0, False, []

    def copy(self, destination: int, source: int, start: int, stop: int) -> None:
        """Those slots of a block. A GPU copies them by the next `flush`."""
        if self._device.ordinal is None:
            self._wait()
            for tensor in map(self._device.read, self.tensors):
                tensor[destination, :, start:stop] = tensor[source, :, start:stop]
            return
        if self.copies.conflicts(destination, source):
            self.flush()
        self.copies.add(destination, source, start, stop)

    def start_flush(self) -> None:
        """Lets a GPU begin the copies, while the host goes on."""
        self._wait()
        self.copies.start(self.tensors)

    def flush(self) -> None:
        """It must come before anything reads or writes the tensors."""
        self.start_flush()
        self.copies.wait()

    def read(self, number: int, blocks: Sequence[int]) -> Array:
        """These blocks of one tensor, end to end: `[heads, tokens, head size]`. FP8 is widened."""
        self.flush()
        found = np.empty((len(blocks), *self._block[0]), self._block[1])
        for target, block in zip(found, blocks, strict=True):
            self._device.write(target[None], rows_of(self.tensors[number], block, block + 1))
        whole = np.concatenate(list(found), axis=1)
        return whole.astype(np.float32) if whole.itemsize == 1 else whole

    def _move(self, capacity: int) -> None:
        """A tensor at a time, so that two whole caches never exist. A failure loses nothing."""
        shape, dtype = self._block
        self._device.check_room((capacity - self.capacity) * self._block_bytes * self._count)
        tensors, grown = self.tensors, []
        for number in range(self._count):
            grown.append(new := self._device.empty(((capacity, *shape), dtype)))
            if self.capacity:
                ends = address_of(new), address_of(tensors[number])
                self._device.copy_ranges([ends], self.capacity * self._block_bytes)
                tensors[number] = rows_of(new, 0, self.capacity)
        self.tensors, self.capacity = grown, capacity
        self.is_roomy = capacity * self._block_bytes * self._count >= _ROOMY_BYTES
