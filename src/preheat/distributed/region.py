"""The layout of each rank's symmetric buffer, which its peers map and write to."""

from __future__ import annotations

import enum

from preheat.distributed.algorithms import MOST_BLOCKS, MOST_RANKS

VECTOR = 16
"""Kernels see only whole, aligned vectors of this many bytes."""
SLOT_DATA = 256 << 10
"""The bytes that the packets in one slot carry."""
AREA = 8 << 20

# Offsets in bytes.
FAILED = 0
CALLS = 128
"""For each block, how many launches there have been."""
DISTANCES = CALLS + 8 * MOST_BLOCKS
"""From this region to each rank's, in vectors, as this process has them mapped."""
PLAIN_PARTS = DISTANCES + 16 * MOST_RANKS
PLAIN_SUMS = PLAIN_PARTS + AREA
STAGED_SOURCE = PLAIN_SUMS + AREA
STAGED_RESULT = STAGED_SOURCE + AREA
SLOTS = STAGED_RESULT + AREA
"""The packet slots, by side, exchange and sender. Launches alternate sides: double buffering."""


def size_for(ranks: int) -> int:
    return SLOTS + 2 * 2 * ranks * 2 * SLOT_DATA


class Wait(enum.IntEnum):
    """The state of a spin wait. A block takes the maximum. A failure adds the peer's rank."""

    DONE = 0
    GOING_ON = 1
    LATE = 0x100
    PEER_FAILED = 0x200
    OTHER_CALL = 0x300
    FAILED_EARLIER = 0x400
