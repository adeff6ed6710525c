"""Buffer aliasing for loops and updates in place, so that a loop's body is only ordinary kernels.

A loop-carried value is double-buffered: each iteration reads one half and writes the other, so
nothing is moved in between. A stack has a buffer in which each iteration writes its own part. A
result that must update an operand in place shares the buffer of a copy of that operand.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.dims import Dim


class Share(NamedTuple):
    """A value's part of a buffer that has room for `parts` values as large as `owner`."""

    owner: Value
    part: Dim
    parts: Dim


class Loops:
    """The loops of a graph that has been through `with_own_stores`."""

    def __init__(self, graph: Graph) -> None:
        self.enclosing = ir.enclosing_loops(graph)
        self.shares: dict[Value, Share] = {}
        for value in graph.values:
            if isinstance(value.op, ir.Loop):
                self._place(value, graph.users[value])
            elif base := ir.overwritten(value, is_required=True):
                self.shares |= dict.fromkeys((base, value), Share(base, 0, 1))
                if value in self.enclosing:
                    self.enclosing[base] = self.enclosing[value]
        self.bodies = ir.bodies(graph, self.enclosing)

    def _place(self, loop: Value, results: list[Value]) -> None:
        op, carried, updated, emitted = ir.parts_of(loop)
        iteration = op.counter.expr
        for state, update in zip(carried, updated, strict=True):
            self.shares[state.inputs[0]] = Share(state, 0, 2)
            self.shares[state] = Share(state, dims.mod(iteration, 2), 2)
            self.shares[update] = Share(state, 1 - dims.mod(iteration, 2), 2)
        self.shares |= {x: Share(x, iteration, op.count) for x in emitted}
        for result in results:
            match result.op:
                case ir.Final(number):
                    self.shares[result] = Share(carried[number], dims.mod(op.count, 2), 2)
                case ir.Stacked(number):
                    self.shares[result] = Share(emitted[number], 0, op.count)

        # A store must be repeated even when what it stores is always the same.
        self.enclosing |= dict.fromkeys((*updated, *emitted), loop)
        if (outer := self.enclosing.get(loop)) is not None:
            self.enclosing |= {state.inputs[0]: outer for state in carried}


def with_own_stores(graph: Graph) -> Graph:
    """Put a copy wherever a loop or an update in place takes a value in, and drop unread stacks.

    A copy joins the kernel that computes its operand, so it costs no more than a store.
    """
    if not any(isinstance(x.op, ir.Loop) or _overwritten_operands(x) for x in graph.values):
        return graph
    new: dict[Value, Value] = {}
    for value in graph.values:
        op, inputs = value.op, [new[operand] for operand in value.inputs]
        match op:
            case ir.Heavy():
                for number in _overwritten_operands(value):
                    inputs[number] = _copy(inputs[number], value)
            case ir.Carried():
                inputs[0] = _copy(inputs[0], value)
            case ir.Loop(states=n):
                stored = [*inputs[n : 2 * n], *(inputs[2 * n + k] for k in _stacks(graph, value))]
                inputs[n:] = [_copy(x, value) for x in stored]
            case ir.Stacked(number):
                op = ir.Stacked(_stacks(graph, value.inputs[0]).index(number))
        new[value] = replace(value, op=op, inputs=tuple(inputs))
    return Graph(tuple(new[output] for output in graph.outputs))


def _overwritten_operands(value: Value) -> list[int]:
    aliases = value.op.aliases if isinstance(value.op, ir.Heavy) else ()
    return [alias.operand for alias in aliases if alias.is_required]


def _stacks(graph: Graph, loop: Value) -> list[int]:
    return sorted({x.op.number for x in graph.users[loop] if isinstance(x.op, ir.Stacked)})


def _copy(value: Value, user: Value) -> Value:
    return replace(ir.apply(Op.COPY, value), origins=user.origins)
