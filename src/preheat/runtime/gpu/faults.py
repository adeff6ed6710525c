"""The words in which kernels report an index out of range, or an integer divisor of 0."""

from __future__ import annotations

from collections.abc import Sequence

from preheat.dtypes import Array
from preheat.plan import error_at
from preheat.runtime.gpu.placing import POINTER_ALIGNMENT

FAULT_BYTES = POINTER_ALIGNMENT
"""From one word to the next, since each is a kernel's pointer."""


def fault_addresses(first: int) -> Sequence[int]:
    return range(first, 1 << 63, FAULT_BYTES)


class Faults:
    """The host's view of a word for each of `sites`."""

    def __init__(self, sites: Sequence[str], memory: Array) -> None:
        self._sites, self.memory = sites, memory
        self._none = bytes(memory.size)

    @staticmethod
    def bytes_for(sites: Sequence[str]) -> int:
        return FAULT_BYTES * max(1, len(sites))

    def clear(self) -> None:
        """Before each run, since an interrupt may have kept the last one from being checked."""
        self.memory.fill(0)

    def check(self) -> None:
        if (words := self.memory.tobytes()) != self._none:
            raise error_at(self._sites[words.index(1) // FAULT_BYTES])
