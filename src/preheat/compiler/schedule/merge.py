"""A second round of fusion, which sees each kernel's consumers as well as its producers.

Kernels that pass over the same tensor become one. Then a value that only one other kernel reads
sinks into that kernel, if that lessens memory traffic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.ir.estimate import typical_bytes
from preheat.compiler.schedule import join
from preheat.compiler.schedule.group import Group, extent
from preheat.dims import Shape
from preheat.dtypes import DType


def merge(graph: Graph, groups: list[Group], roots: set[Value]) -> list[Group]:
    """The kernels that remain, which may no longer be in an order that runs."""
    merger = _Merger(graph, groups, roots)
    for group in sorted(groups, key=lambda x: (bool(_partials_read(x)), _precedence(x))):
        merger.merge_neighbours(group)
    for root in reversed(graph.values):
        if root in roots and isinstance(root.op, ir.Elementwise):
            merger.sink(root)
    return list(dict.fromkeys(merger.home[group.anchor] for group in groups))


class _Merger:
    def __init__(self, graph: Graph, groups: Iterable[Group], roots: set[Value]) -> None:
        self.home: dict[Value, Group] = {}
        self._roots, self._outputs = roots, set(graph.outputs)
        self._rank = {value: number for number, value in enumerate(graph.values)}
        self._readers: dict[Value, dict[Group, None]] = defaultdict(dict)
        self._touching: dict[Value, dict[Group, None]] = defaultdict(dict)
        self._replace([], groups)

    def merge_neighbours(self, group: Group) -> None:
        merged: Group | None = self.home[group.anchor]
        while merged:
            trials = (self._merge(merged, other) for other in self._neighbours(merged))
            merged = next(filter(None, trials), None)

    def sink(self, root: Value) -> None:
        """Move `root` into the one kernel that reads it, if the two then move fewer bytes."""
        source = self.home.get(root)
        if source is None or root is source.anchor or len(self._readers[root]) != 1:
            return
        (target,) = self._readers[root]
        position, *others = {read.position for read in target.reads if read.value is root}
        if target.is_template or others or position not in _coverings(target, root.shape):
            return
        left = self._build(source, {x: at for x, at in source.subjects.items() if x is not root})
        if left is None or any(read.value is root for read in left.reads):
            return
        grown = self._build(target, target.subjects | {root: position})
        if grown is None or self._traffic(left, grown) >= self._traffic(source, target):
            return
        # In registers, a float16 sum has the range of float32. A store could make it overflow.
        spilled = (x for x, _ in grown.reads if x in left.members and not self._readers[x])
        if all(x.dtype is not DType.FLOAT16 for x in spilled):
            self._replace([source, target], [left, grown])

    def _neighbours(self, group: Group) -> list[Group]:
        # The second stages of one kernel's reductions are too small for a launch each.
        siblings = (y for x in _partials_read(group) for y in self.home[x].partials)
        near = (other for x in (*_touched(group), *siblings) for other in self._touching[x])
        return [other for other in dict.fromkeys(near) if other is not group]

    def _merge(self, one: Group, other: Group) -> Group | None:
        host, guest = sorted((one, other), key=_precedence)
        if guest.is_template or len(host.members) + len(guest.members) > join.MOST_MEMBERS:
            return None
        if host.reduced and not guest.reduced and not join.holds_rows(host):
            return None
        for position in _coverings(host, tuple(map(extent, guest.loops))):
            pairs = zip(map(dims.as_atom, guest.loops), position, strict=True)
            moved = {loop: to for loop, to in pairs if loop}
            subjects = {
                root: tuple(dims.substitute(along, moved) for along in at)
                for root, at in guest.subjects.items()
            }
            merged = self._build(host, host.subjects | subjects)
            if merged and not self._feeds_itself(merged):
                self._replace([host, guest], [merged])
                return merged
        return None

    def _build(self, like: Group, subjects: Mapping[Value, Shape]) -> Group | None:
        """A kernel with the loops of `like` that computes these, if one can."""
        group = Group(like.anchor, like.loops, like.reduced, refusal=like.refusal)
        for root in sorted(subjects, key=self._rank.__getitem__):
            if join.refusal(group, root, subjects[root], self._roots):
                return None
            join.add(group, root, subjects[root], self._roots)
        operands = ir.walk(like.anchor.inputs, lambda x: () if x in self._roots else x.inputs)
        return None if like.is_template and any(x in subjects for x in operands) else group

    def _feeds_itself(self, group: Group) -> bool:
        """Whether the merged kernel would be in a cycle, by way of other kernels."""
        pending, seen = [group], set()
        while pending:
            for value, _ in pending.pop().reads:
                if value in group.members:
                    return True
                if (feeder := self.home.get(value)) and feeder not in seen:
                    seen.add(feeder)
                    pending.append(feeder)
        return False

    def _traffic(self, source: Group, target: Group) -> int:
        """The bytes that two kernels move, where the first feeds the second."""
        old = {self.home[source.anchor], self.home[target.anchor]}
        loads = [{read.value for read in group.reads} for group in (source, target)]
        stores = [
            x
            for x in (*source.members, *target.members)
            if x in loads[1] or x in self._outputs or self._readers[x].keys() - old
        ]
        return sum(map(typical_bytes, (*loads[0], *loads[1], *stores)))

    def _replace(self, old: Iterable[Group], new: Iterable[Group]) -> None:
        for group in old:
            for value in _touched(group):
                self._touching[value].pop(group, None)
            for read in group.reads:
                self._readers[read.value].pop(group, None)
        for group in new:
            self.home |= dict.fromkeys(group.members, group)
            for value in _touched(group):
                self._touching[value][group] = None
            for read in group.reads:
                self._readers[read.value][group] = None


def _touched(group: Group) -> list[Value]:
    """The tensors that it passes over in step with its loops."""
    if isinstance(group.anchor.op, ir.Heavy) and not group.anchor.op.merges_neighbors:
        return []
    loops = dims.indices(*group.loops)
    return [x for x, at in (*group.members.items(), *group.reads) if dims.indices(*at) == loops]


def _partials_read(group: Group) -> list[Value]:
    return [x for x, _ in group.reads if isinstance(x.op, ir.PartialReduce)]


def _precedence(group: Group) -> tuple[bool, bool]:
    """A sort key: templates choose neighbours first and keep their loops, then row reductions."""
    return not group.is_template, not group.reduced


def _coverings(group: Group, shape: Shape) -> list[Shape]:
    """Positions in `shape` at which the group's loops visit each element once."""
    return list(
        dict.fromkeys(
            at if domain == shape else dims.unflatten(dims.flatten(at, domain), shape)
            for domain, at in group.domains.items()
            if dims.product(domain) == dims.product(shape)
        )
    )
