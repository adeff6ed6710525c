"""Collectives on the host. MPI moves the bytes, and NumPy adds them.

MPI has no sum for half types, and promises no order. Here each sum is made in float32 in the order
of the ranks, and rounded once, as in our GPU kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from preheat.distributed.world import World
from preheat.dtypes import Array
from preheat.plan import CollectiveKind
from preheat.runtime.buffers import host_view
from preheat.runtime.ranks import Message

_ONE_SHOT_BYTES = 1 << 14
_PIECE = 1 << 22
"""The elements that a rank sends at once. It bounds the scratch space, and MPI's 32-bit counts."""


class HostTransport:
    def __init__(self, world: World) -> None:
        self._world = world

    def commands(self, message: Message) -> list[Callable[[], None]]:
        return [partial(self.run, message)]

    def run(self, message: Message) -> None:
        self._world.check_open()
        kind, dtype, count, ranks = message.kind, message.dtype, message.length, self._world.size
        source = host_view(message.source, ((count,), dtype.numpy))
        result = host_view(message.destination, ((kind.result_count(count, ranks),), dtype.numpy))
        for start in range(0, min(source.size, result.size), step := max(_PIECE // ranks, 1)):
            piece = slice(start, start + step)
            match kind:
                case CollectiveKind.ALL_REDUCE:
                    self._all_reduce(source[piece], result[piece])
                case CollectiveKind.ALL_GATHER:
                    result.reshape(ranks, -1)[:, piece] = self._gathered(source[piece])
                case CollectiveKind.REDUCE_SCATTER:
                    parts = source.reshape(ranks, -1)[:, piece]
                    result[piece] = self._own_sum(parts.ravel(), [parts.shape[1]] * ranks)

    def wait(self, stream: Any = None) -> None:
        """Nothing is ever pending."""

    def _all_reduce(self, source: Array, result: Array) -> None:
        world = self._world
        if source.nbytes <= _ONE_SHOT_BYTES:
            result[...] = ordered_sum(self._gathered(source))
            return
        edges = (source.size * rank // world.size for rank in range(world.size + 1))
        counts = [stop - start for start, stop in itertools.pairwise(edges)]
        own = self._own_sum(source, counts)
        world.finish(world.comm.Iallgatherv(_bits(own), (_bits(result), counts)))

    def _gathered(self, source: Array) -> Array:
        rows = np.empty((self._world.size, source.size), source.dtype)
        self._world.finish(self._world.comm.Iallgather(_bits(source), _bits(rows)))
        return rows

    def _own_sum(self, source: Array, counts: list[int]) -> Array:
        """The sum of this rank's part, where the parts have those lengths."""
        world = self._world
        rows = np.empty((world.size, counts[world.rank]), source.dtype)
        received = _bits(rows), [rows.shape[1]] * world.size
        world.finish(world.comm.Ialltoallv((_bits(source), counts), received))
        return ordered_sum(rows)


def ordered_sum(rows: Array) -> Array:
    total = rows[0].astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for row in rows[1:]:
            total += row.astype(np.float32, copy=False)
        result: Array = total.astype(rows.dtype, copy=False)
    return result


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")
