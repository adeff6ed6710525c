"""Moves large arrays to and from pinned memory.

One thread copies at a fifth of the speed of the bus, so a few share the work. Each takes one
large piece: handing out many small ones costs more, in turns at the GIL, than it saves.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np

from preheat.dtypes import Array

LARGE_BYTES = 2 << 20
_THREADS = min(5, os.cpu_count() or 1)


def copy_in_pieces(destination: Array, source: Array) -> Iterator[tuple[int, int]]:
    """Copy into a contiguous array. Yields the range of bytes of each piece, once it is there."""
    if source.nbytes < LARGE_BYTES or not source.flags.c_contiguous or _THREADS == 1:
        np.copyto(destination, source)
        yield 0, source.nbytes
        return
    to, bytes_ = (array.reshape(-1).view(np.uint8) for array in (destination, source))
    count = min(_THREADS, 2 * to.size // LARGE_BYTES)
    own, *others = itertools.pairwise(to.size * piece // count for piece in range(count + 1))

    def copy(start: int, stop: int) -> tuple[int, int]:
        np.copyto(to[start:stop], bytes_[start:stop])
        return start, stop

    futures = [_pool(os.getpid()).submit(copy, *piece) for piece in others]
    try:
        yield copy(*own)
        yield from (future.result() for future in futures)
    finally:
        wait(futures)  # After an interrupt, the pinned memory may be freed or used again.


def fresh_copy(source: Array) -> Array:
    if source.nbytes < LARGE_BYTES:
        return source.copy()
    copy(result := np.empty_like(source), source)
    return result


def copy(destination: Array, source: Array) -> None:
    for _ in copy_in_pieces(destination, source):
        pass


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS - 1, "preheat-copy")
