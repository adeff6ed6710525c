"""Works out a plan's calls at new sizes, quickly enough that a new shape goes unnoticed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from preheat import dims
from preheat.dims import Dim
from preheat.plan.steps import Call, Launch, Repeat, Step, size_class


class _Entry(NamedTuple):
    """A launch, with each formula's place in the timetable's list."""

    launch: Launch
    blocks: int
    cycles: int
    sizes: list[int]
    turning: dict[int, Dim]
    """The sizes that change from one turn of a loop to the next, by position."""


class LaunchTable:
    """Layers repeat, so a hundred steps have a dozen formulas. Each is evaluated once."""

    def __init__(self, steps: Sequence[Step], repeats: Sequence[Repeat]) -> None:
        places: dict[Dim, int] = {}
        counters = set(_counters(repeats))

        def place(formula: Dim) -> int:
            return places.setdefault(formula, len(places))

        def entry(launch: Launch) -> _Entry:
            turning = {
                position: size
                for position, size in enumerate(launch.sizes)
                if counters and any(x.name in counters for x in dims.variables(size))
            }
            sizes = [place(0 if n in turning else size) for n, size in enumerate(launch.sizes)]
            return _Entry(launch, place(launch.blocks), place(launch.cycles), sizes, turning)

        self._steps = [(place(x.work), x.limits, [*map(entry, x.launches)]) for x in steps]
        self._formulas, self._repeats = list(places), repeats

    def calls(self, sizes: Mapping[str, int]) -> Iterator[Call]:
        values = [dims.evaluate(formula, sizes) for formula in self._formulas]
        chosen = [each[size_class(limits, values[work])] for work, limits, each in self._steps]
        known = dict(sizes)
        for step in _unrolled(range(len(chosen)), self._repeats, known):
            launch, blocks, cycles, places, turning = chosen[step]
            if count := values[blocks]:
                arguments = [values[at] for at in places]
                for position, size in turning.items():
                    arguments[position] = dims.evaluate(size, known)
                yield Call(launch.kernel, count, launch.buffers, arguments, values[cycles], step)


def _counters(repeats: Sequence[Repeat]) -> Iterator[str]:
    for repeat in repeats:
        yield repeat.counter
        yield from _counters(repeat.inner)


def _unrolled(steps: range, repeats: Sequence[Repeat], sizes: dict[str, int]) -> Iterator[int]:
    """The steps as they run. Meanwhile `sizes` holds the turn that each loop is in."""
    done = steps.start
    for repeat in repeats:
        yield from range(done, repeat.steps.start)
        for turn in range(dims.evaluate(repeat.count, sizes)):
            sizes[repeat.counter] = turn
            yield from _unrolled(repeat.steps, repeat.inner, sizes)
        done = repeat.steps.stop
    yield from range(done, steps.stop)
