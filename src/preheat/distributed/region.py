"""The layout of the memory that a rank lets its peers write. It is the same on every rank."""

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
"""One for each side, exchange and sender. Launches use the two sides in turn."""


def size_for(ranks: int) -> int:
    return SLOTS + 2 * 2 * ranks * 2 * SLOT_DATA


class Wait(enum.IntEnum):
    """How a wait stands. A block takes the greatest, to which a failure adds the peer's rank."""

    DONE = 0
    GOING_ON = 1
    LATE = 0x100
    PEER_FAILED = 0x200
    OTHER_CALL = 0x300
    FAILED_EARLIER = 0x400
