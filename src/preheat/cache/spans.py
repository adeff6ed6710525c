"""Byte ranges of open files, which any thread or forked process can read."""

from __future__ import annotations

import errno
import io
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_PIECE_BYTES = 1 << 20


class OpenFile:
    """A file that stays readable if it is deleted, and closes when collected. Raises `OSError`."""

    def __init__(self, file: Path | int) -> None:
        self._file = io.FileIO(file)
        weakref.finalize(self, self._file.close)
        self._position = threading.Lock()

    def fileno(self) -> int:
        return self._file.fileno()

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def whole(self) -> Span:
        return Span(self, 0, self.status().st_size)

    def drain(self) -> bytes:
        """Reads a pipe to its end."""
        return self._file.readall()

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer[: 1 << 30]], offset)
        with self._position:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0


@dataclass(frozen=True)
class Span:
    """A range of a file or of memory. Reading raises `OSError`, also if the file has shrunk."""

    source: OpenFile | bytes | memoryview
    start: int
    size: int

    def part(self, start: int, size: int) -> Span:
        if not 0 <= start <= start + size <= self.size:
            raise _too_short()
        return Span(self.source, self.start + start, size)

    def fill(self, buffer: memoryview) -> None:
        """Reads the span into `buffer`, which has the same size."""
        if not isinstance(self.source, OpenFile):
            buffer[:] = self.read()
            return
        done = 0
        while done < self.size:
            if not (count := self.source.read_into(buffer[done:], self.start + done)):
                raise _too_short()
            done += count

    def read(self) -> memoryview:
        if not isinstance(self.source, OpenFile):
            return memoryview(self.source)[self.start : self.start + self.size]
        self.fill(buffer := memoryview(bytearray(self.size)))
        return buffer.toreadonly()

    def pieces(self, size: int = _PIECE_BYTES) -> Iterator[memoryview]:
        """Yields the span in chunks of `size`. Each is valid until the next is asked for."""
        return (piece for _, piece in self.blocks(range(0, self.size, size), size))

    def blocks(self, starts: Iterable[int], size: int) -> Iterator[tuple[int, memoryview]]:
        """Yields each start with up to `size` bytes from there, valid until the next is yielded."""
        is_file = isinstance(self.source, OpenFile)
        buffer = memoryview(bytearray(min(self.size, size) if is_file else 0))
        for start in starts:
            part = self.part(start, min(size, self.size - start))
            if is_file:
                part.fill(buffer[: part.size])
            yield start, buffer[: part.size] if is_file else part.read()


def _too_short() -> OSError:
    return OSError(errno.EIO, "it ends too soon")
