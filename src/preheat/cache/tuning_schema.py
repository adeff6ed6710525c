"""The schema of a version 1 tuning file. `tuning_file.TuningResult` says what the fields mean."""

from __future__ import annotations

import sys
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from preheat.checked_json import Count, Word

_Microseconds: TypeAlias = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class Header(Struct):
    version: Count


class ResultV1(Struct):
    target: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*\Z")]
    device: str
    kernel: Word
    work: Count
    algorithm: Word
    choice: dict[str, Count]
    problem: str = ""
    rule_microseconds: _Microseconds = 0.0
    microseconds: _Microseconds = 0.0
    complete: bool = True

    def __post_init__(self) -> None:
        self.choice = dict(sorted(self.choice.items()))


class FileV1(Struct):
    results: list[ResultV1]
