"""The sweep's results as Markdown: a row for each model, and columns for each way of running it."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from benchmarks.harness.processes import Failure
from benchmarks.harness.tables import show

NOT_EXPORTED = Failure("not exported")
_LABELS = {"cuda": "GPU", "cpu": "CPU", "torchscript": "TorchScript"}


class Result(NamedTuple):
    ours_ms: float
    theirs_ms: float
    error: float

    @property
    def ratio(self) -> float:
        return self.theirs_ms / self.ours_ms


Outcomes: TypeAlias = Mapping[Path, Result | Failure]
"""Each case's result or failure, on one device."""


def report(by_device: Mapping[str, Outcomes]) -> None:
    columns: dict[str, dict[str, list[str]]] = {}
    for device, outcomes in by_device.items():
        for case, outcome in outcomes.items():
            column = ", ".join(_LABELS.get(name, name) for name in (device, case.suffix[1:]))
            columns.setdefault(column, {})[case.stem] = cells(outcome)
            if isinstance(outcome, Failure):
                print(f"{case.stem}, {column}: {outcome.cell}", file=sys.stderr)
    summary = ["Device", "Right", "Geometric mean", "Least ratio", "Worst relative L2"]
    show(summary, (_summary(device, outcomes) for device, outcomes in by_device.items()))
    rows = (
        [name, *(cell for column in columns.values() for cell in column.get(name, ["", ""]))]
        for name in sorted(set[str]().union(*columns.values()))
    )
    show(["Model", *(f"{x}, {unit}" for x in columns for unit in ("ms", "ratio"))], rows)


def cells(outcome: Result | Failure) -> list[str]:
    if isinstance(outcome, Failure):
        return ["Not run" if outcome == NOT_EXPORTED else "Failed", ""]
    return [f"{outcome.ours_ms:.2f} / {outcome.theirs_ms:.2f}", f"{outcome.ratio:.2f}"]


def _summary(device: str, outcomes: Outcomes) -> list[str]:
    results = [outcome for outcome in outcomes.values() if isinstance(outcome, Result)]
    row = [_LABELS[device], f"{len(results)} of {len(outcomes)}"]
    if ratios := [result.ratio for result in results]:
        row += [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]
        row.append(f"{max(result.error for result in results):.0e}")
    return row
