"""Compare the safe default, the rule and a search, on whole models and kernel by kernel."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.harness.cases import find_cases
from benchmarks.harness.processes import TIMEOUT, Failure, isolated
from benchmarks.harness.sides import PROVIDERS
from benchmarks.harness.tables import show
from corpus.layout import MODEL, Feeds, read_inputs
from corpus.reference import reference_outputs, worst_error

if TYPE_CHECKING:
    from preheat import InferenceSession
    from preheat.compiler.tuning.tuner import TuningTask

_LIMITS = {"cpu": 1e-4, "cuda": 1e-2}
_MODES = "EXHAUSTIVE", "HEURISTIC", "DEFAULT"
_ROUNDS = 5


@dataclass(frozen=True)
class Comparison:
    milliseconds: Mapping[str, float]
    error: float
    search_seconds: float
    kernel_ratio: float
    """The time in kernels with the rule over that with the search, as the tuner measured it."""
    records: list[dict[str, Any]]


def open_session(
    folder: Path, device: str, mode: str, cache: str
) -> tuple[InferenceSession, list[TuningTask]]:
    """A session, and a list that collects the steps which its search tunes."""
    import preheat

    os.environ["PREHEAT_CACHE_DIR"] = cache
    provider = PROVIDERS[device], {"cudnn_conv_algo_search": mode}
    session = preheat.InferenceSession(folder / MODEL, providers=[provider])
    tasks: list[TuningTask] = []
    session._backend.observe = tasks.append
    return session, tasks


def compare(folder: Path, feeds: Feeds, device: str, cache: str, seconds: float) -> Comparison:
    searched, tasks = open_session(folder, device, "EXHAUSTIVE", cache)
    search_seconds = _first_call_seconds(searched, feeds)
    others = (open_session(folder, device, mode, cache)[0] for mode in _MODES[1:])
    sessions = dict(zip(_MODES, (searched, *others), strict=True))

    (expected,) = reference_outputs(folder / MODEL, [feeds], threads=0)
    error = max(worst_error(x.run(None, feeds), expected) for x in [*sessions.values()] * 3)
    if error > _LIMITS[device]:
        raise ValueError(f"the relative L2 error is {error:.1e}")
    results = [(x.launches, x.result) for x in tasks if x.result]
    before = sum(launches * result.rule_microseconds for launches, result in results)
    after = sum(launches * result.microseconds for launches, result in results)
    return Comparison(
        _medians_ms(sessions, feeds, seconds),
        error,
        search_seconds,
        before / after if after else 1,
        [record for task in tasks for record in _records(task)],
    )


def timed_again(folder: Path, feeds: Feeds, device: str, cache: str) -> int:
    session, tasks = open_session(folder, device, "EXHAUSTIVE", cache)
    session.run(None, feeds)
    return sum(len(task.outcome.seconds) for task in tasks if task.outcome)


def _first_call_seconds(session: InferenceSession, feeds: Feeds) -> float:
    started = time.perf_counter()
    session.run(None, feeds)
    return time.perf_counter() - started


def _medians_ms(
    sessions: Mapping[str, InferenceSession], feeds: Feeds, seconds: float
) -> dict[str, float]:
    times: dict[str, list[float]] = {mode: [] for mode in sessions}
    for mode in [*sessions] * _ROUNDS:
        times[mode] += _call_seconds(sessions[mode], feeds, seconds / _ROUNDS)
    return {mode: 1e3 * statistics.median(each) for mode, each in times.items()}


def _call_seconds(session: InferenceSession, feeds: Feeds, seconds: float) -> Iterator[float]:
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        session.run(None, feeds)
        yield time.perf_counter() - start


def _records(task: TuningTask) -> Iterator[dict[str, Any]]:
    if (outcome := task.outcome) is None:
        return
    common: dict[str, Any] = {"kernel": task.name, "launches": task.launches}
    for choice in (*outcome.seconds, *outcome.rejected):
        record = common | {"algorithm": type(choice).__name__, "tile": astuple(choice)}
        record |= {"is_rule": choice == task.rule, "is_chosen": choice == outcome.winner}
        if choice in outcome.rejected:
            yield record | {"rejected": outcome.rejected[choice]}
        else:
            yield record | {"microseconds": 1e6 * outcome.seconds[choice] * task.launches}


def _cells(found: Comparison, again: int) -> list[str]:
    search, rule, safe = (found.milliseconds[mode] for mode in _MODES)
    return [
        *(f"{milliseconds:.3f}" for milliseconds in (safe, rule, search)),
        f"{rule / search:.2f}",
        f"{found.kernel_ratio:.2f}",
        f"{found.search_seconds:.1f}",
        f"{len(found.records)} ({sum('rejected' in record for record in found.records)})",
        str(again),
        f"{found.error:.1e}",
    ]


_HEADER = [
    *("Case", "DEFAULT, ms", "Rule, ms", "Search, ms", "Rule / search", "In kernels"),
    *("Search, s", "Candidates (dropped)", "Timed again", "Relative L2"),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="part of a name, such as bert")
    add("--models", type=Path, metavar="DIR", help="folders of models; by default the corpus")
    add("--device", choices=PROVIDERS, default="cuda")
    add("--inputs", type=int, nargs="+", default=[0], metavar="N", help="which inputs_N.npz")
    add("--seconds", type=float, default=1, help="how long to call each session")
    add("--json", type=Path, metavar="FILE", help="add a line for each candidate of each kernel")
    args = parser.parse_args()
    rows, failed = [], False
    for folder in find_cases(args.names, args.models):
        for feeds in (x for n, x in enumerate(read_inputs(folder)) if n in args.inputs):
            case = f"{folder.name} {'x'.join(map(str, next(iter(feeds.values())).shape))}"
            with tempfile.TemporaryDirectory(prefix="preheat-") as cache:
                place = folder, feeds, args.device, cache
                found = isolated(partial(compare, *place, args.seconds), timeout=1800)
                is_failure = isinstance(found, Failure)
                again = found if is_failure else isolated(partial(timed_again, *place), TIMEOUT)
            failed |= again != 0
            if isinstance(found, Comparison) and isinstance(again, int):
                rows.append([case, *_cells(found, again)])
                print(" | ".join(rows[-1]), file=sys.stderr, flush=True)
            else:
                print(f"{case}: {again}", file=sys.stderr, flush=True)
            if args.json and isinstance(found, Comparison):
                with args.json.open("a") as file:
                    file.writelines(f"{json.dumps({'case': case} | x)}\n" for x in found.records)
    show(_HEADER, rows)
    return int(failed)
