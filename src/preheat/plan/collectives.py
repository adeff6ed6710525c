"""The collectives that a plan or a communicator can ask for."""

from __future__ import annotations

import enum

from preheat.dtypes import DType

COLLECTIVE_TYPES = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16


class CollectiveKind(enum.StrEnum):
    ALL_REDUCE = "allreduce"
    ALL_GATHER = "allgather"
    """The destination holds each rank's source, in the order of the ranks."""
    REDUCE_SCATTER = "reducescatter"
    """The source is cut into equal parts, and each rank gets the sum of one."""

    def result_count(self, count: int, ranks: int) -> int:
        if self is CollectiveKind.REDUCE_SCATTER:
            return count // ranks
        return count * ranks if self is CollectiveKind.ALL_GATHER else count
