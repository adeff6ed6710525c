"""Time large models beside torch.compile over cuBLAS and cuDNN, with tensors kept on the card."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.floors import measure_ceilings
from benchmarks.harness.measure import ERROR_LIMIT
from benchmarks.harness.processes import TIMEOUT, Failure, Worker
from benchmarks.harness.tables import show
from benchmarks.inference.large import sides
from benchmarks.inference.large.cases import CASES, HEADLINE
from benchmarks.inference.large.kernels import kernel_table
from corpus.reference import worst_error
from preheat.options import PRECISIONS, CompileOptions

_ROUNDS = 3
_FLOAT8_LIMIT = 0.25
"""In relative L2. Each FP8 matmul adds about 0.04, and unrelated outputs give 1.4."""


class Contest(NamedTuple):
    folder: Path
    ours: Worker
    peer: Worker


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="keeps the exported models")
    add("names", nargs="*", metavar="NAME", help=f"the start of any of: {', '.join(CASES)}")
    add("--kernels", action="store_true", help="show each kernel's share of its floor")
    add("--float8", action="store_true", help="time that precision, with our float16 as the peer")
    add("--seconds", type=float, default=0.15, help=f"for each side, in each of {_ROUNDS} rounds")
    add("--timeout", type=float, default=TIMEOUT, help="seconds allowed to one side to start")
    return parser.parse_args()


def race(
    contest: Contest, started: list[Any], seconds: float, limit: float
) -> list[float] | Failure:
    """Both sides' milliseconds, and their errors. They alternate, since the clock drifts."""
    if failure := next((x for x in started if isinstance(x, Failure)), None):
        return failure
    output, (peer_output, expected) = started
    error, peer_error = (worst_error([x], [expected]) for x in (output, peer_output))
    if not error <= max(limit, 2 * peer_error):
        return Failure(f"the result is wrong: relative L2 {error:.1e}, the peer's {peer_error:.1e}")
    work = partial(sides.time_calls, seconds)
    times: list[Any] = [side.run(work, TIMEOUT) for _ in range(_ROUNDS) for side in contest[1:]]
    if failure := next((x for x in times if isinstance(x, Failure)), None):
        return failure
    return [statistics.median(times[::2]), statistics.median(times[1::2]), error, peer_error]


def report(results: dict[str, list[float]], titles: tuple[str, str]) -> None:
    rows = [
        [CASES[name].title, f"{ours:.3f}", f"{peer:.3f}", f"{peer / ours:.2f}"]
        + [f"{x:.1e}" for x in errors]
        for name, (ours, peer, *errors) in results.items()
    ]
    if results.keys() >= HEADLINE.keys():
        mean = statistics.geometric_mean(results[x][1] / results[x][0] for x in HEADLINE)
        rows.insert(len(HEADLINE), ["Geometric mean", "", "", f"{mean:.2f}"])
    show(["Case", *(f"{x}, ms" for x in titles), "Ratio", *(f"Error of {x}" for x in titles)], rows)


def main() -> int:
    args = parse_arguments()
    names = [name for name in CASES if name.startswith(tuple(args.names or [""]))]
    if not names:
        sys.exit(f"No case matches. Choose from {', '.join(CASES)}.")
    precision, limit = ("float8", _FLOAT8_LIMIT) if args.float8 else ("float32", ERROR_LIMIT)
    with ExitStack() as stack:
        contests = [
            Contest(args.folder / name, *(stack.enter_context(closing(Worker())) for _ in range(2)))
            for name in names
        ]
        jobs: list[tuple[Worker, Callable[[], Any]]] = []
        for folder, ours, peer in contests:
            jobs.append((ours, partial(sides.start_preheat, folder, precision)))
            if args.float8:  # Both sides read the export.
                ours.run(partial(sides.export, folder), args.timeout)
                jobs.append((peer, partial(sides.start_float16, folder)))
            else:
                jobs.append((peer, partial(sides.start_peer, folder.name)))
        with ThreadPoolExecutor(len(jobs)) as pool:
            started = list(pool.map(lambda job: job[0].run(job[1], args.timeout), jobs))

        results = {}
        for number, (name, contest) in enumerate(zip(names, contests, strict=True)):
            if not args.float8:
                contest.peer.run(sides.capture_peer, args.timeout)
            result = race(contest, started[2 * number : 2 * number + 2], args.seconds, limit)
            if isinstance(result, Failure):
                print(f"{name}: {result.reason}", file=sys.stderr)
            else:
                results[name] = result
        report(results, ("FP8", "float16") if args.float8 else ("preheat", "torch.compile"))

        if args.kernels:
            ceilings = measure_ceilings("cuda")
            for contest in contests:
                options = CompileOptions(precision=PRECISIONS[precision])
                work = partial(kernel_table, contest.folder, options, ceilings)
                print(contest.ours.run(work, args.timeout), end="\n\n", flush=True)
    return int(len(results) < len(names))
