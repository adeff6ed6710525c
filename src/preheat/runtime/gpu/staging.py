"""Moves arrays to and from pinned memory."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from preheat.dtypes import Array
from preheat.errors import EPFail

if TYPE_CHECKING:
    from preheat.runtime.cpu.copying import Copier

SHARED_BYTES = 256 << 10
"""From this size on, several threads share a copy."""
PIECE_BYTES = 2 << 20
"""An input crosses the bus in pieces of at least this size, each while the next is copied."""

_has_copiers = threading.Event()


class StagingBuffer:
    """One tensor's place in pinned memory."""

    def __init__(self, view: Array, *, is_input: bool) -> None:
        self.view, self._is_input = view, is_input
        self._is_large = view.nbytes >= SHARED_BYTES
        self._whole = ((0, view.nbytes),)
        self._copier: Copier | None = None
        if self._is_large:
            loading()

    def put(self, feed: Array) -> Iterable[tuple[int, int]]:
        """The range of bytes of each piece, which is there once it has been iterated over."""
        if self._is_large:
            return self._copy(self.view, feed)
        self.view[...] = feed
        return self._whole

    def take(self, target: Array | None = None) -> Array:
        """A copy, in `target` or in a new array."""
        if target is None and not self._is_large:
            return self.view.copy()
        target = np.empty_like(self.view) if target is None else target
        for _ in self._copy(target, self.view):
            pass
        return target

    def _copy(self, destination: Array, source: Array) -> Iterable[tuple[int, int]]:
        is_shared = self._is_large and _has_copiers.is_set()
        if is_shared and _lie_alike(destination, source) and destination.flags.writeable:
            self._copier = self._copier or self._make_copier()
            return self._copier.pieces(destination, source)
        np.copyto(destination, source)
        return self._whole

    def _make_copier(self) -> Copier:
        from preheat.runtime.cpu.copying import Copier, starts_on_line

        size, for_device = self.view.nbytes, self._is_input and starts_on_line(self.view)
        return Copier(size, PIECE_BYTES if self._is_input else size, for_device=for_device)


def _lie_alike(a: Array, b: Array) -> bool:
    are_contiguous = a.flags.c_contiguous and b.flags.c_contiguous
    return are_contiguous and a.dtype == b.dtype and a.shape == b.shape


@cache
def loading() -> threading.Thread:
    """Loading LLVM would stall a call, so NumPy copies until another thread has done that."""

    def load() -> None:
        # There is no code for this processor, or none may be run.
        with contextlib.suppress(ImportError, OSError, RuntimeError, EPFail):
            from preheat.runtime.cpu import copying

            copying.load()
            _has_copiers.set()

    (thread := threading.Thread(target=load, name="preheat-load")).start()
    return thread
