"""Tuning results as JSON. Users keep these files, so every later release must read version 1."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from preheat.errors import InvalidArgument

FORMAT = "preheat-tuning"
VERSION = 1


@dataclass(frozen=True)
class Result:
    """The fastest configuration of one kernel, on one model of device, at one size."""

    target: str
    device: str
    kernel: str
    """A digest of its structure, its types and its template's version."""
    work: int
    """The size that was timed, in the template's own measure."""
    algorithm: str
    choice: Mapping[str, int]
    """The name of the configuration's class, and its fields."""
    problem: str = ""
    """This and the times are only for people."""
    rule_microseconds: float = 0.0
    microseconds: float = 0.0
    complete: bool = True
    """False if time ran out before every candidate was tried."""


def encode(results: Iterable[Result]) -> str:
    ordered = sorted(results, key=lambda x: (x.target, x.device, x.kernel, x.work))
    document = {"format": FORMAT, "version": VERSION, "results": list(map(asdict, ordered))}
    return json.dumps(document, indent=2) + "\n"


def decode(data: bytes, source: str) -> list[Result]:
    """All the results, or an error that blames `source`. Fields not known here are passed over."""
    if not data.strip():
        raise InvalidArgument(f"{source} is empty.")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{source} cannot be read as JSON: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidArgument(
            f'{source} is not a tuning file: it lacks "format": "{FORMAT}". '
            "`preheat tune --export` writes one."
        )
    if (version := _field(document, "version", _count, source)) != VERSION:
        raise InvalidArgument(
            f"{source} is a tuning file of version {version}, and this release of preheat reads "
            f"version {VERSION}. Upgrade preheat."
        )
    entries = _field(document, "results", _list, source)
    return [_result(entry, f"{source}, result {n},") for n, entry in enumerate(entries, 1)]


def _result(entry: object, source: str) -> Result:
    if not isinstance(entry, dict):
        raise InvalidArgument(f"{source} must be an object, not {json.dumps(entry):.60}.")
    wanted = _REQUIRED | {x: read for x, read in _OPTIONAL.items() if entry.get(x) is not None}
    return Result(**{name: _field(entry, name, read, source) for name, read in wanted.items()})


def _field(entry: Mapping[str, Any], name: str, read: Callable[[Any], Any], source: str) -> Any:
    if name not in entry:
        raise InvalidArgument(f'{source} has no "{name}".')
    try:
        return read(entry[name])
    except TypeError as expected:
        found = json.dumps(entry[name])
        raise InvalidArgument(f'{source} has "{name}": {found:.60}, not {expected}.') from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise ValueError(f'"{name}" is given twice, with different values')
        found[name] = value
    return found


def _of_type(kind: type, expected: str) -> Callable[[object], Any]:
    def read(value: object) -> object:
        if not isinstance(value, kind):
            raise TypeError(expected)
        return value

    return read


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 2**63:
        raise TypeError("a number that is 0 or more")
    return float(value)


def _count(value: Any) -> int:
    """Some JSON tools write 64 as 64.0."""
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != math.floor(value):
        raise TypeError("a whole number that is 0 or more")
    return int(value)


def _choice(value: object) -> dict[str, int]:
    try:
        return {name: _count(x) for name, x in sorted(_of_type(dict, "")(value).items())}
    except TypeError:
        raise TypeError("an object of whole numbers") from None


def _word(value: object) -> str:
    """A stray space or accent would make a result that never applies, and say nothing."""
    if not (isinstance(value, str) and re.fullmatch(r"\w+", value, re.ASCII)):
        raise TypeError("a word of ASCII letters and digits")
    return value


_text, _list = _of_type(str, "text"), _of_type(list, "a list")
_REQUIRED: dict[str, Callable[[Any], Any]] = {
    "target": _word,
    "device": _text,
    "kernel": _word,
    "work": _count,
    "algorithm": _word,
    "choice": _choice,
}
_OPTIONAL: dict[str, Callable[[Any], Any]] = {
    "problem": _text,
    "rule_microseconds": _number,
    "microseconds": _number,
    "complete": _of_type(bool, "true or false"),
}
