"""Running work in fresh processes, so that no crash, hang or warm cache reaches the rest."""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Failure:
    reason: str


def attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as error:  # noqa: BLE001 - one broken case must not cost the others
        traceback.print_exc()
        return Failure(f"{type(error).__name__}: {error}")


def isolated(work: Callable[[], T], timeout: float) -> T | Failure:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            return Failure(f"no result within {timeout:g} s")
        result: T | Failure = receiver.recv()
        process.join(timeout=5)
    except EOFError:
        process.join()
        return Failure(f"the process ended with status {process.exitcode}")
    finally:
        process.kill()
        process.join()
        receiver.close()
    return result


def in_parallel(jobs: Sequence[Callable[[], T]], timeout: float) -> Iterator[T | Failure]:
    """Each job's result, in order. A job gets about two cores."""
    with ThreadPoolExecutor(max(1, CORES // 2)) as pool:
        yield from pool.map(lambda job: isolated(job, timeout), jobs)


def _serve(work: Callable[[], object], sender: Connection) -> None:
    sender.send(attempt(work))
