"""Strided slices of one axis, whose length may be symbolic."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from preheat import dims
from preheat.dims import Dim


class Slice(NamedTuple):
    """`length` positions, `step` apart.

    The last token is `Slice(n - 1, 1)`, or `Slice(n - 1, batch, n)` once a batch is flattened.
    """

    start: Dim
    length: Dim
    step: Dim = 1

    def at(self, place: Dim) -> Dim:
        return self.start + self.step * place

    @property
    def stop(self) -> Dim:
        return self.at(self.length - 1) + 1


Slices: TypeAlias = tuple[Slice, ...]
"""Slices in order. If there are several, each has a step of 1 and no two touch."""


def length(slices: Slices) -> Dim:
    return sum(part.length for part in slices)


def hull(slices: Slices) -> Slice:
    return Slice(slices[0].start, slices[-1].stop - slices[0].start)


def place(position: Dim, among: Slices) -> Dim:
    """How many of the slices' positions come before `position`, which is one of them."""
    passed = 0
    while passed + 1 < len(among) and dims.proves_at_least(position, among[passed + 1].start):
        passed += 1
    return length(among[:passed]) + dims.floordiv(
        position - among[passed].start, among[passed].step
    )


def union(a: Slices, b: Slices, extent: Dim) -> Slices:
    """Slices that hold both. Unless they are equal or static, that is the whole axis."""
    if a == b:
        return a
    ends = [(part.start, part.stop) for part in (*a, *b)]
    static = [(x, y) for x, y in ends if isinstance(x, int) and isinstance(y, int)]
    if static != ends:
        return (Slice(0, extent),)
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(static):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(Slice(start, stop - start) for start, stop in merged)


@lru_cache(maxsize=1 << 10)
def swept(formula: Dim, extent: Dim) -> Slice | None:
    """A slice that holds every position on the axis that `formula` gives, if less than all do."""
    part = _progression(formula)
    if part is None or not _lies_on_axis(part, extent):
        if not isinstance(extent, int):
            return None
        low, high = dims.interval(formula)
        start, stop = int(max(low, 0)), int(min(high + 1, extent))
        part = Slice(start, max(stop - start, 0))
    return None if part.length in (0, extent) else part


def _progression(formula: Dim) -> Slice | None:
    """The values of `start + step * index`."""
    match list(dims.indices(formula)):
        case []:
            return Slice(formula, 1)
        case [index]:
            step, start = dims.split_linear(formula, index)
            if not dims.indices(step, start) and dims.proves_at_least(step, 1):
                return Slice(start, index.extent, step)
    return None


def _lies_on_axis(part: Slice, extent: Dim) -> bool:
    """Whether it is in bounds, and depends only on the axis's sizes and not on a loop's counter."""
    is_steady = all(dims.variables(x) <= dims.variables(extent) for x in part)
    is_inside = dims.is_nonnegative(part.start) and dims.proves_at_least(extent, part.stop)
    return is_steady and is_inside
