"""Checking and timing one case. These run in a worker, which keeps sessions open between calls."""

from __future__ import annotations

import os
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.interleaved import wait_until_quiet
from benchmarks.harness.measure import ERROR_LIMIT
from benchmarks.harness.processes import CORES, Failure
from benchmarks.harness.sides import PROVIDERS, Call, open_onnxruntime
from benchmarks.inference.unseen.export import read_expected
from corpus.layout import MODEL, read_inputs
from corpus.reference import worst_error

_ERROR_LIMITS = {"cpu": 1e-3, "cuda": ERROR_LIMIT}
"""On a GPU, both sides round the operands of matmuls to TF32."""
_LEAST_CALLS = 2
_open: dict[Path, tuple[Call, Call]] = {}


class Times(NamedTuple):
    ours_ms: float
    theirs_ms: float


def pin_to_core(number: int) -> None:
    """Pin this worker to one core, or it would start a compiler for every core."""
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


def open_case(folder: Path, device: str) -> float | Failure:
    """Open both sides and call each once. Returns preheat's error. Others may be doing the same."""
    ours = _call(_open_preheat(folder, device), folder)
    if isinstance(error := _checked(ours, folder, device), Failure):
        return error
    # Left alone, it would start a thread for each of the host's cores, and not the container's.
    theirs = _call(open_onnxruntime(folder / MODEL, device, {}, threads=CORES), folder)
    theirs()
    _open[folder] = ours, theirs
    wait_until_quiet()
    return error


def time_round(folder: Path, seconds: float) -> Times:
    """Time preheat, and then ONNX Runtime. Nothing else may be running."""
    return Times(*(_burst_ms(call, seconds) for call in _open[folder]))


def close_cases() -> None:
    _open.clear()


def _burst_ms(call: Call, seconds: float) -> float:
    """The low median: of two calls, the first meets cold caches and sleeping threads."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < _LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    wait_until_quiet()
    return statistics.median_low(times) * 1e3


def _open_preheat(folder: Path, device: str) -> Any:
    import preheat

    return preheat.InferenceSession(folder / MODEL, providers=[PROVIDERS[device]])


def _call(session: Any, folder: Path) -> Call:
    return partial(session.run, None, read_inputs(folder)[0])


def _checked(call: Call, folder: Path, device: str) -> float | Failure:
    error = worst_error(call(), read_expected(folder))
    return error if error <= _ERROR_LIMITS[device] else Failure(f"wrong: relative L2 {error:.1e}")
