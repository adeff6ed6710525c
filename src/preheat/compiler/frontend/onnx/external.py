"""Reads tensors that are stored beside the model."""

from __future__ import annotations

from collections.abc import Mapping

from preheat.errors import InvalidGraph
from preheat.sources import Source

_KEYS = frozenset({"location", "offset", "length", "checksum"})


def read_external(source: Source, entries: Mapping[str, str], size: int) -> memoryview:
    """The `size` bytes that a tensor's `external_data` entries point to."""
    if unknown := entries.keys() - _KEYS:
        raise InvalidGraph(f"its external data has the unknown key {min(unknown)!r}")
    offset, length = _count(entries, "offset"), _count(entries, "length")
    if length not in (0, size):
        raise InvalidGraph(f"its external data has length {length}, but its shape needs {size}")
    location = entries.get("location", "")
    data = source.external(location).view()
    if offset + size > len(data):
        raise InvalidGraph(f"it needs {offset + size} bytes of {location!r}, which has {len(data)}")
    return data[offset : offset + size]


def _count(entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise InvalidGraph(f"the {key} of its external data is {text!r}, not a number of bytes")
    return int(text)
