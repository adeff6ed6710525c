"""Check and time preheat beside ONNX Runtime on architectures that are not in the corpus."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.processes import CORES, Failure, Worker
from benchmarks.report import table, table_row
from benchmarks.sides import PROVIDERS
from benchmarks.unseen import contest
from benchmarks.unseen.architectures import ARCHITECTURES
from benchmarks.unseen.contest import Result
from benchmarks.unseen.exporting import EXPORTERS, export_case

_TIMEOUT = 600
_HEADER = ("Model", "Exporter", "preheat, ms", "ORT, ms", "ORT / preheat", "Error", "ORT's error")


def prepare(workers: Sequence[Worker], cases: Sequence[Path], devices: Sequence[str]) -> bool:
    """Export and compile whatever is not there yet. Returns whether all went well."""
    waiting, outcomes = deque(cases), []

    def serve(number: int, worker: Worker) -> None:
        with suppress(IndexError):
            while case := waiting.popleft():
                worker.run(partial(contest.keep_to_core, number), _TIMEOUT)
                failure = worker.run(partial(export_case, case), _TIMEOUT)
                for device in devices:
                    work = partial(contest.compile_case, case, device)
                    outcome: str | Failure = failure or worker.run(work, _TIMEOUT)
                    outcomes.append(outcome)
                    said = outcome.reason if isinstance(outcome, Failure) else outcome
                    print(f"{case.name}, {device}: {said}", flush=True)

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(serve, range(len(workers)), workers))
    return not any(isinstance(outcome, Failure) for outcome in outcomes)


def race_all(
    workers: Sequence[Worker], cases: Sequence[Path], device: str, seconds: float
) -> Iterator[tuple[Result, Result] | Failure]:
    """The workers open their cases side by side, and then take turns to time them."""

    def enter(worker: Worker, case: Path) -> Failure | None:
        if not case.exists():
            return Failure("not exported")
        return worker.run(partial(contest.enter, case, device), _TIMEOUT)

    for first in range(0, len(cases), len(workers)):
        wave = cases[first : first + len(workers)]
        with ThreadPoolExecutor(len(workers)) as pool:
            failures = list(pool.map(enter, workers, wave))
        for worker, case, failure in zip(workers, wave, failures, strict=False):
            yield failure or worker.run(partial(contest.race, case, device, seconds), _TIMEOUT)


def report(workers: Sequence[Worker], cases: Sequence[Path], device: str, seconds: float) -> bool:
    """Print each row as it comes. Returns whether every case ran, and was right."""
    print(f"\n{PROVIDERS[device]}\n\n{table(_HEADER, [])}", flush=True)
    ratios = []
    for case, outcome in zip(cases, race_all(workers, cases, device, seconds), strict=True):
        if isinstance(outcome, Failure):
            cells = [outcome.reason.splitlines()[0], *[""] * 4]
        else:
            ours, theirs = outcome
            ratios.append(theirs.median_ms / ours.median_ms)
            cells = [f"{side.median_ms:.2f}" for side in outcome]
            cells += [f"{ratios[-1]:.2f}", *(f"{side.error:.0e}" for side in outcome)]
        print(table_row([case.stem, case.suffix[1:], *cells]), flush=True)
    if ratios:
        mean, counted = statistics.geometric_mean(ratios), f"{len(ratios)} of {len(cases)}"
        print(table_row(["Geometric mean", counted, "", "", f"{mean:.2f}", "", ""]), flush=True)
    return len(ratios) == len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen", description=__doc__)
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
    workers = [Worker() for _ in range(args.jobs)]
    try:
        if args.step == "prepare":
            return int(not prepare(workers, cases, args.devices))
        passed = [report(workers, cases, device, args.seconds) for device in args.devices]
        return int(not all(passed))
    finally:
        with ThreadPoolExecutor(len(workers)) as pool:
            pool.map(Worker.close, workers)


if __name__ == "__main__":
    sys.exit(main())
