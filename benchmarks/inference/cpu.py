"""Time preheat beside ONNX Runtime on the CPU."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness.cases import find_cases
from benchmarks.harness.interleaved import Runner, SessionProcess, median_seconds
from benchmarks.harness.processes import CORES, Failure, attempt
from benchmarks.harness.report import table
from corpus.cases import error_limit
from corpus.layout import MODEL, Feeds, read_inputs
from corpus.reference import worst_error


@dataclass(frozen=True)
class Result:
    median_ms: float
    start_seconds: float
    """Creating the session and making the first call. For preheat that is mostly compiling."""
    peak_mib: float
    """The process's peak RSS so far, so it includes compiling and earlier inputs."""


@dataclass(frozen=True)
class Comparison:
    ours: Result
    theirs: Result
    error: float

    @property
    def ratio(self) -> float:
        return self.theirs.median_ms / self.ours.median_ms


def compare(
    folder: Path, inputs: Sequence[Feeds], threads: int, seconds: float
) -> Iterator[Comparison | Failure]:
    """One result for each of `inputs`."""
    with (
        closing(SessionProcess("preheat", folder / MODEL, threads)) as ours,
        closing(SessionProcess("onnxruntime", folder / MODEL, threads)) as theirs,
    ):
        for feeds in inputs:
            yield attempt(
                partial(_check_and_time, [ours, theirs], feeds, error_limit(folder.name), seconds)
            )


def _check_and_time(
    sides: list[SessionProcess], feeds: Feeds, limit: float, seconds: float
) -> Comparison | Failure:
    got, want = (side.ask(Runner.feed, feeds) for side in sides)
    if (error := worst_error(got, want)) >= limit:
        return Failure(f"the result is wrong: relative L2 {error:.1e}")
    ours, theirs = (
        Result(median * 1e3, side.ask(Runner.start_seconds), side.ask(Runner.peak_mib))
        for side, median in zip(sides, median_seconds(sides, seconds), strict=True)
    )
    return Comparison(ours, theirs, error)


def render(cases: Mapping[str, Comparison | Failure]) -> str:
    header = ["Model", "preheat, ms", "ORT, ms", "ORT / preheat", "Relative L2"]
    header += ["Compile, s", "Peak MiB", "ORT's peak MiB"]
    rows = [[name, *_cells(result)] for name, result in cases.items()]
    ratios = [result.ratio for result in cases.values() if isinstance(result, Comparison)]
    if len(ratios) == len(cases):  # A mean of the survivors would flatter.
        rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}"])
    return table(header, [row + [""] * (len(header) - len(row)) for row in rows])


def _cells(result: Comparison | Failure) -> list[str]:
    if isinstance(result, Failure):
        return [f"failed: {' '.join(result.reason.split())}"]
    ours, theirs = result.ours, result.theirs
    return [
        f"{ours.median_ms:.3f}",
        f"{theirs.median_ms:.3f}",
        f"{result.ratio:.2f}",
        f"{result.error:.1e}",
        f"{ours.start_seconds - ours.median_ms / 1e3:.1f}",
        f"{ours.peak_mib:.0f}",
        f"{theirs.peak_mib:.0f}",
    ]


def describe_machine() -> str:
    import llvmlite.binding as llvm
    import onnxruntime

    from preheat.runtime.cpu import host_target

    processor = f"{llvm.get_host_cpu_name()} ({host_target()}), {CORES} logical cores"
    return f"{processor}, ONNX Runtime {onnxruntime.__version__}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a model's name, or part of it")
    add("--threads", nargs="+", type=int, default=[1, 0], help="0 leaves it to each library")
    add("--corpus", type=Path, metavar="DIR", help="a folder of models, in place of the corpus")
    add("--json", type=Path, metavar="FILE", help="also keep the results here, as they arrive")
    add("--seconds", type=float, default=0.6, help="how long each side is timed on each case")
    add("--all-inputs", action="store_true", help="not only each model's first")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    folders, machine = find_cases(args.names, args.corpus), describe_machine()
    results: dict[int, dict[str, Comparison | Failure]] = {threads: {} for threads in args.threads}
    print(machine, flush=True)
    for threads, cases in results.items():
        for folder in folders:
            inputs = read_inputs(folder)[: None if args.all_inputs else 1]
            for number, result in enumerate(compare(folder, inputs, threads, args.seconds)):
                name = f"{folder.name} #{number}" if args.all_inputs else folder.name
                cases[name] = result
                print(name, *_cells(result), file=sys.stderr, flush=True)
                if args.json:
                    record = {"machine": machine, "threads": results}
                    args.json.write_text(json.dumps(record, indent=2, default=asdict))
        print(f"\nThreads: {threads or 'automatic'}\n\n{render(cases)}", flush=True)
    return int(any(isinstance(r, Failure) for cases in results.values() for r in cases.values()))
