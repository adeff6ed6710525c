"""The collectives' tuning file, in the JSON layout of MSCCL++, which ignores our extra fields."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, field

from preheat.checked_json import Count, Positive, Word, convert, parse
from preheat.distributed.algorithms import NCCL
from preheat.distributed.choices import Hardware, TunedChoice
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind

VERSION = 1
_FAMILIES = "GB300", "GB200", "MI300X", "H100", "A100"
_DTYPES = "|".join(map(str, COLLECTIVE_TYPES))


class FileEntry(Struct, frozen=True):
    """The choice for one message size, as the file has it. The algorithm may not be one of ours."""

    size: Positive = field(name="message_size")
    algorithm: Word
    blocks: Count | None = field(name="nblocks", default=None)
    threads: Count | None = field(name="nthreads", default=None)


class FileProfile(NamedTuple):
    """The entries of each collective, smallest first, for the hardware that meets `conditions`."""

    conditions: dict[str, str | int]
    """A condition that is left out matches anything."""
    collectives: dict[str, list[FileEntry]]


class _Header(Struct):
    version: Count = VERSION


class _Profile(Struct):
    collectives: dict[str, Any]
    sku: str | None = None
    scale: Positive | None = None
    dtype: Annotated[str, Meta(pattern=rf"^({_DTYPES})\Z")] | None = None
    topology: Word | None = None


class _File(Struct):
    profiles: list[_Profile]


def sku_of(device: str) -> str:
    name = device.upper()
    return next((x for x in _FAMILIES if x in name), "_".join(re.findall("[A-Z0-9]+", name)))


def configs_for(
    profiles: Sequence[FileProfile], hardware: Hardware, kind: CollectiveKind, dtype: DType
) -> list[FileEntry]:
    """The entries of the most specific matching profile that has any. The last wins a tie."""
    here = _conditions(hardware, dtype).items()
    fitting = [x for x in profiles if x.conditions.items() <= here and x.collectives.get(kind)]
    best = max(reversed(fitting), key=lambda x: len(x.conditions), default=None)
    return best.collectives[kind] if best else []


def summary(profiles: Sequence[FileProfile]) -> str:
    def described(profile: FileProfile) -> str:
        conditions = ", ".join(f"{name} {x}" for name, x in profile.conditions.items())
        return f"{', '.join(profile.collectives) or 'nothing'} for {conditions or 'any GPUs'}"

    return "; ".join(map(described, profiles)) or "no profiles"


def encode(
    hardware: Hardware, tuned: Mapping[DType, Mapping[CollectiveKind, Sequence[TunedChoice]]]
) -> str:
    profiles = [
        _conditions(hardware, dtype) | {"collectives": collectives}
        for dtype, by_kind in tuned.items()
        if (collectives := {kind: list(map(_encoded, x)) for kind, x in by_kind.items() if x})
    ]
    return json.dumps({"version": VERSION, "profiles": profiles}, indent=2) + "\n"


def decode(data: bytes, source: str) -> list[FileProfile]:
    """Reads a user's file, whole or not at all. `source` names it in errors."""
    document = parse(data, source)
    if not isinstance(document, dict) or "profiles" not in document:
        raise InvalidArgument(
            f'{source} does not hold tuned collectives: it has no "profiles". '
            "`preheat tune-collectives --export` writes such a file, as does MSCCL++."
        )
    if (version := convert(document, _Header, source).version) != VERSION:
        raise InvalidArgument(
            f"{source} has version {version}, and this release of preheat reads version {VERSION}."
        )
    profiles = convert(document, _File, source).profiles
    return [_profile(x, source, f"profiles[{n}]") for n, x in enumerate(profiles)]


def _conditions(hardware: Hardware, dtype: DType) -> dict[str, Any]:
    sku, scale = sku_of(hardware.device), hardware.ranks
    return {"sku": sku, "scale": scale, "dtype": str(dtype), "topology": hardware.topology}


def _encoded(entry: TunedChoice) -> dict[str, Any]:
    choice = entry.choice
    shape = {} if choice == NCCL else {"nblocks": choice.blocks, "nthreads": choice.threads}
    time = {"time_us": entry.microseconds} if entry.microseconds else {}
    return {"message_size": entry.size, "algorithm": choice.algorithm.value, **shape, **time}


def _profile(raw: _Profile, source: str, at: str) -> FileProfile:
    sku = None if raw.sku is None else sku_of(raw.sku)
    given = {"sku": sku, "scale": raw.scale, "dtype": raw.dtype, "topology": raw.topology}
    return FileProfile(
        {name: x for name, x in given.items() if x is not None},
        {x: _entries(y, source, f"{at}.collectives.{x}") for x, y in raw.collectives.items()},
    )


def _entries(listed: object, source: str, at: str) -> list[FileEntry]:
    """MSCCL++ takes a list, or an object that has the list as `configs`."""
    if isinstance(listed, dict):
        listed, at = listed.get("configs"), f"{at}.configs"
    by_size: dict[int, FileEntry] = {}
    for n, entry in enumerate(convert(listed, list[FileEntry], source, at)):
        if by_size.setdefault(entry.size, entry) != entry:
            raise InvalidArgument(
                f"{source} is invalid at {at}[{n}]: it is a second choice for {entry.size} bytes."
            )
    return [by_size[size] for size in sorted(by_size)]
