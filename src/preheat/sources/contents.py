"""A file's contents as they were when a session opened it, whatever becomes of the file."""

from __future__ import annotations

import contextlib
import errno
import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import xxhash

from preheat.cache import Span, Store
from preheat.errors import Fail


class Contents(Protocol):
    @property
    def digest(self) -> str: ...

    def view(self) -> memoryview: ...

    def release(self) -> None:
        """Stop the pages that have been read from counting as this process's memory."""

    def forget(self) -> None:
        """No view will be wanted for a while. Those that exist stay valid."""


class InMemory:
    def __init__(self, data: bytes | memoryview) -> None:
        self._view = memoryview(data)
        self._digest = ""

    @property
    def digest(self) -> str:
        self._digest = self._digest or xxhash.xxh3_128_hexdigest(self._view)
        return self._digest

    def view(self) -> memoryview:
        return self._view

    def release(self) -> None:
        pass

    def forget(self) -> None:
        pass


class OnDisk:
    """Holds the store's copy open, so it costs no memory and survives the copy's deletion.

    Reading a mapped file that has been truncated kills the process. So what is mapped is a further
    copy, which has no name, and lasts only as long as something is being compiled from it.
    """

    def __init__(
        self, original: Span, digest: str, reopen: Callable[[], Span], name: str, store: Store
    ) -> None:
        self.digest = digest
        self._reopen, self._name, self._store = reopen, name, store
        self._mapping: mmap.mmap | None = None
        self._copy = store.unchecked("models", digest)
        if self._copy is None or self._copy.size != original.size:
            self._keep(original)

    def view(self) -> memoryview:
        mapping = self._mapping = self._mapping or self._map_again()
        return memoryview(mapping).toreadonly()

    def release(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED") and (mapping := self._mapping):
            with contextlib.suppress(OSError):  # Locked pages stay.
                mapping.madvise(mmap.MADV_DONTNEED)

    def forget(self) -> None:
        if self._copy is not None:
            self._mapping = None

    def _keep(self, original: Span) -> None:
        store, self._copy = self._store, None
        fits = original.size <= store.capacity // 2
        if fits and store.put_pieces("models", self.digest, self._checked(original)):
            self._copy = store.unchecked("models", self.digest)
        if self._copy is None:
            self._mapping = self._map(original)

    def _map_again(self) -> mmap.mmap:
        if self._copy is not None:
            with contextlib.suppress(OSError):
                return self._map(self._copy)
        try:  # The last resort. The digest shows whether the file is still the same.
            self._keep(original := self._reopen())
            return self._mapping or self._map(original)
        except OSError:
            raise Fail(
                f"This call needs compiling, but {self._name} has changed since the session was "
                f"created, and its copy in {self._store.folder} is damaged. "
                "Create the session again."
            ) from None

    def _map(self, span: Span) -> mmap.mmap:
        folders: list[Path | None] = [self._store.folder, None]
        for folder in folders:
            try:
                with tempfile.TemporaryFile(dir=folder) as file:
                    file.writelines(self._checked(span))
                    file.flush()
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                if error.errno == errno.ESTALE:
                    raise
        # Python shares an anonymous mapping, so `release` cannot wipe it.
        mapping = mmap.mmap(-1, span.size or 1)
        for piece in self._checked(span):
            mapping.write(piece)
        return mapping

    def _checked(self, span: Span) -> Iterator[memoryview]:
        state = xxhash.xxh3_128()
        for piece in span.pieces():
            state.update(piece)
            yield piece
        if state.hexdigest() != self.digest:
            raise OSError(errno.ESTALE, "it is damaged, or changed while it was being read")
