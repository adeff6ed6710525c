"""Serialises plans, without pickle. Only the code that wrote the bytes reads them.

The bytes are a line of JSON and then raw data. The JSON is a table with a row for each distinct
object: its type and then its parts, where `[n]` refers to an earlier row.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from preheat import dims, plan
from preheat.cache.blob_store import BlobStore, EntryKind
from preheat.dtypes import Array, DType

T = TypeVar("T")
_LONG_TEXT = 64

_CLASSES: dict[str, Any] = {
    value.__name__: value
    for value in (*vars(plan).values(), *vars(dims).values(), DType)
    if isinstance(value, type)
}
_DIM_PARTS = {
    dims.Symbol: ("name", "low", "high"),
    dims.Index: ("name", "extent"),
    dims.Compound: ("operator", "left", "right"),
    dims.Opaque: ("size",),
    dims.FloatExpr: ("operation", "bits", "operands"),
    dims.Truncated: ("real",),
    dims.Expr: ("terms",),
}


class Undecodable(Exception):
    """The bytes are not what `encode` writes."""


def encodable(kind: type[T]) -> type[T]:
    """Lets `encode` take a dataclass from outside `plan`. Import it before decoding one."""
    _CLASSES[kind.__name__] = kind
    return kind


def encode(value: object) -> bytes:
    encoder = _Encoder()
    encoder.refer((value,))
    return b"".join([b"[", ",".join(encoder.rows).encode(), b"]\n", encoder.raw])


def decode(data: bytes) -> Any:
    try:
        return _decode(data)
    except Exception as error:  # A class that is given the wrong parts may raise anything.
        raise Undecodable(repr(error)) from error


def recall(blobs: BlobStore, kind: EntryKind, key: str) -> Any:
    """Loads and decodes an entry. Gives `None` if it is missing or damaged."""
    with contextlib.suppress(Undecodable):
        return decode(data) if (data := blobs.get(kind, key)) else None
    return None


def _decode(data: bytes) -> Any:
    table, _, raw = data.partition(b"\n")
    makers: dict[str, Callable[..., object]] = _CLASSES | {
        "tuple": lambda *items: items,
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
        "bytes": lambda start, stop: raw[start:stop],
        "str": lambda encoded: encoded.decode(errors="surrogatepass"),
        "range": range,
        "array": _array,
        "strings": lambda shape, *items: np.array(items, object).reshape(shape),
    }
    made: list[Any] = []
    for kind, *parts in json.loads(table):
        made.append(makers[kind](*[made[x[0]] if type(x) is list else x for x in parts]))
    return made[-1][0]


def _array(dtype: DType, shape: tuple[int, ...], data: bytes) -> Array:
    return np.frombuffer(data, dtype.numpy).reshape(shape)


class _Encoder:
    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.raw = bytearray()
        self._starts: dict[bytes, int] = {}
        self._seen: dict[int, tuple[int, object]] = {}
        """The row of each object by its id. The object is kept, so that its id is not reused."""

    def refer(self, value: object) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) is str and len(value) < _LONG_TEXT:
            return value
        if id(value) not in self._seen:
            kind, parts = self._split(value)
            row = json.dumps([kind, *map(self.refer, parts)], separators=(",", ":"))
            self._seen[id(value)] = self.rows.setdefault(row, len(self.rows)), value
        return [self._seen[id(value)][0]]

    def _split(self, value: Any) -> tuple[str, Iterable[object]]:
        kind = type(value)
        if _CLASSES.get(kind.__name__) is kind:
            return kind.__name__, _arguments(value)
        match value:
            case tuple() | list():
                return "tuple", value
            case frozenset():
                return "frozenset", sorted(value, key=repr)
            case Mapping():
                return "dict", [part for item in value.items() for part in item]
            case str():
                return "str", [value.encode(errors="surrogatepass")]
            case range():
                return "range", (value.start, value.stop, value.step)
            case np.ndarray() if value.dtype.hasobject:
                return "strings", (value.shape, *value.flat)
            case np.ndarray():
                return "array", (DType.of(value), value.shape, value.tobytes())
            case bytes():
                if value not in self._starts:
                    self._starts[value] = len(self.raw)
                    self.raw += value
                return "bytes", (self._starts[value], self._starts[value] + len(value))
        raise AssertionError(f"a plan cannot hold a {kind.__name__} that `plan` does not export")


def _arguments(value: Any) -> Iterable[object]:
    """The constructor arguments that rebuild `value`."""
    if isinstance(value, enum.Enum):
        return [value.value]
    if isinstance(value, tuple):
        return value
    names = _DIM_PARTS.get(type(value)) or [field.name for field in dataclasses.fields(value)]
    return [getattr(value, name) for name in names]
