"""A backward trace, for a step in which some outputs of the forward one got no gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from preheat.compiler.frontend.aten.registry import LOWERINGS
from preheat.plan import Named, Operation, Ref, Trace
from preheat.plan.trace import references

_KEEP_ZEROS = ("aten._to_copy.default", "aten.clone.default")


def without_gradients(trace: Trace, absent: Collection[int], present: Collection[int]) -> Trace:
    """The `absent` inputs are never read. As in PyTorch, what no gradient reaches is `None`.

    So a model that returns its loss and its logits pays nothing for the logits' gradient.
    """
    operations = [_zeros(trace, number) for number in absent]
    zeros = set(absent)
    for operation in trace.operations:
        operations.append(operation := _without_zero_summand(trace, operation, zeros))
        lowering = LOWERINGS.get(operation.operator)
        keeps_zeros = operation.operator in _KEEP_ZEROS or (lowering and lowering.is_view)
        if keeps_zeros and operation.reads[0] in zeros:
            zeros.update(operation.results)
    lost = _descendants(trace.operations, absent) - _descendants(trace.operations, present)
    outputs = tuple(None if isinstance(x, Ref) and x.number in lost else x for x in trace.outputs)
    return replace(trace, operations=_needed(operations, outputs), outputs=outputs)


def _zeros(trace: Trace, number: int) -> Operation:
    kind = trace.tensor(number)
    where = {"dtype": Named(f"torch.{kind.dtype}"), "device": Named(f"device.{kind.device}")}
    return Operation("aten.zeros.default", (kind.shape,), where, (number,))


def _without_zero_summand(trace: Trace, operation: Operation, zeros: set[int]) -> Operation:
    if operation.operator != "aten.add.Tensor" or operation.keywords or len(operation.reads) != 2:
        return operation
    for zero, other in (operation.reads, operation.reads[::-1]):
        if zero in zeros and trace.types[other] == trace.types[operation.results[0]]:
            return Operation("aten.clone.default", (Ref(other),), {}, operation.results)
    return operation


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
