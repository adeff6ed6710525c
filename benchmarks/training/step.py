"""Time a training step beside eager PyTorch and torch.compile."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.processes import TIMEOUT, Failure, isolated
from benchmarks.harness.tables import show
from benchmarks.training.sides import CASES, EAGER, OURS, SIDES, build, prepare

_CHECKED_STEPS = 12
_LOSS_TOLERANCE = 0.005
"""How far losses may differ, since the sides draw different dropout masks."""
_ROUNDS, _STEPS_IN_A_ROUND = 5, 8
_CACHES = ("PREHEAT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Job:
    case: str
    side: str
    device: str
    layers: int | None
    caches: Path


class Steady(NamedTuple):
    first_seconds: float
    losses: list[float]
    step_ms: float
    peak_gib: float
    reserved_gib: float
    """This includes the pools of CUDA graphs, which the peak does not."""


def first_step(job: Job) -> tuple[float, float, Callable[[], Any]]:
    """The seconds from wrapping the model to its first loss, that loss, and the step."""
    for variable in _CACHES:
        os.environ[variable] = str(job.caches / f"{job.case}-{job.side}-{variable}")
    model, batch = build(CASES[job.case], job.device, job.layers)
    start = time.perf_counter()
    _, step = prepare(job.side, model, batch)
    loss = step().item()
    return time.perf_counter() - start, loss, step


def cold(job: Job) -> float:
    return first_step(job)[0]


def step_ms(step: Callable[[], Any]) -> float:
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        [step() for _ in range(_STEPS_IN_A_ROUND)][-1].item()
        rounds.append((time.perf_counter() - start) / _STEPS_IN_A_ROUND)
    return statistics.median(rounds) * 1e3


def warm(job: Job, all_ready: Any, timing_lock: Any) -> Steady:
    """Start with whatever the caches hold, then time steps in one process at a time."""
    import torch

    try:
        seconds, loss, step = first_step(job)
        losses = [loss, *(step().item() for _ in range(_CHECKED_STEPS - 1))]
    finally:
        all_ready.wait()
    with timing_lock:
        if job.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        taken = step_ms(step)
        peak = torch.cuda.max_memory_allocated() if job.device == "cuda" else 0
        held = torch.cuda.max_memory_reserved() if job.device == "cuda" else 0
    all_ready.wait()  # A process that exits would disturb the next.
    return Steady(seconds, losses, taken, peak / 2**30, held / 2**30)


def measure(
    jobs: Sequence[Job], timeout: float, *, once: bool
) -> list[tuple[float | None, Steady | Failure]]:
    """The jobs start side by side: first with empty caches, and then with what that left."""
    with ThreadPoolExecutor(len(jobs)) as pool, multiprocessing.Manager() as shared:
        colds = [*pool.map(lambda x: None if once else isolated(partial(cold, x), timeout), jobs)]
        alive = [job for job, x in zip(jobs, colds, strict=True) if not isinstance(x, Failure)]
        together = shared.Barrier(max(1, len(alive)), timeout=timeout), shared.Lock()
        results = pool.map(lambda job: isolated(partial(warm, job, *together), timeout), alive)
        return [(None, x) if isinstance(x, Failure) else (x, next(results)) for x in colds]


def _loss_error(steady: Steady, eager: Steady | None) -> float | Failure:
    if eager is None:
        return Failure("there are no losses of eager's to check it against")
    errors = [abs(x / want - 1) for x, want in zip(steady.losses, eager.losses, strict=True)]
    if wrong := [error for error in errors if not error < _LOSS_TOLERANCE]:
        return Failure(f"the loss strays {wrong[0]:.1%} from eager's")
    return max(errors)


def report(results: dict[Job, tuple[float | None, Steady | Failure]]) -> bool:
    """Print the table, and return whether all went well."""
    rows = []
    good = {(x.case, x.side): y for x, (_, y) in results.items() if isinstance(y, Steady)}
    for job, (empty, steady) in results.items():
        eager, ours, case = good.get((job.case, EAGER)), good.get((job.case, OURS)), CASES[job.case]
        error = steady if isinstance(steady, Failure) else _loss_error(steady, eager)
        if isinstance(error, Failure):
            print(f"{job.case}, {job.side}: {error.reason}", file=sys.stderr)
            continue
        assert isinstance(steady, Steady)
        figures = (
            steady.step_ms,
            steady.step_ms / ours.step_ms if ours and job.side != OURS else None,
            None if job.side == "reduce-overhead" else steady.peak_gib,
            steady.reserved_gib,
            empty,
            None if empty is None else steady.first_seconds,
        )
        cells = ("" if x is None else f"{x:.2f}" for x in figures)
        title = f"{case.title}, {case.batch}x{case.length}"
        rows.append([title, SIDES[job.side], *cells, f"{error:.2%}"])
    header = ["Case", "Side", "Step, ms", "Ratio", "Peak GiB", "Reserved GiB"]
    show([*header, "First step, caches empty, s", "Caches filled, s", "Loss error"], rows)
    return len(rows) == len(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=[*SIDES])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, help="fewer than the case has")
    parser.add_argument("--together", action="store_true", help="start all processes at once")
    parser.add_argument("--once", action="store_true", help="start once, and time no first step")
    parser.add_argument("--caches", type=Path, help="keep the caches in this empty folder")
    parser.add_argument("--timeout", type=float, default=TIMEOUT)
    given = parser.parse_args()
    if EAGER not in given.sides:
        parser.error(f"--sides must include {EAGER}, whose losses check the others.")
    with contextlib.ExitStack() as stack:
        caches = given.caches or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        jobs = [
            Job(case, side, given.device, given.layers, caches)
            for case in given.cases
            for side in given.sides
        ]
        groups = [jobs] if given.together else [[job] for job in jobs]
        measured = [x for group in groups for x in measure(group, given.timeout, once=given.once)]
    return 0 if report(dict(zip(jobs, measured, strict=True))) else 1
