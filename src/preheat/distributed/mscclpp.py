"""Tuned collectives in the JSON layout of MSCCL++'s tuner, which passes over our extra fields."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from preheat.cache import json_fields as fields
from preheat.distributed.algorithms import NCCL
from preheat.distributed.choices import Entry, Hardware
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind

VERSION = 1
_FAMILIES = "GB300", "GB200", "MI300X", "H100", "A100"


class Config(NamedTuple):
    """An entry as the file has it, whose algorithm may not be one of ours."""

    size: int
    algorithm: str
    blocks: int | None
    threads: int | None


class Profile(NamedTuple):
    conditions: dict[str, str | int]
    """What it does not mention matches anything."""
    collectives: dict[str, list[Config]]


def sku_of(device: str) -> str:
    name = device.upper()
    return next((x for x in _FAMILIES if x in name), "_".join(re.findall("[A-Z0-9]+", name)))


def configs_for(
    profiles: Sequence[Profile], hardware: Hardware, kind: CollectiveKind, dtype: DType
) -> list[Config]:
    """Those of the most specific profile that has any. Of equals, the last counts."""
    here = _conditions(hardware, dtype).items()
    fitting = [x for x in profiles if x.conditions.items() <= here and x.collectives.get(kind)]
    best = max(reversed(fitting), key=lambda x: len(x.conditions), default=None)
    return best.collectives[kind] if best else []


def summary(profiles: Sequence[Profile]) -> str:
    def described(profile: Profile) -> str:
        conditions = ", ".join(f"{name} {x}" for name, x in profile.conditions.items())
        return f"{', '.join(profile.collectives) or 'nothing'} for {conditions or 'any GPUs'}"

    return "; ".join(map(described, profiles)) or "no profiles"


def encode(
    hardware: Hardware, tuned: Mapping[DType, Mapping[CollectiveKind, Sequence[Entry]]]
) -> str:
    profiles = [
        _conditions(hardware, dtype) | {"collectives": collectives}
        for dtype, by_kind in tuned.items()
        if (collectives := {kind: list(map(_encoded, x)) for kind, x in by_kind.items() if x})
    ]
    return json.dumps({"version": VERSION, "profiles": profiles}, indent=2) + "\n"


def decode(data: bytes, source: str) -> list[Profile]:
    """All the profiles, or an error that blames `source`."""
    document = fields.parse(data, source)
    if not isinstance(document, dict) or "profiles" not in document:
        raise InvalidArgument(
            f'{source} does not hold tuned collectives: it has no "profiles". '
            "`preheat tune-collectives --export` writes such a file, as does MSCCL++."
        )
    if (version := fields.optional(document, "version", fields.count, source)) not in (
        None,
        VERSION,
    ):
        raise InvalidArgument(
            f"{source} has version {version}, and this release of preheat reads version {VERSION}."
        )
    return [_profile(*x) for x in _objects(document, "profiles", source, "profile")]


def _conditions(hardware: Hardware, dtype: DType) -> dict[str, Any]:
    sku, scale = sku_of(hardware.device), hardware.ranks
    return {"sku": sku, "scale": scale, "dtype": str(dtype), "topology": hardware.topology}


def _encoded(entry: Entry) -> dict[str, Any]:
    choice = entry.choice
    shape = {} if choice == NCCL else {"nblocks": choice.blocks, "nthreads": choice.threads}
    time = {"time_us": entry.microseconds} if entry.microseconds else {}
    return {"message_size": entry.size, "algorithm": choice.algorithm.value, **shape, **time}


def _profile(raw: Mapping[str, Any], source: str) -> Profile:
    given = {name: fields.optional(raw, name, read, source) for name, read in _CONDITIONS.items()}
    listed = fields.required(raw, "collectives", fields.mapping, source)
    collectives = {name: _configs(listed, name, source) for name in listed}
    return Profile({name: x for name, x in given.items() if x is not None}, collectives)


def _configs(collectives: Mapping[str, Any], name: str, source: str) -> list[Config]:
    is_wrapped = isinstance(collectives[name], dict)
    holder, key = (collectives[name], "configs") if is_wrapped else (collectives, name)
    by_size: dict[int, Config] = {}
    for raw, place in _objects(holder, key, source, f"{name} entry"):
        config = Config(
            fields.required(raw, "message_size", _positive, place),
            fields.required(raw, "algorithm", fields.word, place),
            fields.optional(raw, "nblocks", fields.count, place),
            fields.optional(raw, "nthreads", fields.count, place),
        )
        if by_size.setdefault(config.size, config) != config:
            raise InvalidArgument(f"{place} gives a second choice for {config.size} bytes.")
    return sorted(by_size.values())


def _objects(
    holder: Mapping[str, Any], name: str, source: str, each: str
) -> Iterator[tuple[Mapping[str, Any], str]]:
    for number, raw in enumerate(fields.required(holder, name, fields.sequence, source), 1):
        place = f"{source.rstrip(',')}, {each} {number},"
        yield fields.as_object(raw, place), place


def _positive(value: object) -> int:
    if not (number := fields.count(value)):
        raise TypeError("1 or more")
    return number


def _dtype(value: object) -> object:
    if value not in [str(dtype) for dtype in COLLECTIVE_TYPES]:
        raise TypeError("float32, float16 or bfloat16")
    return value


_CONDITIONS: dict[str, Callable[[Any], Any]] = {
    "sku": lambda value: sku_of(fields.text(value)),
    "scale": _positive,
    "dtype": _dtype,
    "topology": fields.word,
}
