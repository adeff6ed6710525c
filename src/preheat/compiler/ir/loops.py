"""Counted loops.

A loop's body is not a graph apart. It is whatever depends on the loop's state or mentions its
counter. So every pass reaches bodies without knowing of them, and what does not change between
iterations is outside the loop by definition, so loop-invariant code needs no pass to move it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from preheat import dims
from preheat.compiler.ir import primitives as prim
from preheat.compiler.ir.graph import Graph
from preheat.compiler.ir.value import Value, full
from preheat.compiler.ir.views import insert_axes
from preheat.dims import Dim, Symbol
from preheat.dtypes import DType

LoopBody: TypeAlias = Callable[[Dim, Sequence[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""One iteration. It takes the counter and the state, and gives the next state and what to stack."""


def counter(name: str, count: Dim) -> Symbol:
    most = dims.interval(count)[1]
    return Symbol(name, 0, None if most == float("inf") else max(int(most) - 1, 0))


def loop(
    counter: Symbol, count: Dim, initial: Sequence[Value], body: LoopBody
) -> tuple[list[Value], list[Value]]:
    """The state after `count` iterations, and what they emit, stacked along a new first axis."""
    if count in (0, 1):
        updated, emitted = body(0, initial)
        if count == 0:
            return list(initial), [full((0, *x.shape), 0, x.dtype) for x in emitted]
        return list(updated), [insert_axes(x, [0]) for x in emitted]

    carried = [
        Value(prim.Carried(counter, n), (x,), x.dtype, x.shape) for n, x in enumerate(initial)
    ]
    updated, emitted = body(counter.expr, carried)
    assert [(x.dtype, x.shape) for x in updated] == [(x.dtype, x.shape) for x in initial]
    op = prim.Loop(counter, count, len(carried))
    whole = (Value(op, (*carried, *updated, *emitted), DType.BOOL, ()),)
    return (
        [Value(prim.Final(n), whole, x.dtype, x.shape) for n, x in enumerate(updated)],
        [Value(prim.Stacked(n), whole, x.dtype, (count, *x.shape)) for n, x in enumerate(emitted)],
    )


class LoopParts(NamedTuple):
    op: prim.Loop
    carried: tuple[Value, ...]
    updated: tuple[Value, ...]
    emitted: tuple[Value, ...]


def parts_of(loop: Value) -> LoopParts:
    assert isinstance(loop.op, prim.Loop)
    inputs, n = loop.inputs, loop.op.states
    return LoopParts(loop.op, inputs[:n], inputs[n : 2 * n], inputs[2 * n :])


def symbols_of(value: Value) -> set[Symbol]:
    """The sizes and counters that `value` itself mentions, whatever its operands do."""
    formulas = list(value.shape)
    match value.op:
        case prim.Sizes(entries):
            formulas += entries
        case prim.Iota(formula) | prim.Loop(count=formula):
            formulas.append(formula)
        case prim.Reindex(index, valid):
            formulas += (*index, *valid)
        case prim.Carried(counter):
            formulas.append(counter.expr)
    return {v for formula in formulas for v in dims.variables(formula) if isinstance(v, Symbol)}


def enclosing_loops(graph: Graph) -> dict[Value, Value]:
    """For each value that changes between iterations, the innermost loop that changes it."""
    loops = {x.op.counter: x for x in graph.values if isinstance(x.op, prim.Loop)}
    if not loops:
        return {}
    # An inner loop is an operand of those around it, so it comes first.
    inner_first = {counter: position for position, counter in enumerate(loops)}
    counters: dict[Value, set[Symbol]] = {}
    for value in graph.values:
        counters[value] = (symbols_of(value) & loops.keys()).union(
            *map(counters.__getitem__, value.inputs)
        )
        if isinstance(value.op, prim.Loop):
            counters[value].discard(value.op.counter)
    return {
        x: loops[min(found, key=inner_first.__getitem__)] for x, found in counters.items() if found
    }


def bodies(graph: Graph, enclosing: dict[Value, Value]) -> dict[Value | None, list[Value]]:
    """The values directly inside each loop, and under `None` the rest, in an order that runs."""
    found: dict[Value | None, list[Value]] = {None: []}
    for value in graph.values:
        found.setdefault(enclosing.get(value), []).append(value)
        if isinstance(value.op, prim.Loop):
            found.setdefault(value, [])
    return found
