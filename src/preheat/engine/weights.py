"""Packed weights on their way to and from a blobs. A model's variants share them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from preheat.cache import BlobStore, digest
from preheat.cache.workers import MOST_THREADS, Workers
from preheat.dtypes import Array
from preheat.engine.locks import ProcessLock
from preheat.plan import Recipe
from preheat.runtime.memory import CACHE_LINE, aligned_empty, lay_out

Reference: TypeAlias = bytes | tuple[str, int]
"""A small weight itself, or the key and size of a large one."""

_SMALL_BYTES = 64 << 10


class Weights:
    """Each is a vector of bytes, which is all that a runtime asks of it."""

    def __init__(self) -> None:
        self._in_use: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        self._made: dict[str, Reference] = {}
        """By the digest of each recipe that has been followed."""
        self._held: list[Array] | None = None
        self._loading = ProcessLock()
        self._preloaded: list[object] = []

    def preload(self, references: Sequence[Reference], blobs: BlobStore) -> None:
        """Load them in the background, and hold them until `end_preload`."""
        held = self._preloaded

        def load() -> None:
            with contextlib.suppress(MemoryError):
                held.append(self.load(references, blobs))

        with contextlib.suppress(RuntimeError):  # The system may refuse a thread.
            threading.Thread(target=load, daemon=True).start()

    def end_preload(self) -> None:
        with self._loading():
            self._preloaded = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep them in memory meanwhile, even once they are on a device."""
        with self._loading():
            self._held = list(self._in_use.values())
        try:
            yield
        finally:
            self._held = None

    def adopt(
        self, makers: Iterable[Callable[[], Array]], blobs: BlobStore
    ) -> list[tuple[Reference, Array]]:
        """Shelve each weight while the next is packed, and return it in memory of its own."""
        from concurrent.futures import ThreadPoolExecutor

        adopted, writes = [], []
        with ThreadPoolExecutor(MOST_THREADS) as writers:
            for make in makers:
                reference, weight = self._obtain(make, blobs)
                adopted.append((reference, weight))
                if not isinstance(reference, bytes):
                    try:
                        writes.append(writers.submit(_shelve, reference[0], weight, blobs))
                    except RuntimeError:  # The system refuses a thread, or Python is exiting.
                        _shelve(reference[0], weight, blobs)
        for write in writes:
            write.result()
        return adopted

    def load(self, references: Sequence[Reference], blobs: BlobStore) -> list[Array] | None:
        """`None` if any is missing or damaged."""
        sizes = dict(x for x in references if not isinstance(x, bytes))
        with self._loading():
            found = {key: x for key in sizes if (x := self._in_use.get(key)) is not None}
            read = _allocate({key: size for key, size in sizes.items() if key not in found})
            if not _fill(read.items(), blobs):
                return None
            self._note(read)
        found |= read
        return [
            np.frombuffer(x, np.uint8) if isinstance(x, bytes) else found[x[0]] for x in references
        ]

    def _obtain(self, make: Callable[[], Array], blobs: BlobStore) -> tuple[Reference, Array]:
        """An earlier variant may have made it."""
        if not isinstance(make, Recipe):
            return self._own(make())
        if (given := make.ingredient).nbytes < _SMALL_BYTES or not given.flags.c_contiguous:
            return self._own(make())
        contents = given.reshape(-1).view(np.uint8).data
        recipe = digest(make.method, f"{given.dtype}{given.shape}", contents)
        if (known := self._made.get(recipe)) and (found := self.load([known], blobs)):
            return known, found[0]
        self._made[recipe], weight = self._own(make())
        return self._made[recipe], weight

    def _own(self, packed: Array) -> tuple[Reference, Array]:
        flat = np.ascontiguousarray(packed).reshape(-1).view(np.uint8)
        if flat.size < _SMALL_BYTES:
            return (data := flat.tobytes()), np.frombuffer(data, np.uint8)
        key = digest(flat.data)
        if (weight := self._in_use.get(key)) is None:
            weight = flat
            # What cannot be written is a view of the model's file, and would keep all of it.
            if not flat.flags.writeable or flat.ctypes.data % CACHE_LINE:
                np.copyto(weight := aligned_empty(flat.shape, np.uint8), flat)
            self._note({key: weight})
        return (key, flat.size), weight

    def _note(self, weights: Mapping[str, Array]) -> None:
        self._in_use.update(weights)
        if (held := self._held) is not None:
            held += weights.values()


def _shelve(key: str, weight: Array, blobs: BlobStore) -> None:
    if not blobs.holds("weights", key):
        blobs.put("weights", key, weight.data)


def _allocate(sizes: Mapping[str, int]) -> dict[str, Array]:
    """In one block, so that all of it can lie on huge pages."""
    *offsets, total = lay_out(sizes.values(), CACHE_LINE)
    block = aligned_empty([total], np.uint8)
    return {key: block[at : at + sizes[key]] for key, at in zip(sizes, offsets, strict=True)}


def _fill(weights: Iterable[tuple[str, Array]], blobs: BlobStore) -> bool:
    """Reading and checking release the GIL, and page faults are most of the cost."""
    missing: list[str] = []

    def read(taken: Iterator[tuple[str, Array]]) -> None:
        for key, weight in taken:
            if missing or not blobs.fill("weights", key, weight.data):
                missing.append(key)

    Workers(sorted(weights, key=lambda item: -item[1].size), read).join()
    return not missing
