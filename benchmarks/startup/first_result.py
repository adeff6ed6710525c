"""Time from the start of a process to its first result, and the first call at other shapes."""

from __future__ import annotations

import argparse
import compileall
import itertools
import json
import os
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
from benchmarks.harness.processes import Failure, attempt
from benchmarks.harness.report import table
from corpus.layout import MODEL, Array
from corpus.reference import worst_error

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_TOLERANCES = {"cuda": 1e-2, "cpu": 1e-3}
_THEIRS, _FILLED, _EMPTY = "onnxruntime", "preheat, cache filled", "preheat, cache empty"
_SCRIPT = Path(__file__).with_name("child.py")


@dataclass
class Start:
    phases: dict[str, float]
    activities: dict[str, float]
    """Within the creation of the session."""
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


def start(library: str, folder: Path, device: str, scratch: Path, extras: str = "") -> Start:
    results = scratch / "outputs.npz"
    environment = os.environ | {"PREHEAT_CACHE_DIR": str(scratch / "cache")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    arguments = [library, _PROVIDERS[device], str(folder), str(results), extras]
    launched = time.time()
    done = subprocess.run(
        [sys.executable, "-P", str(_SCRIPT), *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        timeout=300,
        check=True,
    )
    report = json.loads(done.stdout.splitlines()[-1])
    marks = report.pop("marks")
    spans = itertools.pairwise([launched, *marks.values()])
    phases = {name: end - begin for name, (begin, end) in zip(marks, spans, strict=True)}
    with np.load(results) as archive:
        return Start(phases, outputs=list(archive.values()), **report)


def measure(folder: Path, device: str, repeats: int) -> Case:
    with (folder / MODEL).open("rb") as file:  # So that neither side waits for the disk.
        while file.read(1 << 24):
            pass
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        empty = start("preheat", folder, device, scratch, "activities")
        theirs, ours = [], []
        for repeat in range(repeats):
            extras = "shapes" if repeat == repeats - 1 else ""
            theirs.append(start("onnxruntime", folder, device, scratch, extras))
            ours.append(start("preheat", folder, device, scratch, extras))
        watched = start("preheat", folder, device, scratch, "activities")
    for run in (empty, *ours, watched):
        error = worst_error(run.outputs, theirs[-1].outputs[: len(run.outputs)])
        if not error <= _TOLERANCES[device]:
            raise ValueError(f"the outputs are wrong by {error:.1e} in relative L2")
    return Case(
        {_THEIRS: _median(theirs), _FILLED: _median(ours), _EMPTY: empty},
        {_FILLED: watched.activities, _EMPTY: empty.activities},
        {"preheat": ours[-1].shapes, _THEIRS: theirs[-1].shapes},
    )


def render(cases: dict[str, Case]) -> Iterator[str]:
    phases = list(next(iter(cases.values())).starts[_THEIRS].phases)
    yield table(
        ["Case", "Side", "To first result, s", "/ onnxruntime", *phases, "Compiler imported"],
        (
            [
                name,
                side,
                f"{run.seconds:.2f}",
                f"{run.seconds / case.starts[_THEIRS].seconds:.2f}",
                *(f"{seconds:.2f}" for seconds in run.phases.values()),
                "" if side == _THEIRS else _yes_or_no(run.compiled),
            ]
            for name, case in cases.items()
            for side, run in case.starts.items()
        ),
    )
    yield "\n".join(
        f"- The session of {name}, {side}: "
        + ", ".join(f"{x} {spent[x]:.2f}" for x in sorted(spent, key=lambda x: -spent[x]))
        for name, case in cases.items()
        for side, spent in case.activities.items()
    )
    yield table(
        ["Case", "Unseen shape", "Side", "First call, ms", "Steady, ms", "Compiler imported"],
        (
            [
                name,
                shape["shape"],
                side,
                f"{shape['first'] * 1e3:.2f}",
                f"{shape['steady'] * 1e3:.2f}",
                "" if side == _THEIRS else _yes_or_no(shape["compiled"]),
            ]
            for name, case in cases.items()
            for side, shapes in case.shapes.items()
            for shape in shapes
        ),
    )


def _median(runs: Sequence[Start]) -> Start:
    return sorted(runs, key=lambda run: run.seconds)[(len(runs) - 1) // 2]


def _yes_or_no(truth: bool) -> str:
    return "yes" if truth else "no"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="part of a name, such as bert")
    add("--corpus", type=Path, metavar="DIR", help="a folder of models, in place of the corpus")
    add("--device", default="cpu", choices=_PROVIDERS)
    add("--repeats", type=int, default=3, help="of each side's start with a filled cache")
    args = parser.parse_args()
    # An installer does this. A checkout might otherwise compile its Python at every start.
    compileall.compile_dir(Path(preheat.__file__).parent, quiet=2)

    cases, failed = {}, False
    for folder in find_cases(args.names, args.corpus):
        case = attempt(partial(measure, folder, args.device, args.repeats))
        if isinstance(case, Failure):
            print(f"{folder.name} failed: {case.reason}\n")
            failed = True
        else:
            cases[folder.name] = case
    if cases:
        print("\n\n".join(render(cases)))
    return int(failed)
