"""What makes two steps the same to the tuner, whichever layers or models they come from.

Users keep tuning files, which find their results by these keys. So what goes into a key is part of
the file's format, and must not change when the code is renamed or rearranged.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from preheat import dims
from preheat.cache import digest
from preheat.compiler import ir
from preheat.compiler.codegen.template import Template
from preheat.compiler.codegen.templates import Alternatives
from preheat.compiler.ir import Value
from preheat.compiler.passes.quantized_matmuls import RmsNormGemv
from preheat.dims import Dim

_STORED_NAMES = {
    "AmxGemm": "ByTileRegisters",
    "DotProducts": "ByDots",
    "KVCacheUpdate": "Append",
    "PackedGemm": "ByPanels",
    "QuantizedMatmul": "BlockMatmul",
    "Result": "Byproduct",
    "RmsNormGemv": "BlockMatmul",
    "SlicedK": "SlicedTile",
    "Winograd": "ByWinograd",
}


def stored_name(kind: type) -> str:
    """What tuning files call a template, a primitive or a type of configuration."""
    return _STORED_NAMES.get(kind.__name__, kind.__name__)


def tuning_key(template: Template[Any, Any]) -> str:
    kind = type(template.general if isinstance(template, Alternatives) else template)
    return digest(stored_name(kind), kind.version, *map(repr, _structure(template)))


def _structure(template: Template[Any, Any]) -> Iterator[object]:
    group, schedule = template.group, template.schedule
    # A formula is known by its value at an arbitrary point, which keeps names out.
    point: dict[str, int] = defaultdict((n**3 + 7 for n in itertools.count(11)).__next__)

    def numbers(*formulas: Dim) -> list[int]:
        return [dims.evaluate(formula, point) for formula in formulas]

    yield schedule.use_tf32, schedule.wide_offsets
    # Quantised weights count only by their format, which is part of the operation's name.
    quantized = (x for x in group.members if isinstance(x.op, ir.QuantizedMatmul))
    weights = {each for x in quantized for each in ir.QuantizedWeights.of(x).operands}
    reads = [read for read in group.reads if read.value not in weights]
    for value, position in (*reads, *((x, group.members[x]) for x in group.stores)):
        offset = schedule.layout.offset(value, position)
        yield value.dtype.name, isinstance(value.op, ir.Constant), numbers(offset, *value.shape)
    for value in _computed(list(group.members), weights.union(read.value for read in reads)):
        if value.op != ir.Result(0):  # Its tuple stands for it.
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
    op, name = value.op, stored_name(type(value.op))
    if isinstance(op, ir.Elementwise | ir.Reduce | ir.PartialReduce):
        return f"{name} {op.op.name}"
    if isinstance(op, ir.Attention):
        return " ".join([name, *(step.op.name for step in op.steps)])
    if isinstance(op, ir.QuantizedMatmul):
        epsilon = op.epsilon if isinstance(op, RmsNormGemv) else None
        weights = ir.QuantizedWeights.of(value)
        return f"{name}(weights={weights}, may_round={op.may_round}, epsilon={epsilon})"
    if isinstance(op, ir.CachedAttention | ir.Attend | ir.AttendBackward):
        return name + repr(op).removeprefix(type(op).__name__)
    return name
