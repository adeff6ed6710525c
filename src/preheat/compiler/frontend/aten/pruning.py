"""A backward trace, for a step in which some outputs of the forward one got no gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from preheat.plan import AtenGraph, Named, Operation, Ref, TensorType
from preheat.plan.aten_graph import references

_ADD = "aten.add.Tensor"
_JOINS = (
    _ADD,
    *(f"aten.{name}.default" for name in ("cat", "stack", "slice_scatter", "select_scatter")),
)
"""How autograd brings together the gradients of a value's several uses."""


def without_gradients(
    trace: AtenGraph, absent: Collection[int], present: Collection[int]
) -> AtenGraph:
    """As in PyTorch, what only the `absent` inputs reach is not computed, and is `None` or zeros.

    So a model that returns its loss and its logits pays nothing for the logits' gradient, and an
    unused result that is infinite spoils no other's. Only an absent input with no type is read.
    """
    lost = _descendants(trace.operations, absent) - _descendants(trace.operations, present)
    types = [*trace.types]
    operations = [_zeros(kind, number) for number in absent if (kind := types[number])]
    for operation in trace.operations:
        if operation.operator not in _JOINS or lost.isdisjoint(operation.reads):
            operations.append(operation)
        elif (rest := _other_summand(trace, operation, lost)) is not None:
            operations.append(Operation("aten.clone.default", (rest,), {}, operation.results))
        else:
            numbers = {n: n for n in (*operation.reads, *operation.results)}
            for number in operation.reads:
                if number in lost and (kind := types[number]):
                    numbers[number] = len(types)
                    types.append(kind)
                    operations.append(_zeros(kind, numbers[number]))
            operations.append(operation.renumbered(numbers))
    outputs = tuple(None if isinstance(x, Ref) and x.number in lost else x for x in trace.outputs)
    return replace(trace, types=(*types,), operations=_needed(operations, outputs), outputs=outputs)


def _zeros(kind: TensorType, number: int) -> Operation:
    where = {"dtype": Named(f"torch.{kind.dtype}"), "device": Named(f"device.{kind.device}")}
    return Operation("aten.zeros.default", (kind.shape,), where, (number,))


def _other_summand(trace: AtenGraph, operation: Operation, lost: set[int]) -> Ref | None:
    """If it is the whole of the sum."""
    if operation.operator != _ADD or operation.keywords or len(operation.reads) != 2:
        return None
    kind = trace.types[operation.results[0]]
    others = (Ref(n) for n in operation.reads if n not in lost and kind and trace.types[n] == kind)
    return next(others, None)


def _descendants(operations: Sequence[Operation], numbers: Collection[int]) -> set[int]:
    found = set(numbers)
    for operation in operations:
        if not found.isdisjoint(operation.reads):
            found.update(operation.results)
    return found


def _needed(operations: Sequence[Operation], outputs: tuple[Any, ...]) -> tuple[Operation, ...]:
    """One with no result is a check, and stays."""
    wanted, kept = set(references(outputs)), []
    for operation in reversed(operations):
        if not operation.results or not wanted.isdisjoint(operation.results):
            wanted.update(operation.reads)
            kept.append(operation)
    return tuple(reversed(kept))
