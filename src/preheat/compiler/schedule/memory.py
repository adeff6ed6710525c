"""Memory planning: a scratch slot for each intermediate, shared by disjoint live ranges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from preheat.compiler.ir import Graph, Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.loops import Share
from preheat.dims import Dim
from preheat.plan import Repeat


@dataclass(frozen=True)
class Scratch:
    slot_of: dict[Value, int]
    slots: tuple[tuple[Dim, ...], ...]
    """The bytes that each occupant of a slot needs."""


def plan_scratch(
    graph: Graph,
    groups: Sequence[Group],
    repeats: Sequence[Repeat],
    shares: Mapping[Value, Share],
    concurrent_runs: Sequence[range],
) -> Scratch:
    born: list[list[Value]] = [[] for _ in groups]
    dying: list[list[Value]] = [[] for _ in groups]
    run_of = {step: run for run in concurrent_runs for step in run}
    outputs = {shares[x].owner if x in shares else x for x in graph.outputs}
    for value, life in _live_ranges(groups, repeats, shares).items():
        if value not in outputs:
            born[run_of.get(life[0], life)[0]].append(value)
            dying[run_of.get(life[-1], life)[-1]].append(value)

    slot_of: dict[Value, int] = {}
    needs: list[dict[Dim, int]] = []
    free: list[int] = []
    for starting, finished in zip(born, dying, strict=True):
        for value in starting:
            parts = shares[value].parts if value in shares else 1
            need = parts * value.size * value.dtype.itemsize
            estimate = typical(need)
            # Of equal fits, the slot freed last is the likeliest to be in the cache.
            fits = {slot: _misfit(max(needs[slot].values()), estimate) for slot in reversed(free)}
            slot = slot_of[value] = min(fits, key=fits.__getitem__, default=len(needs))
            if slot in fits:
                free.remove(slot)
            else:
                needs.append({})
            needs[slot][need] = estimate
        free += [slot_of[value] for value in finished]
    slot_of |= {x: slot_of[share.owner] for x, share in shares.items() if share.owner in slot_of}
    return Scratch(slot_of, tuple(tuple(slot) for slot in needs))


def _live_ranges(
    groups: Sequence[Group], repeats: Sequence[Repeat], shares: Mapping[Value, Share]
) -> dict[Value, range]:
    """Live ranges: the kernels during which each buffer, named by its owner, must be kept."""
    lives: dict[Value, range] = {}
    for now, group in enumerate(groups):
        for value in (*group.stores, *(read.value for read in group.reads)):
            owner = shares[value].owner if value in shares else value
            if owner in lives or value in group.stores:
                lives[owner] = range(lives[owner].start if owner in lives else now, now + 1)
    for loop in _spans(repeats):
        for owner, life in lives.items():
            # What crosses the edge of a loop has to last through all its iterations.
            if (life[0] in loop) != (life[-1] in loop):
                lives[owner] = range(min(life.start, loop.start), max(life.stop, loop.stop))
    return lives


def _spans(repeats: Sequence[Repeat]) -> Iterator[range]:
    for repeat in repeats:
        yield from _spans(repeat.inner)
        yield repeat.steps


def _misfit(capacity: int, need: int) -> tuple[int, int]:
    """Grow a slot as little as possible, and then waste as little as possible."""
    return max(need - capacity, 0), capacity - need
