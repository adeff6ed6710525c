"""Lowers an ATen graph to the IR's primitives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.aten.graph import (
    CONSTANT,
    AtenGraph,
    Operation,
    Ref,
    TensorType,
    mapped,
)
from preheat.compiler.frontend.aten.registry import LOWERINGS, Unsupported, require
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.ir import Graph, Op, Origin, Value, oracle
from preheat.compiler.passes.simplify import simplifier
from preheat.dtypes import Array

SIZES = "sizes"
"""For the tuner: an input that no kernel reads, with the value of each symbol."""


def lower(graph: AtenGraph, sizes: Mapping[str, int]) -> Lowered:
    """The graph as IR. Its inputs and outputs are tensors' storage, and are named by position."""
    simplify = simplifier()
    values = {n: simplify(_tensor(str(n), graph.tensor(n))) for n in range(graph.inputs)}
    returned = {x.number for x in graph.outputs}
    for position, operation in enumerate(graph.operations):
        origins = [Origin(position, operation.operator, str(position))]
        for number, value in _apply(graph, operation, values).items():
            kind = graph.tensor(number)
            if number in returned and kind.order != tuple(range(value.rank)):
                # Later operations read the output, so that it is not stored in both orders.
                value = _tensor_in(ir.apply(Op.COPY, _memory(value, kind)), kind)  # noqa: PLW2901
            values[number] = simplify(value, origins)
    outputs = [_memory(values[x.number], graph.tensor(x.number)) for x in graph.outputs]
    return Lowered(
        Graph(tuple(map(simplify, outputs))),
        output_names=tuple(map(str, range(len(outputs)))),
        assumptions=dims.Assumptions(sizes),
        ranks=dict.fromkeys([SIZES], 1) | {str(n): 1 for n in range(graph.inputs)},
        symbols={},
        pinned={},
        entries={symbol: (SIZES, position, 1) for position, symbol in enumerate(sizes)},
    )


def can_lower(graph: AtenGraph, operation: Operation) -> bool:
    try:
        _apply(graph, operation, _placeholders(graph, operation))
    except Unsupported:
        return False
    return True


def evaluate(
    graph: AtenGraph, operation: Operation, operands: Sequence[Array], sizes: Mapping[str, int]
) -> dict[int, Array]:
    """Run one operation on the NumPy oracle. `operands` are the values that it reads."""
    results = _apply(graph, operation, _placeholders(graph, operation))
    feeds = dict(zip(map(str, operation.reads), operands, strict=True))
    return dict(zip(results, oracle.run(Graph((*results.values(),)), feeds, sizes), strict=True))


def _apply(graph: AtenGraph, operation: Operation, values: Mapping[int, Value]) -> dict[int, Value]:
    if operation.operator == CONSTANT:
        return {operation.results[0]: ir.constant(operation.arguments[0])}
    if (lowering := LOWERINGS.get(operation.operator)) is None:
        raise Unsupported

    def read(argument: Any) -> Any:
        return values[argument.number] if isinstance(argument, Ref) else argument

    types = [graph.types[number] for number in operation.results]
    require(any(types))
    keywords = {name: mapped(read, x) for name, x in operation.keywords.items()}
    given = lowering(types[0], mapped(read, operation.arguments), keywords)
    results = {}
    listed = [given] if isinstance(given, Value) else given
    for number, kind, value in zip(operation.results, types, listed, strict=True):
        if kind is not None:
            if value is None or value.shape != kind.shape:
                raise Unsupported  # The shapes may be equal under a guard that only PyTorch has.
            results[number] = value.held_as(kind.dtype)
    return results


def _placeholders(graph: AtenGraph, operation: Operation) -> dict[int, Value]:
    require(all(graph.types[number] for number in operation.reads))
    types = {number: graph.tensor(number) for number in operation.reads}
    return {n: Value(ir.Input(str(n)), (), kind.dtype, kind.shape) for n, kind in types.items()}


def _tensor(name: str, kind: TensorType) -> Value:
    """An input, as a view of its memory."""
    if (order := kind.order) is not None:
        shape = tuple(kind.shape[axis] for axis in order)
        return _tensor_in(Value(ir.Input(name), (), kind.dtype, shape), kind)
    offset = sum(i * step for i, step in zip(ir.axes(kind.shape), kind.strides, strict=True))
    return ir.view(Value(ir.Input(name), (), kind.dtype, (kind.span,)), kind.shape, [offset])


def _tensor_in(memory: Value, kind: TensorType) -> Value:
    assert kind.order is not None
    return ir.transpose(memory, [kind.order.index(axis) for axis in range(memory.rank)])


def _memory(value: Value, kind: TensorType) -> Value:
    assert kind.order is not None
    return ir.transpose(value, kind.order)
