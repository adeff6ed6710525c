"""One case on one device. These run in a worker, which holds the sessions between two of them."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import ERROR_LIMIT, median_ms
from benchmarks.processes import CORES, Failure
from benchmarks.sides import PROVIDERS, Call, open_onnxruntime
from benchmarks.unseen.exporting import read_expected
from corpus.layout import MODEL, read_inputs
from corpus.reference import worst_error

_ERROR_LIMITS = {"cpu": 1e-3, "cuda": ERROR_LIMIT}
"""On a GPU, both sides round the operands of products to TF32."""
_LEAST_CALLS = 3
_entered: list[Call] = []


@dataclass(frozen=True)
class Result:
    median_ms: float
    error: float


def keep_to_core(number: int) -> None:
    """Otherwise each worker would start a compiler for every core."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(os.getppid()))
        os.sched_setaffinity(0, [cores[number % len(cores)]])


def compile_case(folder: Path, device: str) -> str | Failure:
    """Fill preheat's cache, and check the result."""
    started = time.perf_counter()
    error = _checked(_call(_open_preheat(folder, device), folder), folder, device)
    return (
        error
        if isinstance(error, Failure)
        else f"{time.perf_counter() - started:.1f} s, off by {error:.0e}"
    )


def enter(folder: Path, device: str) -> None:
    """Open both sides and call each once. Other workers may be doing the same."""
    _entered.clear()
    # Left alone, it would start a thread for each of the host's cores, and not the container's.
    theirs = open_onnxruntime(folder / MODEL, device, {}, threads=CORES)
    for session in _open_preheat(folder, device), theirs:
        _entered.append(_call(session, folder))
        _entered[-1]()


def race(folder: Path, device: str, seconds: float) -> tuple[Result, Result] | Failure:
    """Check and time preheat, and then ONNX Runtime. Nothing else may be running."""
    ours, theirs = _entered
    _entered.clear()
    if isinstance(error := _checked(ours, folder, device), Failure):
        return error
    our_result = Result(median_ms(ours, seconds, _LEAST_CALLS), error)
    error = worst_error(theirs(), read_expected(folder))
    return our_result, Result(median_ms(theirs, seconds, _LEAST_CALLS), error)


def _open_preheat(folder: Path, device: str) -> Any:
    import preheat

    return preheat.InferenceSession(folder / MODEL, providers=[PROVIDERS[device]])


def _call(session: Any, folder: Path) -> Call:
    return partial(session.run, None, read_inputs(folder)[0])


def _checked(call: Call, folder: Path, device: str) -> float | Failure:
    error = worst_error(call(), read_expected(folder))
    return error if error <= _ERROR_LIMITS[device] else Failure(f"wrong: relative L2 {error:.1e}")
