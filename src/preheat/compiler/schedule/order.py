"""Orders kernels to keep peak memory low, and finds those that can run concurrently."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.compiler.ir.estimate import typical, typical_bytes
from preheat.compiler.schedule.group import Group, extent


def in_order(groups: Sequence[Group], outputs: Container[Value]) -> list[Group]:
    """A topological order, by list scheduling.

    A kernel that needs no more scratch than it may free runs as soon as it can. One that reads only
    inputs and weights runs as late as it can. The rest keep their order.
    """
    home = {value: group for group in groups for value in group.stores}
    feeders = {
        group: dict.fromkeys(home[x] for x, _ in group.reads if x in home) for group in groups
    }
    readers: dict[Group, list[Group]] = defaultdict(list)
    for group in groups:
        for feeder in feeders[group]:
            readers[feeder].append(group)
    late = {group for group in groups if readers[group] and not feeders[group] and _is_plain(group)}

    def is_thrifty(group: Group) -> bool:
        freed = {x for x, _ in group.reads if x in home and x not in outputs}
        taken = (x for x in group.stores if x not in outputs)
        return _is_plain(group) and sum(map(typical_bytes, taken)) <= sum(map(typical_bytes, freed))

    number = {group: n for n, group in enumerate(groups)}
    eager = set(filter(is_thrifty, groups))
    waiting = {group: feeders[group].keys() - late for group in groups if group not in late}
    ready = [group for group in waiting if not waiting[group]]
    done: dict[Group, None] = {}
    while ready:
        first = min(ready, key=lambda group: (not readers[group] and group in eager, number[group]))
        level = sorted((x for x in ready if x is first or x in eager), key=_longest_blocks_first)
        ready = [group for group in ready if group not in level]
        done |= dict.fromkeys([*(x for group in level for x in feeders[group]), *level])
        for group in level:
            for reader in readers[group]:
                waiting[reader].remove(group)
                if not waiting[reader]:
                    ready.append(reader)
    return list(done)


def independent_runs(groups: Sequence[Group]) -> list[range]:
    """Runs of several kernels, none of which reads what another writes."""
    starts: list[int] = []
    written: set[Value] = set()
    is_open = False
    for number, group in enumerate(groups):
        if not (is_open and _is_plain(group) and written.isdisjoint(x for x, _ in group.reads)):
            starts.append(number)
            written = set()
            # The first kernel waits on behalf of the others, so it must never be left out.
            is_open = _is_plain(group) and all(
                dims.proves_at_least(extent(loop), 1) for loop in group.loops
            )
        written.update(group.stores)
    return [run for run in map(range, starts, [*starts[1:], len(groups)]) if len(run) > 1]


def _is_plain(group: Group) -> bool:
    """Whether it does nothing but fill buffers of its own."""
    op = group.anchor.op
    return not (isinstance(op, ir.Heavy) and (op.aliases or op.is_extern))


def _longest_blocks_first(group: Group) -> tuple[int, int]:
    """A sort key, so that short thread blocks fill the SMs that long ones leave idle."""
    op = group.anchor.op
    length = op.main_loop_length(group.anchor) if isinstance(op, ir.Heavy) else 0
    return 0 if length == 0 else -typical(length), -typical(dims.product(map(extent, group.loops)))
