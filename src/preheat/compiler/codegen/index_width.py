"""Chooses between 32-bit and 64-bit index arithmetic for each kernel.

A tensor whose size fits 32 bits can still have an address whose terms do not. So every formula
that a kernel evaluates in 32 bits is bounded, and the bound becomes one of the plan's guards.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from preheat import dims
from preheat.compiler.codegen.template import Emitted, Template
from preheat.compiler.schedule.schedule import INT32_INDEX_LIMIT, Schedule
from preheat.dims import Condition, Dim
from preheat.plan import Repeat

Emit: TypeAlias = Callable[[Template[Any, Any], Hashable], Emitted]


class IndexWidths:
    """Emits the kernels of a schedule, each in 32 bits if that cannot overflow at `hints`."""

    def __init__(
        self,
        schedule: Schedule,
        hints: Mapping[str, int],
        emit: Emit = lambda template, choice: template.emit(choice),
    ) -> None:
        self._schedule, self._hints, self._emit = schedule, hints, emit
        self._bounds: dict[Dim, None] = {}
        counters = frozenset(_counters(schedule.repeats))
        self._bound_of = cache(lambda xs: dims.envelope(dims.magnitude(x, counters) for x in xs))

    def emit(self, template: Template[Any, Any], choice: Hashable) -> Emitted:
        emitted = self._emit(template, choice)
        if _fits(bound := self._bound_of(emitted.int32_formulas)).holds(self._hints):
            self._bounds[bound] = None
            return emitted
        wide = replace(self._schedule, wide_offsets=True)
        return type(template)(wide, template.group, template.target).emit(choice)

    @property
    def guards(self) -> list[Condition]:
        """What the kernels emitted so far assume. Usually one guard serves them all."""
        joint = dims.envelope(self._bounds)
        bounds = [joint] if _fits(joint).holds(self._hints) else self._bounds
        return [_fits(x) for x in bounds if dims.interval(x)[1] > INT32_INDEX_LIMIT]


def _fits(bound: Dim) -> Condition:
    return dims.at_least(INT32_INDEX_LIMIT, bound)


def _counters(repeats: Sequence[Repeat]) -> Iterator[tuple[str, Dim]]:
    for repeat in repeats:
        yield repeat.counter, repeat.count
        yield from _counters(repeat.inner)
