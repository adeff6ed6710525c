"""Assigns each intermediate value a scratch slot. Values whose lives do not overlap share one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from preheat.compiler.ir import Graph, Value
from preheat.compiler.schedule.estimate import typical
from preheat.compiler.schedule.group import Group
from preheat.dims import Dim


@dataclass(frozen=True)
class Scratch:
    slot_of: dict[Value, int]
    slots: tuple[tuple[Dim, ...], ...]
    """The bytes that each occupant of a slot needs."""


def plan_scratch(graph: Graph, groups: Sequence[Group]) -> Scratch:
    last_reader = {read.value: group for group in groups for read in group.reads}
    slot_of: dict[Value, int] = {}
    needs: list[dict[Dim, int]] = []
    free: list[int] = []
    for group in groups:
        for value in (x for x in group.stores if x not in graph.outputs):
            need = value.size * value.dtype.itemsize
            estimate = typical(need)
            # Of equal fits, the slot freed last is the likeliest to be in the cache.
            fits = {slot: _misfit(max(needs[slot].values()), estimate) for slot in reversed(free)}
            slot = slot_of[value] = min(fits, key=fits.__getitem__, default=len(needs))
            if slot in fits:
                free.remove(slot)
            else:
                needs.append({})
            needs[slot][need] = estimate
        finished = dict.fromkeys(x for x, _ in group.reads if last_reader[x] is group)
        free += [slot_of[value] for value in finished if value in slot_of]
    return Scratch(slot_of, tuple(tuple(slot) for slot in needs))


def _misfit(capacity: int, need: int) -> tuple[int, int]:
    """Grow a slot as little as possible, and then waste as little as possible."""
    return max(need - capacity, 0), capacity - need
