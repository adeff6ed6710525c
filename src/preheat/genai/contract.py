"""The names and settings that the compiled decoder and sampler share with their callers."""

from __future__ import annotations

import enum
from typing import NamedTuple

LAST_POSITIONS = "\0last positions"
"""The decoder's input that replaces the attention mask: `[rows]`, each row's length less one."""
ROPE_SWITCH, LONG_ROPE_OFFSET = "preheat.rope_switch", "preheat.long_offset"
"""LongRoPE's metadata keys: the most tokens for the short table, and the long table's offset."""


def static_name(name: str) -> str:
    """The edited decoder's name for a past or present KV cache tensor, of fixed capacity."""
    return f"{name}\0held"


class TokenFlag(enum.IntFlag):
    """The flags of the token mask: penalise this token as a repetition, or ban it."""

    SEEN = 1
    BANNED = 2


class SamplerConfig(NamedTuple):
    """The compile-time settings of the sampler. Temperature, top-p and the penalty are inputs."""

    vocabulary: int
    has_mask: bool = False
    """Whether logits processors apply, so that the sampler reads a token mask."""
    beams: int = 1
    candidates: int = 1
    """Top-k: how many of the best tokens take part. 1 is greedy."""
    has_nucleus: bool = False
