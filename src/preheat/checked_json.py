"""Reads users' JSON into msgspec types, with errors that name the file, the place and the cause.

Importing msgspec adds some 4% to `import preheat`, so a session's warm start never imports this.
"""

from __future__ import annotations

import json
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

from preheat.errors import Misuse

T = TypeVar("T")
_LARGEST = 2**63 - 1

Count: TypeAlias = Annotated[int, Meta(ge=0, le=_LARGEST)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=_LARGEST)]
Word: TypeAlias = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_]+\Z")]
"""A name to match on. With a stray space or accent it would silently match nothing."""


def parse(data: bytes, source: str) -> Any:
    """Unlike msgspec's parser, this gives an error's line, and refuses keys that conflict."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Misuse(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise Misuse(f"{source} is empty.")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Misuse(f"{source} cannot be read as JSON: {error}.") from None


def convert(tree: object, schema: type[T], source: str, at: str = "") -> T:
    """Checks parsed JSON against `schema`. `at` is its path, if it is part of a document.

    Unknown members are ignored, a null member counts as absent, and 64.0 counts as 64.
    """
    try:
        return msgspec.convert(_normalized(tree), schema)
    except RecursionError:
        raise Misuse(f"{source} is nested too deeply.") from None
    except UnicodeEncodeError as error:  # JSON can escape half of a surrogate pair.
        raise Misuse(f"{source} holds {error.object!a:.60}, which is not valid Unicode.") from None
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        place = (at + path.removesuffix("`")).removeprefix(".") or "the top level"
        raise Misuse(f"{source} is invalid at {place}: {cause}.") from None


def _normalized(tree: object) -> object:
    match tree:
        case dict():
            return {key: _normalized(value) for key, value in tree.items() if value is not None}
        case list():
            return list(map(_normalized, tree))
        case float() if tree.is_integer() and abs(tree) <= _LARGEST:
            return int(tree)
    return tree


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise ValueError(f'"{name}" is given twice, with different values')
        found[name] = value
    return found
