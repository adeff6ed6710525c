"""Tuning results as JSON. Users keep these files, so every later release must read version 1."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields

from preheat.errors import InvalidArgument

FORMAT = "preheat-tuning"
VERSION = 1


@dataclass(frozen=True)
class TuningResult:
    """The fastest configuration of one kernel, on one model of device, at one size."""

    target: str
    device: str
    kernel: str
    """A digest of its structure, its types and its template's version."""
    work: int
    """The size that was timed, in the template's own measure."""
    algorithm: str
    choice: Mapping[str, int]
    """`algorithm` names the configuration's class, and `choice` holds its fields."""
    problem: str = ""
    """A description for people. Nothing depends on it, or on the two times."""
    rule_microseconds: float = 0.0
    microseconds: float = 0.0
    complete: bool = True
    """False if time ran out before every candidate was tried."""


def encode(results: Iterable[TuningResult]) -> str:
    ordered = sorted(results, key=lambda x: (x.target, x.device, x.kernel, x.work))
    document = {"format": FORMAT, "version": VERSION, "results": list(map(asdict, ordered))}
    return json.dumps(document, indent=2) + "\n"


def decode(data: bytes, source: str) -> list[TuningResult]:
    """Reads a user's file, whole or not at all. `source` names it in errors."""
    import msgspec

    from preheat.cache.tuning_schema import FileV1, Header
    from preheat.checked_json import convert, parse

    document = parse(data, source)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidArgument(
            f'{source} is not a tuning file: it lacks "format": "{FORMAT}". '
            "`preheat tune --export` writes one."
        )
    if (version := convert(document, Header, source).version) != VERSION:
        raise InvalidArgument(
            f"{source} is a tuning file of version {version}, and this release of preheat reads "
            f"version {VERSION}. Upgrade preheat."
        )
    return [
        TuningResult(**msgspec.structs.asdict(x)) for x in convert(document, FileV1, source).results
    ]


def decode_stored(data: bytes) -> list[TuningResult]:
    """Reads what `encode` wrote to the cache, where a checksum stands in for validation.

    A later release's version gives no results, and its extra fields are ignored.
    """
    if (document := json.loads(data))["version"] != VERSION:
        return []
    known = {field.name for field in fields(TuningResult)}
    for entry in document["results"]:
        entry["choice"] = dict(sorted(entry["choice"].items()))
    return [TuningResult(**{k: x[k] for k in known & x.keys()}) for x in document["results"]]
