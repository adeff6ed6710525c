"""The digests of large files, remembered so that a start need not read them."""

from __future__ import annotations

import os
import time

import xxhash

from preheat.cache import OpenFile, Store, digest

_SETTLED_NS = 2_100_000_000
"""The coarsest file systems keep times to 2 s, and hide a second change within one tick."""


def file_digest(file: OpenFile, path: str, store: Store) -> str:
    now, status = time.time_ns(), file.status()
    key = _stamp(path, status)
    if (known := store.get("files", key)) is not None:
        return known.decode()
    state = xxhash.xxh3_128()
    for piece in file.whole().pieces():
        state.update(piece)
    is_settled = now - status.st_ctime_ns > _SETTLED_NS and _stamp(path, file.status()) == key
    # Only the time of change cannot be set back, and Python does not give it on Windows.
    if is_settled and os.name == "posix":
        store.put("files", key, state.hexdigest().encode())
    return state.hexdigest()


def _stamp(path: str, status: os.stat_result) -> str:
    times = status.st_mtime_ns, status.st_ctime_ns
    return digest(path, status.st_dev, status.st_ino, status.st_size, *times)
