"""Vertical and horizontal fusion: puts each root in a fusion group, which becomes one kernel.

Each root, in order, tries to join the last kernel that feeds it. It may if its elements can be
laid over that kernel's loops so that whatever it reads from there is already in registers. Heavy
primitives never join their feeders, but siblings among them share a kernel.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.schedule import join
from preheat.compiler.schedule.group import Group, subject, trace
from preheat.compiler.schedule.loops import Loops
from preheat.compiler.schedule.merge import merge
from preheat.compiler.schedule.order import in_order
from preheat.compiler.schedule.roots import find_roots
from preheat.dims import Shape
from preheat.plan import Repeat

_MOST_SIBLINGS = 2


def fuse(graph: Graph, loops: Loops) -> tuple[list[Group], tuple[Repeat, ...]]:
    """The kernels, in an order in which they can run, and the runs of them that repeat."""
    fuser = _Fuser(find_roots(graph))
    repeats = fuser.place_body(loops, None)
    groups = list(fuser.order) if repeats else merge(graph, list(fuser.order), fuser.roots)
    wanted = {
        *graph.outputs,
        *loops.shares,
        *(read.value for group in groups for read in group.reads),
    }
    for group in groups:
        group.stores = [member for member in group.members if member in wanted]
    return groups if repeats else in_order(groups, set(graph.outputs)), repeats


class _Fuser:
    def __init__(self, roots: set[Value]) -> None:
        self.roots = roots
        self.order: dict[Group, int] = {}
        self._home: dict[Value, Group] = {}
        self._latest: dict[Hashable, Group] = {}
        self._first_open = 0
        """Earlier kernels lie across the start or end of a loop, and take no more members."""

    def place_body(self, loops: Loops, loop: Value | None) -> tuple[Repeat, ...]:
        repeats = []
        for value in loops.bodies[loop]:
            if isinstance(value.op, ir.Loop):
                start = self._first_open = len(self.order)
                inner = self.place_body(loops, value)
                stop = self._first_open = len(self.order)
                repeats.append(
                    Repeat(value.op.counter.name, value.op.count, range(start, stop), inner)
                )
            elif isinstance(value.op, ir.Result):
                self._place_result(value)
            elif ir.joins_results(value):
                self._add(self._home[value.inputs[0]], value, ir.axes(value.shape))
            elif value in self.roots:
                self._place(value)
        return tuple(repeats)

    def _place(self, root: Value) -> None:
        shape = subject(root).shape
        own = Group(root, tuple(dims.index(f"x{axis}", n) for axis, n in enumerate(shape)))
        key = _sibling_key(root)
        # A partial reduction is merged later. Here it would keep its operand out of an epilogue.
        if key or not (own.is_template or isinstance(root.op, ir.PartialReduce)):
            sources = (read.value for read in trace(root, own.loops, self.roots))
            feeders = [self._home[source] for source in sources if source in self._home]
            feeder = max(feeders, key=self.order.__getitem__, default=None)
            if key and self._join_sibling(key, feeder, root):
                return
            if feeder and not key:
                own.refusal = self._join(feeder, root)
                if own.refusal is None:
                    return
        self.order[own] = len(self.order)
        self._latest[key] = own
        self._add(own, root, own.loops)

    def _place_result(self, value: Value) -> None:
        node, number = ir.producer(value)
        group = self._home[node]
        follows_loops = group.takes_epilogue or number == 0
        position = group.loops[: value.rank] if follows_loops else ir.axes(value.shape)
        self._add(group, value, position)

    def _join_sibling(self, key: Hashable, feeder: Group | None, root: Value) -> bool:
        """Horizontal fusion: add `root` to the last kernel with its key, if it can run there."""
        sibling = self._latest.get(key)
        earliest = max(self._first_open, self.order[feeder] + 1 if feeder else 0)
        if (
            sibling is None
            or self.order[sibling] < earliest
            or len(sibling.siblings) == _MOST_SIBLINGS
        ):
            return False
        self._add(sibling, root, sibling.loops)
        return True

    def _join(self, group: Group, root: Value) -> str | None:
        """Add `root` to `group`, or say why not."""
        if self.order[group] < self._first_open:
            return "a loop starts or ends after the kernel that feeds it"
        if not group.takes_epilogue:
            return "the kernel that feeds it writes in an order of its own"
        if len(group.members) >= join.MOST_MEMBERS:
            return "the kernel that feeds it is full"
        refusal: str | None = join.OTHER_LANES
        for position in self._placements(group, root):
            if (refusal := join.refusal(group, root, position, self.roots)) is None:
                self._add(group, root, position)
                break
        return refusal

    def _add(self, group: Group, root: Value, position: Shape) -> None:
        join.add(group, root, position, self.roots)
        self._home[root] = group

    def _placements(self, group: Group, root: Value) -> Iterator[Shape]:
        """Ways to lay the subject of `root` over the group's loops, one element to a point."""
        target = subject(root)
        if (carried := self._carry(group, target, root, set())) is not None:
            yield carried
        if target.shape in group.domains:
            yield group.domains[target.shape]

    def _carry(self, group: Group, value: Value, root: Value, seen: set[Value]) -> Shape | None:
        """Follow a member's elements forwards to their place in `value`."""
        if value in seen or (value in self.roots and value is not root):
            return group.members.get(value)
        seen.add(value)
        inverse = _inverse(value)
        if inverse is None and not isinstance(value.op, ir.Elementwise):
            return None
        for operand in value.inputs:
            if (position := self._carry(group, operand, root, seen)) is not None:
                return position if inverse is None else ir.at(inverse, operand.shape, position)
        return None


def _sibling_key(root: Value) -> Hashable:
    if not isinstance(root.op, ir.Heavy) or (key := root.op.sibling_key(root)) is None:
        return None
    kind: type = type(root.op)
    return kind, key


def _inverse(value: Value) -> Shape | None:
    """Where each element of a view's source lands, if the view only rearranges them."""
    if not isinstance(value.op, ir.Reindex) or value.op.valid:
        return None
    if value.op.inverse is not None:
        return value.op.inverse
    (source,) = value.inputs
    landing = dict(zip(value.op.index, ir.axes(source.shape), strict=True)) | {0: 0}
    position = ir.axes(value.shape)
    is_permutation = set(landing) == {0, *position} and value.size == source.size
    return tuple(landing[axis] for axis in position) if is_permutation else None
