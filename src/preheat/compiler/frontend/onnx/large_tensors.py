"""Lifts large tensors' data out of a serialised model, since protobuf copies all that it parses."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

_LARGE_BYTES = 16 << 10
_DEEPEST = 100
"""Protobuf's own limit on nesting."""

# The numbers of the fields that lead from each kind of message towards `raw_data`.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "data"},
}
_MOST_FIELDS = {"attribute": 16, "tensor": 64}
"""More than these are the entries of a long list, as in a tree ensemble, and are left unread."""
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def lift_tensors(model: memoryview) -> tuple[bytes, dict[bytes, memoryview]]:
    """The model with a random token in place of each large `raw_data`, and what each stands for.

    Raises `ValueError` for what it cannot follow.
    """
    lifted: dict[bytes, memoryview] = {}
    return _rewrite(model, "model", 0, lifted), lifted


def _rewrite(message: memoryview, kind: str, depth: int, lifted: dict[bytes, memoryview]) -> bytes:
    if depth > _DEEPEST:
        raise ValueError("nested too deeply")
    if kind == "data":
        lifted[token := os.urandom(16)] = message
        return token
    pieces: list[bytes | memoryview] = []
    done = 0
    for number, length_at, start, stop in _delimited_fields(message, _MOST_FIELDS.get(kind)):
        if stop - start >= _LARGE_BYTES and (inner := _ROUTES[kind].get(number)):
            body = _rewrite(message[start:stop], inner, depth + 1, lifted)
            pieces += message[done:length_at], _as_varint(len(body)), body
            done = stop
    return b"".join([*pieces, message[done:]])


def _delimited_fields(message: memoryview, most: int | None) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, where its length is, and where its body starts and stops."""
    position = 0
    for _field in itertools.islice(itertools.count(), most):
        if position >= len(message):
            return
        tag, after_tag = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _DELIMITED:
            length, start = _varint(message, after_tag)
            if (position := start + length) > len(message):
                raise ValueError("a field overruns its message")
            yield number, after_tag, start, position
        elif wire_type == _VARINT:
            _, position = _varint(message, after_tag)
        elif wire_type in _FIXED_BYTES:
            position = after_tag + _FIXED_BYTES[wire_type]
        else:
            raise ValueError("an unknown wire type")


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number does not end")


def _as_varint(value: int) -> bytes:
    *low, top = (value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7))
    return bytes([*(digit | 0x80 for digit in low), top])
