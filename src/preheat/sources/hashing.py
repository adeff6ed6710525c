"""The digest of a model's file: a hash of its blocks' hashes, so that threads can share the work.

It is taken from the contents at every start. A write through a memory mapping need not change a
file's times, so nothing short of reading it shows that a file is the same.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator

import xxhash

from preheat.cache import Span, digest
from preheat.cache.workers import Workers

BLOCK_BYTES = 4 << 20
"""A thread waits for the GIL twice in each block, so smaller ones would stall behind imports."""


class Hashing:
    """Hashes a span in the background."""

    def __init__(self, span: Span) -> None:
        starts = range(0, span.size, BLOCK_BYTES)
        self._hashes = hashes = [b""] * len(starts)

        def work(taken: Iterator[int]) -> None:
            for start, block in span.blocks(taken, BLOCK_BYTES):
                hashes[start // BLOCK_BYTES] = _hash(block)

        self._workers = Workers(starts, work)

    def result(self) -> str:
        """Raises `OSError` if the span cannot be read."""
        self._workers.join()
        return digest(b"".join(self._hashes))


def checked_blocks(span: Span, expected: str) -> Iterator[memoryview]:
    """All of a span, in order. After the last block, a wrong digest raises `OSError`."""
    hashes = []
    for block in span.pieces(BLOCK_BYTES):
        hashes.append(_hash(block))
        yield block
    if digest(b"".join(hashes)) != expected:
        raise OSError(errno.ESTALE, "it is damaged, or changed while it was being read")


def _hash(block: memoryview) -> bytes:
    state = xxhash.xxh3_128()
    state.update(block)  # Unlike the one-shot functions, this releases the GIL in every version.
    return state.digest()
