"""The algorithms for a collective on GPUs: NCCL, or a custom one-shot or two-shot kernel."""

from __future__ import annotations

import enum
from typing import NamedTuple

from preheat.plan import CollectiveKind

BLOCKS = 1, 4, 8, 16, 32, 64
THREADS = 256, 512, 1024
MOST_BLOCKS = 128
MOST_RANKS = 8
"""A thread holds a packet from every rank in its registers."""


class Algorithm(enum.StrEnum):
    """Each value is the name in files. It is MSCCL++'s where that has the same algorithm."""

    NCCL = "nccl"
    ONE_SHOT = "default_allreduce_allpair_packet"
    TWO_SHOT = "default_allreduce_packet"
    TWO_SHOT_PLAIN = "default_allreduce_rsag"
    ALL_GATHER = "preheat_allgather_packet"
    REDUCE_SCATTER = "preheat_reducescatter_packet"

    def serves(self, kind: CollectiveKind) -> bool:
        return self is Algorithm.NCCL or f"_{kind}_" in self.value

    @property
    def is_two_shot(self) -> bool:
        return self in (Algorithm.TWO_SHOT, Algorithm.TWO_SHOT_PLAIN)

    @property
    def bytes_per_thread(self) -> int:
        """The data in a 16-byte store, half of which is flags unless it is plain."""
        return 16 if self is Algorithm.TWO_SHOT_PLAIN else 8


class Choice(NamedTuple):
    """An algorithm with its launch size."""

    algorithm: Algorithm
    blocks: int = 0
    threads: int = 0

    def __str__(self) -> str:
        name = self.algorithm.name.lower().replace("_", "-")
        return "NCCL" if self == NCCL else f"{name}, {self.blocks} x {self.threads}"

    @classmethod
    def nearest(
        cls, kind: CollectiveKind, name: str, blocks: int | None, threads: int | None
    ) -> Choice | None:
        """The launchable choice nearest to a stored one, or `None` if its algorithm is unknown."""
        algorithm = next((x for x in Algorithm if x == name and x.serves(kind)), None)
        if algorithm is None:
            return None
        if algorithm is Algorithm.NCCL:
            return NCCL
        fitting = max((x for x in THREADS if x <= (threads or 512)), default=THREADS[0])
        return cls(algorithm, min(blocks or 16, MOST_BLOCKS), fitting)


NCCL = Choice(Algorithm.NCCL)

_SIZES_TRIED = {
    Algorithm.ONE_SHOT: range(1, (1 << 20) + 1),
    Algorithm.TWO_SHOT: range(1, (4 << 20) + 1),
    Algorithm.TWO_SHOT_PLAIN: range(128 << 10, 1 << 63),
    Algorithm.ALL_GATHER: range(1, (1 << 20) + 1),
    Algorithm.REDUCE_SCATTER: range(1, (4 << 20) + 1),
}
"""The sizes worth timing. Each is right at any size, but packets double the bytes."""


def candidates(kind: CollectiveKind, nbytes: int, ranks: int) -> list[Choice]:
    """Our own kernels that are worth timing, with no more blocks than have work."""
    found = []
    for algorithm, sizes in _SIZES_TRIED.items():
        if algorithm.serves(kind) and nbytes in sizes:
            is_cut = algorithm.is_two_shot or kind is CollectiveKind.REDUCE_SCATTER
            for threads in THREADS:
                tiles = -(
                    -nbytes // (threads * algorithm.bytes_per_thread * (ranks if is_cut else 1))
                )
                found += [Choice(algorithm, min(blocks, tiles), threads) for blocks in BLOCKS]
    return list(dict.fromkeys(found))
