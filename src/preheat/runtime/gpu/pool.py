"""Device memory for the tensors that callers hold, which outlive any session."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass

from preheat.errors import RuntimeException
from preheat.runtime.gpu.driver import Driver

_MOST_IDLE_BYTES = 512 << 20
_MOST_IDLE_BLOCKS = 256
_SMALLEST_BLOCK = 256


@dataclass(eq=False)
class Block:
    pool: Pool
    address: int
    size: int

    def __del__(self) -> None:
        self.pool.give_back(self)


class Pool:
    """Keeps some freed blocks: the driver is slow to allocate, and graphs want old addresses.

    It has no lock, since the garbage collector may give a block back at any moment.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver, self._process = driver, os.getpid()
        self._idle: dict[int, int] = {}

    def take(self, need: int) -> Block:
        # Eight sizes to each power of two, so that a tensor that grows slowly finds a block too.
        size = need + -need % max(_SMALLEST_BLOCK, 1 << need.bit_length() >> 4) or _SMALLEST_BLOCK
        for address in sorted(at for at, idle in self._idle.copy().items() if idle == size):
            if self._idle.pop(address, 0):
                return Block(self, address, size)
        with self._driver.visit():
            with contextlib.suppress(RuntimeException):
                return Block(self, self._driver.allocate(size), size)
            self.shrink()
            return Block(self, self._driver.allocate(size), size)

    def give_back(self, block: Block) -> None:
        # A forked child has no right to the context, and at exit the driver may be gone.
        if not sys.is_finalizing() and os.getpid() == self._process:
            self._idle[block.address] = block.size
            with contextlib.suppress(RuntimeException):
                self._trim(_MOST_IDLE_BYTES)

    def shrink(self) -> None:
        self._trim(0)

    def _trim(self, most_bytes: int) -> None:
        while len(idle := self._idle.copy()) > _MOST_IDLE_BLOCKS or sum(idle.values()) > most_bytes:
            if self._idle.pop(oldest := next(iter(idle)), 0):
                with self._driver.visit():
                    self._driver.free(oldest)
