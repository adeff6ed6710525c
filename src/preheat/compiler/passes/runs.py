"""Positions along one axis, whose length may be free."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from preheat import dims
from preheat.dims import Dim


class Run(NamedTuple):
    """The last token is `Run(n - 1, 1)`, or `Run(n - 1, batch, n)` once a batch is flattened."""

    start: Dim
    length: Dim
    step: Dim = 1

    def at(self, place: Dim) -> Dim:
        return self.start + self.step * place

    @property
    def stop(self) -> Dim:
        return self.at(self.length - 1) + 1


Runs: TypeAlias = tuple[Run, ...]
"""In order. If there are several, each has a step of 1 and no two touch."""


def length(runs: Runs) -> Dim:
    return sum(run.length for run in runs)


def hull(runs: Runs) -> Run:
    return Run(runs[0].start, runs[-1].stop - runs[0].start)


def place(position: Dim, among: Runs) -> Dim:
    """How many of the runs' positions come before `position`, which is one of them."""
    passed = 0
    while passed + 1 < len(among) and dims.proves_at_least(position, among[passed + 1].start):
        passed += 1
    return length(among[:passed]) + dims.floordiv(
        position - among[passed].start, among[passed].step
    )


def union(a: Runs, b: Runs, extent: Dim) -> Runs:
    """Runs that hold both. Unless they are equal or static, that is the whole axis."""
    if a == b:
        return a
    ends = [(run.start, run.stop) for run in (*a, *b)]
    static = [(x, y) for x, y in ends if isinstance(x, int) and isinstance(y, int)]
    if static != ends:
        return (Run(0, extent),)
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(static):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(Run(start, stop - start) for start, stop in merged)


@lru_cache(maxsize=1 << 10)
def swept(formula: Dim, extent: Dim) -> Run | None:
    """A run that holds every position on the axis that `formula` gives, if less than all do."""
    run = _progression(formula)
    if run is None or not _lies_on_axis(run, extent):
        if not isinstance(extent, int):
            return None
        low, high = dims.interval(formula)
        start, stop = int(max(low, 0)), int(min(high + 1, extent))
        run = Run(start, max(stop - start, 0))
    return None if run.length in (0, extent) else run


def _progression(formula: Dim) -> Run | None:
    """The values of `start + step * index`."""
    match list(dims.indices(formula)):
        case []:
            return Run(formula, 1)
        case [index]:
            step, start = dims.split_linear(formula, index)
            if not dims.indices(step, start) and dims.proves_at_least(step, 1):
                return Run(start, index.extent, step)
    return None


def _lies_on_axis(run: Run, extent: Dim) -> bool:
    """It may depend only on what the axis does, and so not on the turn of a loop."""
    is_steady = all(dims.variables(x) <= dims.variables(extent) for x in run)
    is_inside = dims.is_nonnegative(run.start) and dims.proves_at_least(extent, run.stop)
    return is_steady and is_inside
