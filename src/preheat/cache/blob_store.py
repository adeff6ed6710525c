"""Checksummed entries, wherever they lie: in the cache's folder, or in a bundle.

An entry is its data, followed by a checksum of its key and that data.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias, get_args

import xxhash

from preheat.cache.digests import Bytes
from preheat.cache.spans import Span

Kind: TypeAlias = Literal["models", "plans", "weights", "kernels", "tuning"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_CHECKSUM_BYTES = 16


class BlobStore(ABC):
    """Keys are digests. An entry that is damaged counts as missing."""

    @abstractmethod
    def entry(self, kind: Kind, key: str) -> Span:
        """Raises `OSError` if there is none."""

    def put_pieces(self, kind: Kind, key: str, pieces: Iterable[Bytes]) -> bool:
        """Whether the entry could be written."""
        return False

    def put(self, kind: Kind, key: str, data: Bytes) -> bool:
        return self.put_pieces(kind, key, [data])

    def unchecked(self, kind: Kind, key: str) -> Span | None:
        """An entry's data, for a caller who knows what it should be."""
        with contextlib.suppress(OSError):
            return _split(self.entry(kind, key))[0]
        return None

    def get(self, kind: Kind, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            span, checksum = _split(self.entry(kind, key))
            if _checksum(key, [data := span.read()]) == checksum.read():
                return bytes(data)
        return None

    def fill(self, kind: Kind, key: str, buffer: memoryview) -> bool:
        """Read an entry of known size straight into its place."""
        with contextlib.suppress(OSError):
            span, checksum = _split(self.entry(kind, key))
            if span.size == len(buffer):
                span.fill(buffer)
                return _checksum(key, [buffer]) == checksum.read()
        return False

    def holds(self, kind: Kind, key: str) -> bool:
        with contextlib.suppress(OSError):
            span, checksum = _split(self.entry(kind, key))
            return _checksum(key, span.pieces()) == checksum.read()
        return False


def sealed(key: str, pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """An entry, from its data."""
    state = xxhash.xxh3_128(key.encode())
    for piece in pieces:
        state.update(piece)
        yield piece
    yield state.digest()


def _checksum(key: str, pieces: Iterable[Bytes]) -> Bytes:
    *_, checksum = sealed(key, pieces)
    return checksum


def _split(entry: Span) -> tuple[Span, Span]:
    size = entry.size - _CHECKSUM_BYTES
    return entry.part(0, size), entry.part(size, _CHECKSUM_BYTES)
