"""What the graphs and the code that runs them agree on."""

from __future__ import annotations

import enum
from typing import NamedTuple

LAST_POSITIONS = "\0last positions"
"""The decoder's input that stands in for the mask: each row's count of tokens, less one."""
ROTARY_SWITCH, LONG_ROWS = "preheat.rotary_switch", "preheat.long_rows"
"""In its metadata: the most tokens that the short rotary tables serve, and where the long start."""


def held(name: str) -> str:
    """The edited decoder's name for a past or present tensor, which has a fixed capacity."""
    return f"{name}\0held"


class Mark(enum.IntFlag):
    """What a row's history says about a token."""

    SEEN = 1
    BARRED = 2


class SamplerConfig(NamedTuple):
    """A way to choose tokens, without the settings that are data. Each is compiled once."""

    vocabulary: int
    is_marked: bool = False
    """Whether there are penalties or bans."""
    beams: int = 1
    candidates: int = 1
    """How many of the best tokens take part. One is a greedy choice."""
    has_nucleus: bool = False
