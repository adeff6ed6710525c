"""The tuner's hold on this processor."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.plan import Call, Kernel
from preheat.runtime.cpu import sequence
from preheat.runtime.cpu.jit import Linker
from preheat.runtime.cpu.pool import shared_pool
from preheat.runtime.memory import CACHE_LINE, aligned_empty
from preheat.runtime.rig import Job, Rig

_L2_BYTES = 2 << 20
"""For one core. Few processors have more."""


@contextlib.contextmanager
def open_rig(threads: int) -> Iterator[Rig]:
    rig = _CpuRig(threads)
    with rig.scope():
        yield rig


class _CpuRig(Rig):
    def __init__(self, threads: int) -> None:
        super().__init__()
        self._pool, self._linker = shared_pool(threads), Linker()
        self._blocks: dict[int, Array] = {}
        self._evictor = np.ones(2 * _L2_BYTES, np.uint8)
        self._thread_scratch = aligned_empty([0], np.uint8)
        self.cache_bytes = _L2_BYTES * self._pool.threads

    def _load(self, kernel: Kernel, code: Any) -> int:
        return self._linker.load(code, [kernel.name])[0]

    def allocate(self, size: int) -> int:
        block = aligned_empty([max(size, 1)], np.uint8)
        block.fill(0)
        self._blocks[block.ctypes.data] = block
        self._acquired.callback(self._blocks.pop, block.ctypes.data)
        return block.ctypes.data

    def fill(self, address: int, byte: int, size: int) -> None:
        self._blocks[address][:size] = byte

    def write(self, address: int, array: Array) -> None:
        contiguous = np.ascontiguousarray(array)
        ctypes.memmove(address, contiguous.ctypes.data, contiguous.nbytes)

    def reader(self, address: int, size: int) -> Callable[[], Array]:
        return lambda: self._blocks[address][:size]

    def run(self, jobs: Sequence[Job]) -> None:
        self._prepare(jobs)()

    def timer(self, lead_in: Job, jobs: Sequence[Job]) -> Callable[[], float]:
        run_lead_in, run_jobs = self._prepare([lead_in]), self._prepare(jobs)

        def time_jobs() -> float:
            self._evictor += 1
            run_lead_in()  # This wakes the workers too.
            start = time.perf_counter()
            run_jobs()
            return time.perf_counter() - start

        return time_jobs

    def _prepare(self, jobs: Sequence[Job]) -> Callable[[], None]:
        pool, stride = self._pool, max((job.kernel.scratch_bytes for job in jobs), default=0)
        stride += -stride % CACHE_LINE
        if self._thread_scratch.size < pool.threads * stride:
            self._thread_scratch = aligned_empty([pool.threads * stride], np.uint8)
        scratch = self._thread_scratch
        memory = sequence.Memory({}, {}, scratch.ctypes.data, stride)
        calls = [Call(job.kernel, job.blocks, (), job.arguments, job.cycles) for job in jobs]
        steps = sequence.Sequence(calls, self._functions, memory, pool, sequence.LEG_CYCLES)
        if steps.needs_workers:
            pool.start()

        def run(_kept_alive: Array = scratch) -> None:
            for leg in steps.legs:
                pool.run(steps.address, b"", leg)

        return run
