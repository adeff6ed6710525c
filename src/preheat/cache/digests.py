"""Short names for contents."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TypeAlias

import xxhash

Bytes: TypeAlias = bytes | bytearray | memoryview


def digest(*parts: Bytes | str | int) -> str:
    """32 hex digits, which depend on where each part ends too."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = str(part).encode(errors="surrogatepass") if isinstance(part, str | int) else part
        state.update(b"%d:" % memoryview(data).nbytes)
        state.update(data)
    return state.hexdigest()


@functools.cache
def own_digest() -> str:
    """Of preheat's source, so that neither a new release nor an edit meets an old plan."""
    package = Path(__file__).parents[1]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".ll"))
    return digest(*(path.read_bytes() for path in sources))
