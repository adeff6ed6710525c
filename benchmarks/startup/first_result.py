"""Time from the start of a process to its first result, and the first call at other shapes."""

from __future__ import annotations

import argparse
import compileall
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import preheat
from benchmarks.harness.cases import find_cases
from benchmarks.harness.processes import TIMEOUT, Failure, attempt
from benchmarks.harness.sides import PROVIDERS
from benchmarks.harness.tables import rounded, show
from corpus.cases import CHAOTIC, fetch
from corpus.layout import MODEL, Array, Builder, Feeds, write_case
from corpus.random_phi import Phi
from corpus.reference import spectral_distance, worst_error
from corpus.synthetic.densenet import write_densenet
from preheat import machine

_TOLERANCES = {"cuda": 1e-2, "cpu": 1e-3}
_GENERATION_TOLERANCES = {"cuda": 2e-2, "cpu": 0.1}
"""As in `benchmarks language`: for float16, and for activations that are rounded to int8."""
_MOST_SPECTRAL_DISTANCE = 0.4
"""ONNX Runtime is 0.31 from itself when Kokoro's voice is scaled by 1.00001."""
_THEIRS, _EMPTY, _SECOND, _FILLED = _SIDES = (
    "ONNX Runtime",
    "Cache empty",
    "Second start",
    "Cache filled",
)
_PROMPT_TOKENS = 128
_SPEECH = "kokoro"
"""It has the most kernels by far. Other benchmarks leave it out, as its output is chaotic."""
_SCRIPT = Path(__file__).with_name("child.py")


@dataclass
class Start:
    phases: dict[str, float]
    activities: dict[str, float]
    """From the creation of the session to the first result."""
    exit_seconds: float
    compiled: bool
    shapes: list[dict[str, Any]]
    outputs: list[Array]

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


@dataclass
class Case:
    starts: dict[str, Start]
    """Each side's median."""
    activities: dict[str, dict[str, float]]
    shapes: dict[str, list[dict[str, Any]]]


def write_phi(path: Path, phi: Phi | None = None) -> list[Feeds]:
    """ONNX Runtime's side is a session that runs the prompt, with no past."""
    (phi := phi or Phi()).write(path.parent)
    prompt = np.random.default_rng(0).integers(1, phi.vocabulary, (1, _PROMPT_TOKENS))
    past = np.zeros((1, phi.kv_heads, 0, phi.head_size), phi.dtype)
    names = (f"past_key_values.{n}.{part}" for n in range(phi.layers) for part in ("key", "value"))
    return [
        {"input_ids": prompt, "attention_mask": np.ones_like(prompt)} | dict.fromkeys(names, past)
    ]


RANDOM: dict[str, Builder] = {"densenet121": write_densenet, "phi35": write_phi}
"""Models with random weights, which are written when they are named."""


def start(
    library: str,
    folder: Path,
    device: str,
    scratch: Path,
    extras: str = "",
    mode: str = "background",
) -> Start:
    results = scratch / "outputs.npz"
    environment = os.environ | {
        "PREHEAT_CACHE_DIR": str(scratch / "cache"),
        "PREHEAT_COMPILE": mode,
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    arguments = [library, PROVIDERS[device], str(folder), str(results), extras]
    launched = time.time()
    done = subprocess.run(
        [sys.executable, "-P", str(_SCRIPT), *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        timeout=TIMEOUT,
        check=True,
    )
    exited, said = time.time(), json.loads(done.stdout.splitlines()[-1])
    said["exit_seconds"] = exited - said.pop("ended")
    marks = said.pop("marks")
    spans = itertools.pairwise([launched, *marks.values()])
    phases = {name: end - begin for name, (begin, end) in zip(marks, spans, strict=True)}
    with np.load(results) as archive:
        return Start(phases, outputs=list(archive.values()), **said)


def measure(folder: Path, device: str, repeats: int, *, watches: bool) -> Case:
    for path in folder.glob(f"{MODEL}*"):  # So that neither side waits for the disk.
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    with tempfile.TemporaryDirectory() as name:
        ours = partial(start, "preheat", folder, device, scratch := Path(name))
        watched = {_EMPTY: ours("activities")} if watches else {}
        runs = _first_starts(folder, device, scratch, repeats)
        ours(mode="wait")
        runs[_FILLED] = _filled_starts(folder, device, scratch, repeats)
        watched |= {_FILLED: ours("activities")} if watches else {}
    wanted = runs[_THEIRS][-1].outputs
    for run in (*runs[_FILLED], *runs[_SECOND], *runs[_EMPTY]):
        _check(folder, device, run.outputs, wanted[: len(run.outputs)])
    return Case(
        {side: _median(each) for side, each in runs.items()},
        {side: run.activities for side, run in watched.items()},
        {side: runs[side][-1].shapes for side in (_FILLED, _THEIRS)},
    )


def _first_starts(folder: Path, device: str, scratch: Path, repeats: int) -> dict[str, list[Start]]:
    runs: dict[str, list[Start]] = {_THEIRS: [], _EMPTY: [], _SECOND: []}
    for extras in _extras(repeats):
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        runs[_THEIRS].append(start("onnxruntime", folder, device, scratch, extras))
        runs[_EMPTY].append(start("preheat", folder, device, scratch))
        runs[_SECOND].append(start("preheat", folder, device, scratch))
    return runs


def _filled_starts(folder: Path, device: str, scratch: Path, repeats: int) -> list[Start]:
    return [start("preheat", folder, device, scratch, extras) for extras in _extras(repeats)]


def _extras(repeats: int) -> list[str]:
    """Only the last start goes on to the unseen shapes."""
    return [*[""] * (repeats - 1), "shapes"]


def _check(folder: Path, device: str, got: Sequence[Array], wanted: Sequence[Array]) -> None:
    if folder.name in CHAOTIC:  # No two runs give the same waveform.
        if not (distance := spectral_distance(got[0], wanted[0])) <= _MOST_SPECTRAL_DISTANCE:
            raise ValueError(f"the log spectrogram is off by {distance:.2f}")
        return
    generates = (folder / "genai_config.json").exists()
    limit = (_GENERATION_TOLERANCES if generates else _TOLERANCES)[device]
    if not (error := worst_error(got, wanted)) <= limit:
        raise ValueError(f"the outputs are wrong by {error:.1e} in relative L2")


def report(cases: dict[str, Case]) -> None:
    times = (
        [name, *(f"{case.starts[side].seconds:.2f}" for side in _SIDES)]
        for name, case in cases.items()
    )
    show(["Model", *(f"{side}, s" for side in _SIDES)], times)
    ratios = [x.starts[_EMPTY].seconds / (x.starts[_THEIRS].seconds + 1) for x in cases.values()]
    print("An empty cache's time, over ONNX Runtime's plus one second:\n")
    summary = statistics.geometric_mean(ratios), max(ratios)
    show(["Geometric mean", "Greatest"], [[f"{x:.2f}" for x in summary]])
    _show_phases(cases)
    _show_shapes(cases)
    for name, case in cases.items():
        for side, spent in case.activities.items():
            longest_first = sorted(spent, key=spent.__getitem__, reverse=True)
            print(f"- {name}, {side}:", ", ".join(f"{x} {spent[x]:.2f}" for x in longest_first))


def _show_phases(cases: dict[str, Case]) -> None:
    phases = next(iter(cases.values())).starts[_THEIRS].phases
    rows = (
        [
            name,
            side,
            *(f"{seconds:.2f}" for seconds in (*run.phases.values(), run.exit_seconds)),
            "" if side == _THEIRS else _yes_or_no(run.compiled),
        ]
        for name, case in cases.items()
        for side, run in case.starts.items()
    )
    show(["Model", "Start", *phases, "Exit", "Compiler imported"], rows)


def _show_shapes(cases: dict[str, Case]) -> None:
    header = ["Model", "Unseen shape", "First call, ms", "Next, ms"]
    header += ["ORT's first, ms", "ORT's next, ms"]
    rows = (
        [
            name,
            ours["shape"],
            *(rounded(x[call] * 1e3) for x in (ours, theirs) for call in ("first", "steady")),
            _yes_or_no(ours["compiled"]),
        ]
        for name, case in cases.items()
        for ours, theirs in zip(case.shapes[_FILLED], case.shapes[_THEIRS], strict=False)
    )
    show([*header, "Compiler imported"], rows)


def _folders(names: Sequence[str], root: Path | None, scratch: Path) -> Iterator[Path]:
    by_name = RANDOM.keys() | (set() if root else {_SPEECH})
    if (others := [name for name in names if name not in by_name]) or not names:
        yield from find_cases(others, root)
    if not root and (_SPEECH in names or not names):
        yield fetch(_SPEECH)
    for name in filter(RANDOM.__contains__, names):
        if not (folder := (root or scratch) / name).exists():
            write_case(folder, RANDOM[name])
        yield folder


def _median(runs: Sequence[Start]) -> Start:
    return sorted(runs, key=lambda run: run.seconds)[(len(runs) - 1) // 2]


def _yes_or_no(truth: bool) -> str:
    return "yes" if truth else "no"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"such as bert, or {' or '.join(RANDOM)}")
    add("--corpus", type=Path, metavar="DIR", help="a folder of models, in place of the corpus")
    add("--device", default="cpu", choices=PROVIDERS)
    add("--repeats", type=int, default=3, help="of each kind of start")
    add("--cores", type=int, help="use only this many, on Linux")
    add("--profile", action="store_true", help="also show where the time goes")
    args = parser.parse_args()
    if args.cores:
        os.sched_setaffinity(0, sorted(machine.affinity())[: args.cores])
    # An installer does this. A checkout might otherwise compile its Python at every start.
    compileall.compile_dir(Path(preheat.__file__).parent, quiet=2)

    cases, failed = {}, False
    with tempfile.TemporaryDirectory() as scratch:
        for folder in _folders(args.names, args.corpus, Path(scratch)):
            case = attempt(
                partial(measure, folder, args.device, args.repeats, watches=args.profile)
            )
            if isinstance(case, Failure):
                print(f"{folder.name} failed: {case.reason}", file=sys.stderr)
                failed = True
            else:
                cases[folder.name] = case
    if cases:
        report(cases)
    return int(failed)
