"""Launches in the form that `pool.ll` walks in one native call: the CPU's equal of a CUDA graph."""

from __future__ import annotations

import array
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from preheat.dtypes import Array
from preheat.plan import CollectiveKernel
from preheat.runtime.buffers import ARRAY_DATA_OFFSET
from preheat.runtime.cpu.pool import ThreadPool
from preheat.runtime.hooks import RunHooks, Timing
from preheat.runtime.ranks import Message
from preheat.runtime.work import BoundLaunch

CYCLES_PER_THREAD = 12_000
"""A smaller share takes longer to hand over, with the cache lines it needs, than to compute."""
CHUNK_CYCLES = 500_000_000
"""Python regains control about this often, which is when it acts on Ctrl-C."""
_MOST_SHARED_TASKS = 2**32 - 1

_WORD = 8


def late_addresses(count: int) -> range:
    """Placeholders for arrays that each run brings, in the order that it brings them."""
    return range(-1, -1 - count, -1)


def packed(arrays: Sequence[Array]) -> bytes:
    """What `enqueue` takes. The caller keeps the arrays alive."""
    return _packer(len(arrays))(*map(id, arrays))


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}P").pack


class ThreadScratch(NamedTuple):
    address: int = 0
    stride: int = 0
    """From one thread's memory to the next."""


class CommandList:
    """It runs in chunks, between which Python checks hooks and runs collectives.

    Args:
        record: Gives the launches. It is called again for a profile, since they take much memory.
        one_by_one: Whether each launch is a chunk of its own.
    """

    def __init__(
        self,
        pool: ThreadPool,
        record: Callable[[], Iterable[BoundLaunch]],
        scratch: ThreadScratch,
        *,
        one_by_one: bool = False,
    ) -> None:
        self._pool, self._record, self._scratch = pool, record, scratch
        words: list[int] = []
        patches: list[tuple[int, int]] = []
        chunks: list[tuple[int, Sequence[Callable[[], None]]]] = [(0, ())]
        elapsed, self.needs_workers = 0, False
        for kernel, function, blocks, pointers, sizes, cycles, *_ in record():
            if isinstance(kernel, CollectiveKernel):
                words.append(0)
                chunks.append((len(words), function.commands(Message.of(kernel, blocks, pointers))))
                elapsed = 0
                continue
            if words and (one_by_one or elapsed >= CHUNK_CYCLES):
                words.append(0)
                chunks.append((len(words), ()))
                elapsed = 0
            threads = _threads_for(blocks, cycles, pool.threads)
            self.needs_workers |= threads > 1
            elapsed += cycles // threads
            words += function, blocks, threads, len(pointers) + len(sizes)
            patches += [(n, ~x) for n, x in enumerate(pointers, len(words)) if x < 0]
            words += pointers
            words += sizes

        self._steps = array.array("q", [*words, 0])
        start, _ = self._steps.buffer_info()
        self.chunks = [(start + _WORD * word, before) for word, before in chunks]
        """Where each starts, and the collective that it must wait for."""
        self._header = array.array("q", [pool.address, *scratch, ARRAY_DATA_OFFSET, len(patches)])
        for word, which in patches:
            self._header.extend((start + _WORD * word, which))
        self.address, _ = self._header.buffer_info()

    def enqueue(self, arrays: bytes = b"", hooks: RunHooks | None = None) -> None:
        """The calling thread does its share of the work, so all is done on return."""
        if hooks and hooks.timings is not None:
            self._time_each(arrays, hooks.check, hooks.timings)
            return
        if self.needs_workers:
            self._pool.start()
        for start, before in self.chunks:
            if hooks:
                hooks.check()
            for collective in before:
                collective()
            self._pool.run(self.address, arrays, start)

    def _time_each(self, arrays: bytes, check: Callable[[], None], timings: list[Timing]) -> None:
        for launch in self._record():
            check()
            alone = CommandList(self._pool, [launch].__iter__, self._scratch)
            start = time.perf_counter()
            alone.enqueue(arrays)
            if step := launch.step:
                timings.append(Timing(step.kind, step.nodes, start, time.perf_counter() - start))


def _threads_for(tasks: int, cycles: int, available: int) -> int:
    if cycles < 2 * CYCLES_PER_THREAD or tasks > _MOST_SHARED_TASKS:
        return 1
    return min(available, tasks, cycles // CYCLES_PER_THREAD)
