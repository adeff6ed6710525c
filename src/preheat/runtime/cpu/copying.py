"""Copies large arrays on the pool's threads, since one alone has a tenth of the bus's speed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from preheat import machine
from preheat.dtypes import Array
from preheat.plan import Kernel
from preheat.runtime.cpu.command_list import (
    CYCLES_PER_THREAD,
    CommandList,
    ThreadScratch,
    late_addresses,
    packed,
)
from preheat.runtime.cpu.pool import ThreadPool, load_for_ever, shared_pool, stored_object
from preheat.runtime.work import BoundLaunch

_LINE_BYTES, _TASK_BYTES = 64, 4096
_BYTES_PER_THREAD = 128 << 10
_MOST_THREADS = 8
"""They fill the bus."""
_MOST_PIECES = 8

_COPY, _STREAM = Kernel("copy", "", ()), Kernel("stream", "", ())


class Copier:
    """For contiguous arrays of one size, and for one caller at a time."""

    def __init__(self, size: int, piece_bytes: int, *, for_device: bool) -> None:
        """A device reads memory sooner than a cache, so `for_device` writes past the caches.

        Destinations must then start on a line.
        """
        self._pool, functions = load()
        tasks, count = -(-size // _TASK_BYTES), min(max(size // piece_bytes, 1), _MOST_PIECES)
        edges = (min(tasks * n // count * _TASK_BYTES, size) for n in range(count + 1))
        self._pieces = [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]
        kernel = _STREAM if for_device else _COPY
        launches = [_launch(kernel, functions[kernel], *piece) for piece in self._pieces]
        self._commands = CommandList(
            self._pool, launches.__iter__, ThreadScratch(), one_by_one=True
        )

    def pieces(self, destination: Array, source: Array) -> Iterator[tuple[int, int]]:
        """Yields the range of bytes of each piece, once it is there."""
        arrays = packed([destination, source])
        self._pool.start()
        for (chunk, _), piece in zip(self._commands.chunks, self._pieces, strict=True):
            self._pool.run(self._commands.address, arrays, chunk)
            yield piece


def starts_on_line(array: Array) -> bool:
    return array.ctypes.data % _LINE_BYTES == 0


@functools.cache
def load() -> tuple[ThreadPool, dict[Kernel, int]]:
    """The pool, and the address of each kernel."""
    source = Path(__file__).with_name("copying.ll").read_text("utf-8")
    build, kernels = (
        functools.partial(stored_object, Kernel("copying", source, ())),
        (_COPY, _STREAM),
    )
    addresses = load_for_ever(build, [kernel.name for kernel in kernels])
    pool = shared_pool(min(machine.physical_cores(), _MOST_THREADS))
    pool.start()
    return pool, dict(zip(kernels, addresses, strict=True))


def _launch(kernel: Kernel, function: int, start: int, stop: int) -> BoundLaunch:
    tasks, threads = -(-(stop - start) // _TASK_BYTES), (stop - start) // _BYTES_PER_THREAD
    cycles = threads * CYCLES_PER_THREAD
    return BoundLaunch(kernel, function, tasks, late_addresses(2), [start, stop], cycles)
