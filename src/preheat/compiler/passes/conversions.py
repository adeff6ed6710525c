"""Spells out conversions to and from codes, so that the codes are what goes to memory."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify


def spell_out_conversions(graph: Graph) -> Graph:
    stage = _stages(graph)
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        if isinstance(value.op, ir.Quantize):
            # A copy is always a candidate for storing, in place of the wider values around it.
            plain = ir.spelled_out(value)
            is_stored = _is_only_multiplied(graph, value)
            replacements[value] = plain if is_stored else ir.apply(Op.COPY, plain)
        elif isinstance(value.op, ir.Dequantize):
            codes = value.inputs[0]
            in_passing = (
                isinstance(codes.op, ir.Quantize)
                and graph.sole_user(codes) is value
                and all(_continues(user, codes, stage) for user in graph.users[value])
            )
            replacements[value] = ir.round_trip(value) if in_passing else ir.spelled_out(value)
    return simplify.replace(graph, replacements)


def _stages(graph: Graph) -> dict[Value, int]:
    """For each value, how many products and reductions run before it."""
    stage, count = {}, 0
    for value in graph.values:
        stage[value] = count = count + isinstance(value.op, ir.Matmul | ir.Conv | ir.Reduce)
    return stage


def _continues(user: Value, codes: Value, stage: dict[Value, int]) -> bool:
    """Whether `user` is likely to be in the kernel that makes `codes`."""
    return isinstance(user.op, ir.Elementwise) and stage[user] == stage[codes]


def _is_only_multiplied(graph: Graph, value: Value) -> bool:
    """A product has its operands stored, and chooses how."""
    return all(
        _is_only_multiplied(graph, user)
        if isinstance(user.op, ir.Reindex)
        else isinstance(user.op, ir.Matmul | ir.Conv)
        for user in graph.users[value]
    )
