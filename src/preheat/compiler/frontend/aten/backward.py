"""Specialises a backward graph: prunes it for the tangents that arrive, and splits it in stages.

A *tangent* is an input of the backward graph that takes the gradient of a forward result.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from preheat.compiler.frontend.aten.graph import (
    AtenGraph,
    Named,
    Operation,
    Ref,
    TensorType,
    references,
)

_GRADIENT_OF = "preheat.gradient_of.default"
"""`gradient_of(total, position)` is a copy, which marks the total gradient of a forward result."""
_ADD = "aten.add.Tensor"
_JOINS = (
    _ADD,
    *(f"aten.{name}.default" for name in ("cat", "stack", "slice_scatter", "select_scatter")),
)
"""How autograd brings together the gradients of a value's several uses."""


def prune(graph: AtenGraph, absent: Collection[int], present: Collection[int]) -> AtenGraph:
    """As in PyTorch, what only `absent` tangents reach is not computed, and is `None` or zeros.

    So a model that returns its loss and its logits pays nothing for the logits' tangent, and an
    unused result that is infinite spoils no other gradient. An absent tangent is still read if it
    has no type.
    """
    return _unmarked(_pruned(graph, absent, present))


def split(
    graph: AtenGraph,
    cuts: Mapping[int, int | None],
    present: Collection[int],
    absent: Collection[int],
    pending: Collection[int],
) -> tuple[AtenGraph, AtenGraph]:
    """A graph for all that can run before the `pending` tangents arrive, and one for the rest.

    `cuts` has the positions of some forward results, each with its tangent, which is pending, or
    `None`. The first graph gives the gradient that reaches each of them from within, and then the
    values that the second takes after `graph`'s inputs. The second expects each such gradient to
    come back as a part of a tangent.
    """
    operations, gradients = _cut(graph.operations, cuts)
    whole = replace(graph, operations=operations, outputs=(*gradients, *graph.outputs))
    whole = _pruned(whole, absent, {*present, *pending})
    gradients, outputs = whole.outputs[: len(cuts)], whole.outputs[len(cuts) :]

    # What reads no tangent is rematerialised by each side that needs it.
    late = _descendants(whole.operations, pending)
    early = _descendants(whole.operations, present) - late
    before = [x for x in whole.operations if late.isdisjoint(x.reads)]
    after = [x for x in whole.operations if early.isdisjoint(x.reads) or late & {*x.reads}]
    rest = _needed(after, outputs)
    read = {*references(outputs), *(number for x in rest for number in x.reads)}
    carried = sorted(number for number in early & read if number >= graph.inputs)
    given = (*gradients, *map(Ref, carried))
    head = replace(whole, operations=_needed(before, given), outputs=given)
    return _unmarked(head), _taking(replace(whole, operations=rest, outputs=outputs), carried)


def _cut(
    operations: Sequence[Operation], cuts: Mapping[int, int | None]
) -> tuple[tuple[Operation, ...], tuple[Ref | None, ...]]:
    """Turns `mark(tangent + inner)` into `tangent`, and also gives each `inner`."""
    tangents = set(cuts.values())
    gradients: dict[int, Ref | None] = dict.fromkeys(cuts)
    kept = []
    for operation in operations:
        if operation.operator == _GRADIENT_OF and operation.arguments[1] in cuts:
            total, position = operation.arguments
            gradients[position] = None if total.number in tangents else total
            if (tangent := cuts[position]) is None:
                kept.append(Operation("aten.zeros_like.default", (total,), {}, operation.results))
            else:
                kept.append(_copy(Ref(tangent), operation))
        elif not tangents.isdisjoint(operation.reads):
            assert operation.operator == _ADD
            (inner,) = set(operation.reads) - tangents
            kept.append(_copy(Ref(inner), operation))
        else:
            kept.append(operation)
    return (*kept,), (*gradients.values(),)


def _taking(graph: AtenGraph, values: Sequence[int]) -> AtenGraph:
    """The graph with `values` as further inputs."""
    order = dict.fromkeys([*range(graph.inputs), *values, *range(len(graph.types))])
    numbers = {old: new for new, old in enumerate(order)}
    return replace(
        graph,
        types=tuple(graph.types[number] for number in order),
        inputs=graph.inputs + len(values),
        operations=tuple(operation.renumbered(numbers) for operation in graph.operations),
        outputs=tuple(Ref(numbers[x.number]) if isinstance(x, Ref) else x for x in graph.outputs),
    )


def _unmarked(graph: AtenGraph) -> AtenGraph:
    operations = (
        _copy(x.arguments[0], x) if x.operator == _GRADIENT_OF else x for x in graph.operations
    )
    return replace(graph, operations=(*operations,))


def _pruned(graph: AtenGraph, absent: Collection[int], present: Collection[int]) -> AtenGraph:
    lost = _descendants(graph.operations, absent) - _descendants(graph.operations, present)
    types = [*graph.types]
    operations = [_zeros(kind, number) for number in sorted(absent) if (kind := types[number])]
    for operation in graph.operations:
        if operation.operator not in _JOINS or lost.isdisjoint(operation.reads):
            operations.append(operation)
        elif (rest := _other_summand(graph, operation, lost)) is not None:
            operations.append(_copy(rest, operation))
        else:
            numbers = {n: n for n in (*operation.reads, *operation.results)}
            for number in operation.reads:
                if number in lost and (kind := types[number]):
                    numbers[number] = len(types)
                    types.append(kind)
                    operations.append(_zeros(kind, numbers[number]))
            operations.append(operation.renumbered(numbers))
    outputs = tuple(None if isinstance(x, Ref) and x.number in lost else x for x in graph.outputs)
    return replace(graph, types=(*types,), operations=_needed(operations, outputs), outputs=outputs)


def _copy(source: Ref, replaced: Operation) -> Operation:
    return Operation("aten.clone.default", (source,), {}, replaced.results)


def _zeros(kind: TensorType, number: int) -> Operation:
    where = {"dtype": Named(f"torch.{kind.dtype}"), "device": Named(f"device.{kind.device}")}
    return Operation("aten.zeros.default", (kind.shape,), where, (number,))


def _other_summand(graph: AtenGraph, operation: Operation, lost: set[int]) -> Ref | None:
    """The operand of an addition that is not lost, if it has the type of the sum."""
    if operation.operator != _ADD or operation.keywords or len(operation.reads) != 2:
        return None
    kind = graph.types[operation.results[0]]
    others = (Ref(n) for n in operation.reads if n not in lost and kind and graph.types[n] == kind)
    return next(others, None)


def _descendants(operations: Sequence[Operation], numbers: Collection[int]) -> set[int]:
    found = set(numbers)
    for operation in operations:
        if not found.isdisjoint(operation.reads):
            found.update(operation.results)
    return found


def _needed(operations: Sequence[Operation], outputs: tuple[Any, ...]) -> tuple[Operation, ...]:
    """Dead code elimination. An operation with no result is an assertion, and stays."""
    wanted, kept = set(references(outputs)), []
    for operation in reversed(operations):
        if not operation.results or not wanted.isdisjoint(operation.results):
            wanted.update(operation.reads)
            kept.append(operation)
    return tuple(reversed(kept))
