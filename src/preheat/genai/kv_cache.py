"""The keys and values of the tokens so far, in buffers that the decoder updates in place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from preheat.errors import Misuse, RuntimeException
from preheat.genai.config import DecoderIO
from preheat.genai.memory import Memory, check_host_memory
from preheat.runtime.buffers import Buffer, DeviceArray

_GRAIN = 64
_LEAST_ROOM = 256


class KVCache:
    """A tensor `[rows, heads, capacity, head size]` for each of the decoder's past inputs."""

    def __init__(self, wiring: DecoderIO, rows: int, dtype: np.dtype[Any], memory: Memory) -> None:
        self._wiring, self._rows, self._dtype, self._memory = wiring, rows, dtype, memory
        self.capacity = 0
        self.tensors: list[Buffer] = []

    def bytes_for(self, tokens: int) -> int:
        return len(self._wiring.pasts) * math.prod(self._shape(tokens)) * self._dtype.itemsize

    def grow(self, needed: int, most: int, kept: int) -> bool:
        """Make room for `needed` tokens and half as many more. True if `kept` of them survive."""
        wanted = min(most, needed + max(_LEAST_ROOM, needed // 2))
        roomy = _rounded(self._memory.room(needed, wanted))
        for capacity, keeps in ((roomy, kept), (_rounded(needed), 0)):
            try:
                self._move(capacity, keeps)
            except (MemoryError, RuntimeException) as error:
                reason = str(error)
            else:
                return keeps == kept
        raise Misuse(
            f"There is too little memory for a cache of {self._rows} x {needed} tokens. {reason} "
            "Use a shorter text, a smaller batch or fewer beams."
        )

    def copy_rows(self, moves: Sequence[tuple[int, int]], tokens: int) -> None:
        """For each pair, overwrite the first row with the second."""
        tensors: list[Any] = self.tensors
        if self._memory.ordinal is None:
            for tensor, (to, of) in itertools.product(tensors, moves):
                tensor[to, :, :tokens] = tensor[of, :, :tokens]
        else:
            row = tensors[0].nbytes // self._rows
            pairs = [
                (x.address + to * row, x.address + of * row) for x in tensors for to, of in moves
            ]
            self._memory.copy_within(pairs, row)

    def _move(self, capacity: int, kept: int) -> None:
        """A tensor at a time, so that the old cache and the new never exist together."""
        extra = self.bytes_for(capacity - self.capacity)
        old, self.tensors, self.capacity = self.tensors if kept else [], [], 0
        if self._memory.ordinal is None:
            check_host_memory(extra)
        new = []
        for _ in self._wiring.pasts:
            new.append(self._memory.empty((self._shape(capacity), self._dtype)))
            if old:
                self._copy_start(new[-1], old.pop(0), kept)
        self.tensors, self.capacity = new, capacity

    def _copy_start(self, new: Any, old: Any, tokens: int) -> None:
        if not isinstance(new, DeviceArray):
            new[:, :, :tokens] = old[:, :, :tokens]
            return
        lines = self._rows * self._wiring.kv_heads
        starts = (range(x.address, x.address + x.nbytes, x.nbytes // lines) for x in (new, old))
        size = tokens * self._wiring.head_size * self._dtype.itemsize
        self._memory.copy_within(zip(*starts, strict=True), size)

    def _shape(self, tokens: int) -> tuple[int, ...]:
        return self._rows, self._wiring.kv_heads, tokens, self._wiring.head_size


def _rounded(tokens: int) -> int:
    return tokens + -tokens % _GRAIN
