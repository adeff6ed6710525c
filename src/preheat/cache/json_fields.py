"""Reading the JSON that users keep, with errors that name the place and the value.

A reader gives a field's value, or raises `TypeError` with what it expected.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from preheat.errors import InvalidArgument


def parse(data: bytes, source: str) -> Any:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgument(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise InvalidArgument(f"{source} is empty.")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{source} cannot be read as JSON: {error}.") from None


def as_object(entry: object, source: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise InvalidArgument(f"{source} must be an object, not {json.dumps(entry):.60}.")
    return entry


def required(entry: Mapping[str, Any], name: str, read: Callable[[Any], Any], source: str) -> Any:
    if name not in entry:
        raise InvalidArgument(f'{source} has no "{name}".')
    try:
        return read(entry[name])
    except TypeError as expected:
        found = json.dumps(entry[name])
        raise InvalidArgument(f'{source} has "{name}": {found:.60}, not {expected}.') from None


def optional(entry: Mapping[str, Any], name: str, read: Callable[[Any], Any], source: str) -> Any:
    return None if entry.get(name) is None else required(entry, name, read, source)


def number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 2**63:
        raise TypeError("a number that is 0 or more")
    return float(value)


def count(value: Any) -> int:
    """Some JSON tools write 64 as 64.0."""
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != math.floor(value):
        raise TypeError("a whole number that is 0 or more")
    return int(value)


def word(value: object) -> str:
    """A stray space or accent would make a result that never applies, and say nothing."""
    if not (isinstance(value, str) and re.fullmatch(r"\w+", value, re.ASCII)):
        raise TypeError("a word of ASCII letters and digits")
    return value


def _of_type(kind: type, expected: str) -> Callable[[object], Any]:
    def read(value: object) -> object:
        if not isinstance(value, kind):
            raise TypeError(expected)
        return value

    return read


text, boolean = _of_type(str, "text"), _of_type(bool, "true or false")
sequence, mapping = _of_type(list, "a list"), _of_type(dict, "an object")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise ValueError(f'"{name}" is given twice, with different values')
        found[name] = value
    return found
