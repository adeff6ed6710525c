"""What makes two steps the same to the tuner, whichever layers or models they come from."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from preheat import dims
from preheat.cache import digest
from preheat.compiler import ir
from preheat.compiler.codegen.template import Template
from preheat.compiler.ir import Value
from preheat.dims import Dim


def tuning_key(template: Template[Any, Any]) -> str:
    kind = type(template)
    return digest(kind.__name__, kind.version, *map(repr, _structure(template)))


def _structure(template: Template[Any, Any]) -> Iterator[object]:
    group, schedule = template.group, template.schedule
    # A formula is known by its value at an arbitrary point, which keeps names out.
    point: dict[str, int] = defaultdict((n**3 + 7 for n in itertools.count(11)).__next__)

    def numbers(*formulas: Dim) -> list[int]:
        return [dims.evaluate(formula, point) for formula in formulas]

    yield schedule.use_tf32, schedule.wide_offsets
    for value, position in (*group.reads, *((x, group.members[x]) for x in group.stores)):
        offset = schedule.layout.offset(value, position)
        yield value.dtype.name, isinstance(value.op, ir.Constant), numbers(offset, *value.shape)
    for value in _computed(list(group.members), {read.value for read in group.reads}):
        yield _operation(value), value.dtype.name, numbers(*value.shape)


def _computed(members: list[Value], loaded: set[Value]) -> list[Value]:
    found, seen = list(members), loaded.union(members)
    for value in found:
        for operand in value.inputs:
            if operand not in seen:
                seen.add(operand)
                found.append(operand)
    return found


def _operation(value: Value) -> str:
    if isinstance(value.op, ir.Elementwise | ir.Reduce | ir.PartialReduce):
        return f"{type(value.op).__name__} {value.op.op.name}"
    if isinstance(value.op, ir.Attention):
        return " ".join(["Attention", *(step.op.name for step in value.op.steps)])
    if isinstance(value.op, ir.BlockMatmul | ir.CachedAttention | ir.Attend | ir.AttendBackward):
        return repr(value.op)
    return type(value.op).__name__
