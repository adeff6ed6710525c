"""A session's device memory, kept within its limit."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import TYPE_CHECKING, Protocol

from preheat.errors import RuntimeException
from preheat.options import MemoryOptions
from preheat.runtime.gpu.driver import Driver

if TYPE_CHECKING:
    from preheat.runtime.gpu.weights import Block


class Holder(Protocol):
    def shrink(self) -> None:
        """Free the arenas that no call is using."""


class Allocator:
    def __init__(self, driver: Driver, options: MemoryOptions | None = None) -> None:
        self._driver, self._options = driver, options or MemoryOptions()
        self._sizes: dict[int, int] = {}
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._weights: weakref.WeakSet[Block] = weakref.WeakSet()
        # `free` never takes this, since the garbage collector may call it at any moment.
        self._lock = threading.Lock()

    def register(self, holder: Holder) -> None:
        with self._lock:
            self._holders.add(holder)

    def share(self, block: Block) -> None:
        with self._lock:
            self._weights.add(block)

    def shared_weights(self) -> list[Block]:
        with self._lock:
            return list(self._weights)

    def allocate(self, size: int) -> int:
        """If memory is short, idle arenas make way."""
        with contextlib.suppress(RuntimeException):
            return self._take(size)
        self.shrink()
        return self._take(size)

    def allocate_arena(self, need: int, outgrown: int) -> tuple[int, int]:
        """An address and a size, with room to grow if that can be had."""
        if (roomy := self.grown(need, outgrown)) > need:
            with contextlib.suppress(RuntimeException):
                return self._take(roomy), roomy
        return self.allocate(need), need

    def grown(self, need: int, outgrown: int) -> int:
        return need if self._options.exact_growth else max(need, 2 * outgrown)

    def free(self, address: int) -> None:
        del self._sizes[address]
        self._driver.free(address)

    def shrink(self) -> None:
        with self._lock:
            holders = list(self._holders)
        for holder in holders:
            holder.shrink()

    def _take(self, size: int) -> int:
        with self._lock:
            limit, used = self._options.limit, sum(self._sizes.copy().values())
            if limit is not None and used + size > limit:
                raise RuntimeException(
                    f"The session is out of memory: it holds {used:,} bytes and needs {size:,} "
                    f"more, but gpu_mem_limit is {limit:,}. Raise that, or use smaller inputs."
                )
            address = self._driver.allocate(size)
            self._sizes[address] = size
            return address
