"""Moves large arrays to and from pinned memory.

One thread copies at a fraction of the speed of the bus, so several share the work, and the device
takes each piece as soon as it is ready.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from preheat.dtypes import Array

LARGE_BYTES = 2 << 20
_PIECE_BYTES = 1 << 20
_THREADS = 6


def copy_in_pieces(destination: Array, source: Array) -> Iterator[tuple[int, int]]:
    """Copy into a contiguous array. Yields the range of bytes of each piece, once it is there."""
    if source.nbytes < LARGE_BYTES or not source.flags.c_contiguous:
        np.copyto(destination, source)
        yield 0, source.nbytes
        return
    to, bytes_ = (array.reshape(-1).view(np.uint8) for array in (destination, source))
    pieces = [(at, min(at + _PIECE_BYTES, to.size)) for at in range(0, to.size, _PIECE_BYTES)]

    def copy(piece: tuple[int, int]) -> tuple[int, int]:
        np.copyto(to[slice(*piece)], bytes_[slice(*piece)])
        return piece

    yield from _pool(os.getpid()).map(copy, pieces)


def fresh_copy(source: Array) -> Array:
    if source.nbytes < LARGE_BYTES:
        return source.copy()
    result = np.empty_like(source)
    for _ in copy_in_pieces(result, source):
        pass
    return result


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "preheat-copy")
