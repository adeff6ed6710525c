"""Check and time preheat beside ONNX Runtime on architectures that are not in the corpus."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks.harness.processes import CORES, TIMEOUT, Failure, Worker
from benchmarks.harness.sides import PROVIDERS
from benchmarks.inference.unseen import timing
from benchmarks.inference.unseen.architectures import ARCHITECTURES
from benchmarks.inference.unseen.export import EXPORTERS, export_case
from benchmarks.inference.unseen.results import NOT_EXPORTED, Outcomes, Result, cells, report
from benchmarks.inference.unseen.timing import Times

T = TypeVar("T")

_CASES_TO_A_WORKER = 3
"""How many cases a worker holds open at once, on average."""
_ROUNDS = 3
_WITHOUT_REFERENCE = {"deformable-detr.torchscript"}
"""Exports that ONNX Runtime 1.30 cannot open."""


def share_out(workers: Sequence[Worker], jobs: Sequence[Callable[[Worker], T]]) -> list[T]:
    """Each job goes to the first worker that is free."""
    waiting, results = deque(enumerate(jobs)), {}

    def serve(worker: Worker) -> None:
        with suppress(IndexError):
            while True:
                number, job = waiting.popleft()
                results[number] = job(worker)

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(serve, workers))
    return [results[number] for number in range(len(jobs))]


def prepare(workers: Sequence[Worker], cases: Sequence[Path], devices: Sequence[str]) -> bool:
    """Export and compile whatever is not there yet. Returns whether all went well."""
    exported: dict[Path, Future[Failure | None]] = {case: Future() for case in cases}

    def on_one_core(worker: Worker, work: Callable[[], T]) -> T | Failure:
        worker.run(partial(timing.pin_to_core, workers.index(worker)), TIMEOUT)
        return worker.run(work, TIMEOUT)

    def export(case: Path, worker: Worker) -> bool:
        exported[case].set_result(failure := on_one_core(worker, partial(export_case, case)))
        return not failure

    def build(case: Path, device: str, worker: Worker) -> bool:
        work = partial(timing.compile_case, case, device)
        outcome: str | Failure = exported[case].result() or on_one_core(worker, work)
        said = outcome.reason if isinstance(outcome, Failure) else outcome
        print(f"{case.name}, {device}: {said}", file=sys.stderr, flush=True)
        return not isinstance(outcome, Failure)

    # The slow jobs go first. Dynamo exports slowly, and a second export finds its kernels built.
    cases = sorted(cases, key=lambda case: case.suffix != ".dynamo")
    jobs = [partial(export, case) for case in cases]
    jobs += [partial(build, case, device) for case in cases for device in devices]
    return all(share_out(workers, jobs))


def time_cases(
    workers: Sequence[Worker], cases: Sequence[Path], device: str, seconds: float
) -> Outcomes:
    """The workers open the cases side by side, and then time one at a time."""

    def open_case(case: Path, worker: Worker) -> tuple[Worker, float | Failure]:
        work = partial(timing.open_case, case, device)
        return worker, worker.run(work, TIMEOUT) if case.exists() else NOT_EXPORTED

    opened = dict(
        zip(cases, share_out(workers, [partial(open_case, x) for x in cases]), strict=True)
    )
    rounds = time_rounds(opened, seconds)
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda worker: worker.run(timing.close_cases, TIMEOUT), workers))
    return {case: _outcome(error, rounds[case]) for case, (_, error) in opened.items()}


def time_rounds(
    opened: Mapping[Path, tuple[Worker, float | Failure]], seconds: float
) -> dict[Path, list[Times | Failure]]:
    """Each round times every case once, so a disturbance spoils at most one of a case's rounds."""
    rounds: dict[Path, list[Times | Failure]] = {case: [] for case in opened}
    for _ in range(_ROUNDS):
        for case, (worker, error) in opened.items():
            work = partial(timing.time_round, case, seconds / _ROUNDS)
            rounds[case].append(error if isinstance(error, Failure) else worker.run(work, TIMEOUT))
    return rounds


def _outcome(error: float | Failure, rounds: Sequence[Times | Failure]) -> Result | Failure:
    timed = [times for times in rounds if isinstance(times, Times)]
    if isinstance(error, Failure) or len(timed) < len(rounds):
        return next(times for times in rounds if isinstance(times, Failure))
    ours, theirs = map(statistics.median, zip(*timed, strict=True))
    return Result(ours, theirs, error)


def measure(
    workers: Sequence[Worker], cases: Sequence[Path], devices: Sequence[str], seconds: float
) -> bool:
    """Print the table. Returns whether every case ran, and was right."""
    by_device: dict[str, dict[Path, Result | Failure]] = {device: {} for device in devices}
    at_once = _CASES_TO_A_WORKER * len(workers)
    for device, outcomes in by_device.items():
        for first in range(0, len(cases), at_once):
            wave = cases[first : first + at_once]
            for case, outcome in time_cases(workers, wave, device, seconds).items():
                outcomes[case] = outcome
                print(f"{case.name}, {device}:", *cells(outcome), file=sys.stderr, flush=True)
    report(by_device)
    return all(isinstance(x, Result) for outcomes in by_device.values() for x in outcomes.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("step", choices=("prepare", "measure"), help="export and compile, or check and time")
    add("folder", type=Path, metavar="DIR", help="where the models are kept")
    add("--only", nargs="+", default=list(ARCHITECTURES), choices=ARCHITECTURES, metavar="NAME")
    add("--exporters", nargs="+", default=["torchscript", "dynamo"], choices=EXPORTERS)
    add("--devices", nargs="+", default=["cpu"], choices=PROVIDERS)
    add("--jobs", type=int, default=CORES, help="how many processes")
    add("--seconds", type=float, default=0.5, help="how long each side is timed on each case")
    args = parser.parse_args()
    cases = [args.folder / f"{name}.{by}" for by in args.exporters for name in args.only]
    cases = [case for case in cases if case.name not in _WITHOUT_REFERENCE]
    workers = [Worker() for _ in range(args.jobs)]
    try:
        if args.step == "prepare":
            return int(not prepare(workers, cases, args.devices))
        return int(not measure(workers, cases, args.devices, args.seconds))
    finally:
        with ThreadPoolExecutor(len(workers)) as pool:
            pool.map(Worker.close, workers)
