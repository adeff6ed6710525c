"""What makes two steps the same to the tuner, whichever layers or models they come from.

Users keep tuning files, which find their results by these keys. So what goes into a key is part of
the file's format, and must not change when the code is renamed or rearranged.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from preheat import dims
from preheat.cache import digest
from preheat.compiler import ir
from preheat.compiler.codegen.attention import AttentionProblem
from preheat.compiler.codegen.template import Template
from preheat.compiler.codegen.templates import Alternatives
from preheat.compiler.ir import Value
from preheat.compiler.ir.heavy import tile_source
from preheat.compiler.passes.gemv_norms import RmsNormGemv
from preheat.compiler.schedule.group import Read, leaves, trace
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import GpuTarget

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


class _Stored(NamedTuple):
    """A step as tuning files describe it."""

    template: str
    version: int
    reads: Sequence[Read]
    stores: Sequence[tuple[Value, Dim]]
    """Each with its offset."""
    members: Sequence[Value]


def tuning_key(template: Template[Any, Any]) -> str:
    template = template.general if isinstance(template, Alternatives) else template
    group, offset = template.group, template.schedule.layout.offset
    stores = [(x, offset(x, group.members[x])) for x in group.stores]
    name = stored_name(type(template))
    step = _Stored(name, template.version, group.reads, stores, list(group.members))
    if isinstance(group.anchor.op, ir.Attention | ir.AttentionBackward):
        step = _stored_attention(template, step)
    return digest(step.template, step.version, *map(repr, _structure(template, step)))


def _structure(template: Template[Any, Any], step: _Stored) -> Iterator[object]:
    group, schedule = template.group, template.schedule
    # A formula is known by its value at an arbitrary point, which keeps names out.
    point: dict[str, int] = defaultdict((n**3 + 7 for n in itertools.count(11)).__next__)

    def numbers(*formulas: Dim) -> list[int]:
        return [dims.evaluate(formula, point) for formula in formulas]

    yield schedule.use_tf32, schedule.wide_offsets
    # Quantised weights count only by their format, which is part of the operation's name.
    quantized = (x for x in group.members if isinstance(x.op, ir.QuantizedMatmul))
    weights = {each for x in quantized for each in ir.QuantizedWeights.of(x).operands}
    reads = [(x, schedule.layout.offset(x, at)) for x, at in step.reads if x not in weights]
    for value, offset in (*reads, *step.stores):
        yield value.dtype.name, isinstance(value.op, ir.Constant), numbers(offset, *value.shape)
    loaded = weights.union(group.members, (read.value for read in group.reads))
    for value in _computed(step.members, loaded):
        if value.op != ir.Result(0):  # Its tuple stands for it.
            yield _operation(value), value.dtype.name, numbers(*value.shape)


def _computed(members: Sequence[Value], loaded: set[Value]) -> list[Value]:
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
    if isinstance(op, ir.Attention | ir.AttentionBackward):
        return "".join(_attention_form(op))
    if isinstance(op, ir.QuantizedMatmul):
        epsilon = op.epsilon if isinstance(op, RmsNormGemv) else None
        weights = ir.QuantizedWeights.of(value)
        return f"{name}(weights={weights}, may_round={op.may_round}, epsilon={epsilon})"
    return name


# Files know attention as four primitives. Each has a fixed list of operands, with constants for
# those that are absent, and has one result with its channels or heads side by side.

_SPLIT_SPARE_CHANNELS = 4


def _attention_form(op: ir.Attention | ir.AttentionBackward) -> tuple[str, str]:
    """The stored primitive's name, which is also its template's, and its attributes."""
    if isinstance(op, ir.AttentionBackward):
        shared = f"scale={op.forward.scale!r}, rate={op.forward.dropout!r}"
        return "AttendBackward", f"({shared}, of_queries={op.of_queries}, of_keys={op.of_keys})"
    if op.is_dense:
        return "Attention", "".join(f" {step.op.name}" for step in op.steps)
    if op.numbers.has_key_range:
        scores = f"scale={op.scale!r}, cap={op.softcap!r}"
        return "CachedAttention", f"({scores}, window={op.window}, parts={op.kv_splits})"
    return "Attend", f"(scale={op.scale!r}, rate={op.dropout!r})"


def _stored_attention(template: Template[Any, Any], step: _Stored) -> _Stored:
    group, node = template.group, template.group.anchor
    assert isinstance(node.op, ir.Attention | ir.AttentionBackward)
    name, _ = _attention_form(node.op)
    loaded = {read.value for read in group.reads}
    if name == "Attention":  # Files know no summary of its mask.
        summary = AttentionProblem.of(node).x.block_mask or ()
        buffers = {tile_source(x) for x in summary if x}
        bare = replace(node, inputs=tuple(x for x in node.inputs if x not in summary))
        return step._replace(
            template=name,
            reads=[read for read in step.reads if read.value not in buffers],
            members=[bare if x is node else x for x in step.members],
        )
    first, merged = _stored_result(template)
    first = replace(first, inputs=_stored_operands(node, _computed(step.members, loaded)))
    loops = tuple(dims.index(f"x{axis}", n) for axis, n in enumerate(first.shape))
    head = loops[:2] if name == "CachedAttention" else ()
    own = [Read(x, (*head, *ir.anywhere(x.shape[len(head) :]))[: x.rank]) for x in first.inputs]
    of_epilogue = step.reads[len(trace(node, group.loops, loaded)) :]
    stores = [(x, offset) for x, offset in step.stores if x not in merged]
    if stored := [x for x in group.stores if x in merged]:
        order = template.schedule.layout.order(max(stored, key=lambda x: x.rank))
        offset = dims.flatten([loops[a] for a in order], [first.shape[a] for a in order])
        stores.insert(0, (first, offset))
    is_older = name == "CachedAttention" and isinstance(template.target, GpuTarget)
    return _Stored(
        name,
        step.version + 2 * is_older,
        [*leaves(own, loaded), *of_epilogue],
        stores,
        [first, *(x for x in step.members if x is not node and x not in merged)],
    )


def _stored_result(template: Template[Any, Any]) -> tuple[Value, list[Value]]:
    """The node with the shape of its stored first result, and the members that this stands for."""
    group, node = template.group, template.group.anchor
    op, (q, k, v, *_) = AttentionProblem.of(node)
    if isinstance(node.op, ir.AttentionBackward):
        wanted = [q] * node.op.of_queries + [k, v] * node.op.of_keys
        heads, depth = sum(x.shape[1] for x in wanted), dims.maximum(q.shape[3], v.shape[3])
        gradients = [x for x in group.members if x.op != ir.Result(3)]
        return replace(node, shape=(q.shape[0], wanted[0].shape[2], heads, depth)), gradients
    if op.kv_splits != 1:
        shape = (*node.shape[:-1], node.shape[-1] + _SPLIT_SPARE_CHANNELS)
        return replace(node, shape=shape), list(group.members)
    return node, [x for number, x in group.results.items() if number == 0]


def _stored_operands(node: Value, computed: Sequence[Value]) -> tuple[Value, ...]:
    """Files know no `bias_max`. Equal constants are one value, also with those in `computed`."""
    shared = {(x.op, x.inputs, x.dtype, x.shape): x for x in computed}

    def constant(fill: float, dtype: DType, shape: Sequence[Dim] = ()) -> Value:
        made = ir.full(shape, fill, dtype)
        made = made.with_inputs([constant(fill, dtype)]) if shape else made
        return shared.setdefault((made.op, made.inputs, dtype, made.shape), made)

    _, x = AttentionProblem.of(node)
    q, k, v, *_ = x
    if x.has_key_range:
        captured = x.captured or [constant(0, q.dtype, ir.score_shape(x))]
        sink = x.sink or constant(-math.inf, q.dtype, q.shape[:-1])
        rest = *x.dropout_factors, x.cu_seqlens_q, x.cu_seqlens_k, x.block_table
        return tuple(filter(None, (q, k, v, x.last_key, *captured, sink, *rest)))
    always = constant(True, DType.BOOL)
    operands = [
        *(q, k, v, *(x.captured or [constant(0, q.dtype)]), x.mask),
        *(x.dropout_factors or [constant(1, DType.UINT32)]),
        *(x.block_mask or ()),
        *filter(None, [x.sink]),
    ]
    if isinstance(node.op, ir.AttentionBackward):
        grad, _, key_block_mask, *statistics = node.op.operands(node.inputs)
        operands = [grad, *operands, *key_block_mask, *statistics]
    return tuple(operand or always for operand in operands)
