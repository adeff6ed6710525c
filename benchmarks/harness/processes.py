"""Running work in fresh processes, so that no crash, hang or warm cache reaches the rest."""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TIMEOUT = 900
"""The seconds after which a process is taken to hang. A busy machine compiles slowly."""


@dataclass(frozen=True)
class Failure:
    reason: str

    @property
    def cell(self) -> str:
        """The reason on one line, for a table."""
        return f"failed: {' '.join(self.reason.split())}"


def attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as error:  # noqa: BLE001 - one broken case must not cost the others
        traceback.print_exc()
        return Failure(f"{type(error).__name__}: {error}")


class Worker:
    """A process that keeps its imports from one job to the next, and is replaced if it is lost."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, work: Callable[[], T], timeout: float) -> T | Failure:
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send(work)
            if pipe.poll(timeout):
                result: T | Failure = pipe.recv()
                return result
            process.kill()
            self.close()
            return Failure(f"no result within {timeout:g} s")
        except (EOFError, ConnectionError):
            self.close()
            return Failure(f"the process ended with status {process.exitcode}")

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.join(timeout=5)
            process.kill()
            process.join()

    @staticmethod
    def _start() -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        return process, ours


def isolated(work: Callable[[], T], timeout: float) -> T | Failure:
    with closing(Worker()) as worker:
        return worker.run(work, timeout)


def in_parallel(jobs: Sequence[Callable[[], T]], timeout: float) -> Iterator[T | Failure]:
    """Each job's result, in order. A job gets about two cores."""
    with ThreadPoolExecutor(max(1, CORES // 2)) as pool:
        yield from pool.map(lambda job: isolated(job, timeout), jobs)


def _serve(pipe: Connection) -> None:
    with suppress(EOFError):
        while True:
            pipe.send(attempt(pipe.recv()))
