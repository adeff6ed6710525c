"""The KV cache: the keys and values of the tokens so far, which the decoder updates in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from preheat.errors import Misuse, RuntimeException
from preheat.genai.config import DecoderIO
from preheat.runtime.buffers import Buffer, address_of
from preheat.runtime.device import Device

_GRAIN = 64
_LEAST_ROOM = 256


class KVCache:
    """A tensor `[rows, heads, capacity, head size]` for each of the decoder's past inputs."""

    def __init__(self, io: DecoderIO, rows: int, dtype: np.dtype[Any], device: Device) -> None:
        self._io, self._rows, self._dtype, self._device = io, rows, dtype, device
        self.capacity = 0
        self.tensors: list[Buffer] = []

    def bytes_for(self, tokens: int) -> int:
        return len(self._io.pasts) * math.prod(self._shape(tokens)) * self._dtype.itemsize

    def grow(self, needed: int, most: int, kept: int) -> bool:
        """Make room for `needed` tokens and half as many more. True if `kept` of them survive."""
        wanted = min(most, needed + max(_LEAST_ROOM, needed // 2))
        roomy = _rounded(self._device.room_to_grow(needed, wanted))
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
        row = self.tensors[0].nbytes // self._rows
        starts = map(address_of, self.tensors)
        pairs = [(x + to * row, x + of * row) for x in starts for to, of in moves]
        if self._device.ordinal is None:
            # A copy costs little to start here, so each head's unused capacity is left out.
            heads = range(0, row, row // self._io.kv_heads)
            pairs = [(to + head, of + head) for to, of in pairs for head in heads]
            row = self._head_bytes(tokens)
        self._device.copy_ranges(pairs, row)

    def _move(self, capacity: int, kept: int) -> None:
        """A tensor at a time, so that the old cache and the new never exist together."""
        extra = self.bytes_for(capacity - self.capacity)
        old, self.tensors, self.capacity = self.tensors if kept else [], [], 0
        self._device.check_room(extra)
        new = []
        for _ in self._io.pasts:
            new.append(self._device.empty((self._shape(capacity), self._dtype)))
            if old:
                self._copy_start(new[-1], old.pop(0), kept)
        self.tensors, self.capacity = new, capacity

    def _copy_start(self, new: Buffer, old: Buffer, tokens: int) -> None:
        heads = self._rows * self._io.kv_heads
        ends = ((address_of(x), x.nbytes) for x in (new, old))
        starts = (range(start, start + size, size // heads) for start, size in ends)
        self._device.copy_ranges(zip(*starts, strict=True), self._head_bytes(tokens))

    def _head_bytes(self, tokens: int) -> int:
        return tokens * self._io.head_size * self._dtype.itemsize

    def _shape(self, tokens: int) -> tuple[int, ...]:
        return self._rows, self._io.kv_heads, tokens, self._io.head_size


def _rounded(tokens: int) -> int:
    return tokens + -tokens % _GRAIN
