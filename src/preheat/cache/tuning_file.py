"""Tuning results as JSON. Users keep these files, so every later release must read version 1."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from preheat.cache import json_fields as fields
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
    document = fields.parse(data, source)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidArgument(
            f'{source} is not a tuning file: it lacks "format": "{FORMAT}". '
            "`preheat tune --export` writes one."
        )
    if (version := fields.required(document, "version", fields.count, source)) != VERSION:
        raise InvalidArgument(
            f"{source} is a tuning file of version {version}, and this release of preheat reads "
            f"version {VERSION}. Upgrade preheat."
        )
    entries = fields.required(document, "results", fields.sequence, source)
    return [_result(entry, f"{source}, result {n},") for n, entry in enumerate(entries, 1)]


def _result(raw: object, source: str) -> Result:
    entry = fields.as_object(raw, source)
    wanted = _REQUIRED | {x: read for x, read in _OPTIONAL.items() if entry.get(x) is not None}
    return Result(**{x: fields.required(entry, x, read, source) for x, read in wanted.items()})


def _choice(value: object) -> dict[str, int]:
    try:
        return {name: fields.count(x) for name, x in sorted(fields.mapping(value).items())}
    except TypeError:
        raise TypeError("an object of whole numbers") from None


def _target(value: object) -> str:
    """Such as sm_90 or avx512-vnni."""
    return "-".join(map(fields.word, fields.text(value).split("-")))


_REQUIRED: dict[str, Callable[[Any], Any]] = {
    "target": _target,
    "device": fields.text,
    "kernel": fields.word,
    "work": fields.count,
    "algorithm": fields.word,
    "choice": _choice,
}
_OPTIONAL: dict[str, Callable[[Any], Any]] = {
    "problem": fields.text,
    "rule_microseconds": fields.number,
    "microseconds": fields.number,
    "complete": fields.boolean,
}
