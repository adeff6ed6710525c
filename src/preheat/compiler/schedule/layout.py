"""Layout assignment: the order of each kernel's loops, and of each buffer's axes.

A buffer is laid out as its kernel writes it, and an elementwise kernel follows the matmul that
will read it, or else its own largest input. Channels-last convolution comes out of those rules.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.ir.estimate import typical, typical_sizes
from preheat.compiler.ir.heavy import tile_source
from preheat.compiler.schedule.group import Group, Read, extent, operand_reads
from preheat.compiler.schedule.loops import Share
from preheat.dims import Dim, Shape

Order: TypeAlias = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""
_VECTOR = 16


class Layout:
    def __init__(
        self, graph: Graph, groups: Sequence[Group], shares: Mapping[Value, Share]
    ) -> None:
        self._shares = shares
        preferences = _preferred_orders(groups)
        self._orders = {
            x: order for x, order in preferences.items() if isinstance(x.op, ir.Constant)
        }
        self._loops: dict[Group, Shape] = {}
        sent = (x.inputs[0] for x in graph.values if isinstance(x.op, ir.Heavy) and x.op.is_extern)
        required = {x: tuple(range(x.rank)) for x in (*graph.outputs, *shares, *sent)}
        for group in groups:
            loops = self._loops[group] = self._choose_loops(group, preferences | required)
            for value in group.stores:
                natural = _order_of_visit(group.members[value], loops)
                wanted = preferences.get(value, natural)
                coalesces = wanted[-1:] == natural[-1:]
                self._orders[value] = required.get(value, wanted if coalesces else natural)

    def loops(self, group: Group) -> Shape:
        """The group's loops that have any length, outermost first."""
        return self._loops[group]

    def order(self, value: Value) -> Order:
        return self._orders.get(value, tuple(range(value.rank)))

    def offset(self, value: Value, position: Shape) -> Dim:
        share = self._shares.get(value)
        start = 0 if share is None else share.part * share.owner.size
        return start + _offset(value, position, self.order(value))

    def _choose_loops(self, group: Group, preferences: Mapping[Value, Order]) -> Shape:
        loops = tuple(loop for loop in group.loops if loop != 0)
        if group.is_template:
            return loops
        preferred = [] if group.reduced else [x for x in group.stores if x in preferences]
        guides = [_offset(x, group.members[x], preferences[x]) for x in preferred]
        by_size = sorted(group.reads, key=lambda read: -typical(read.value.size))
        guides += [self.offset(*read) for read in by_size]
        for offset in guides:
            if dims.indices(offset) >= dims.indices(*loops):
                return tuple(sorted(loops, key=lambda loop: -_stride(offset, loop)))
        return loops


def _preferred_orders(groups: Sequence[Group]) -> dict[Value, Order]:
    """The orders that templates prefer for the buffers behind their operands."""
    preferences: dict[Value, Order] = {}
    for group, node in ((x, y) for x in groups if x.is_template for y in x.siblings):
        assert isinstance(node.op, ir.Heavy)
        reads, orders = operand_reads(node, group.loops), node.op.preferred_orders(node)
        for number, order in orders.items():
            operand = reads[number]
            loops = tuple(operand.position[axis] for axis in order)
            is_view = tile_source(operand.value) is not operand.value
            source: Read = operand_reads(*operand)[0] if is_view else operand
            x, wanted = source.value, _order_of_visit(source.position, loops)
            as_it_is = tuple(range(x.rank))
            # Tensor cores take 16-bit matrices either way round, so those are never transposed.
            is_matrix = len(loops) == min(map(len, orders.values()))
            may_flip = x.dtype.is_half and is_matrix and x.inputs
            if wanted == as_it_is or (may_flip and source.position[-1:] == loops[-2:-1]):
                preferences[x] = as_it_is
            elif may_flip and dims.indices(*source.position[-1:]) == dims.indices(*loops[-2:-1]):
                # Several axes make up one of the matrix's, as heads and their channels do.
                wanted = _order_of_visit(source.position, (*loops[:-2], *loops[:-3:-1]))
            preferences.setdefault(x, wanted)
    return preferences


def _offset(value: Value, position: Shape, order: Order) -> Dim:
    return dims.flatten([position[axis] for axis in order], [value.shape[axis] for axis in order])


def _order_of_visit(position: Shape, loops: Shape) -> Order:
    """Sort axes by how seldom they change as `loops` run."""
    periods = {
        dims.as_atom(loop): math.prod(typical(extent(inner)) for inner in loops[depth + 1 :])
        for depth, loop in enumerate(loops)
    }

    def period(formula: Dim) -> float:
        return min(map(atom_period, dims.atoms(formula)), default=math.inf)

    def atom_period(atom: dims.Atom) -> float:
        if not isinstance(atom, dims.Compound):
            return periods.get(atom, math.inf)
        if atom.operator == "//":
            return period(atom.left) * typical(atom.right)
        return min(period(atom.left), period(atom.right))

    return tuple(sorted(range(len(position)), key=lambda axis: -period(position[axis])))


def _stride(offset: Dim, loop: Dim) -> float:
    """How far `offset` moves for one iteration of `loop`: 1 within whole vectors, else the mean."""
    start = typical_sizes(offset) | {index.name: 0 for index in dims.indices(offset)}

    def mean_over(steps: int) -> float:
        end = start | {str(loop): steps}
        return float(abs(dims.evaluate(offset, end) - dims.evaluate(offset, start)) / steps)

    steps = max(1, typical(extent(loop)) - 1)
    return 1 if mean_over(min(steps, _VECTOR - 1)) == 1 else mean_over(steps)
