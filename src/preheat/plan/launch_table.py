"""Evaluates a plan's launches at given sizes, with its loops unrolled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from preheat import dims
from preheat.dims import Dim
from preheat.plan.steps import Call, Launch, Repeat, Step, size_class


class _Entry(NamedTuple):
    """A launch, with each formula's place in the table's list of formulas."""

    launch: Launch
    blocks: int
    cycles: int
    workspace: int
    sizes: list[int]
    varying: dict[int, Dim]
    """The sizes that change from one iteration of a loop to the next, by position."""


class LaunchTable:
    """Layers repeat, so a hundred steps have a dozen formulas. Each is evaluated once."""

    def __init__(self, steps: Sequence[Step], repeats: Sequence[Repeat]) -> None:
        places: dict[Dim, int] = {}
        counters = set(_counters(repeats))

        def place(formula: Dim) -> int:
            return places.setdefault(formula, len(places))

        def entry(launch: Launch) -> _Entry:
            varying = {
                position: size
                for position, size in enumerate(launch.sizes)
                if counters and any(x.name in counters for x in dims.variables(size))
            }
            sizes = [place(0 if n in varying else size) for n, size in enumerate(launch.sizes)]
            blocks, cycles, workspace = map(place, (launch.blocks, launch.cycles, launch.workspace))
            return _Entry(launch, blocks, cycles, workspace, sizes, varying)

        self._steps = [(place(x.work), x.limits, [*map(entry, x.launches)]) for x in steps]
        self._formulas, self._repeats = list(places), repeats

    def calls(self, sizes: Mapping[str, int]) -> Iterator[Call]:
        values = [dims.evaluate(formula, sizes) for formula in self._formulas]
        chosen = [each[size_class(limits, values[work])] for work, limits, each in self._steps]
        known = dict(sizes)
        for step in _unrolled(range(len(chosen)), self._repeats, known):
            launch, blocks, cycles, workspace, places, varying = chosen[step]
            if count := values[blocks]:
                arguments = [values[at] for at in places]
                for position, size in varying.items():
                    arguments[position] = dims.evaluate(size, known)
                rest = values[cycles], step, values[workspace]
                yield Call(launch.kernel, count, launch.buffers, arguments, *rest)


def _counters(repeats: Sequence[Repeat]) -> Iterator[str]:
    for repeat in repeats:
        yield repeat.counter
        yield from _counters(repeat.inner)


def _unrolled(steps: range, repeats: Sequence[Repeat], sizes: dict[str, int]) -> Iterator[int]:
    """The steps as they run. Meanwhile `sizes` holds the iteration that each loop is in."""
    done = steps.start
    for repeat in repeats:
        yield from range(done, repeat.steps.start)
        for iteration in range(dims.evaluate(repeat.count, sizes)):
            sizes[repeat.counter] = iteration
            yield from _unrolled(repeat.steps, repeat.inner, sizes)
        done = repeat.steps.stop
    yield from range(done, steps.stop)
