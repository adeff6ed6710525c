"""The sum along a row in which one element is picked is that element.

The gradient of a cross-entropy has such a sum, over the whole vocabulary.
"""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify
from preheat.compiler.passes.simplify.formulas import needs_a_position


def sum_one_hots(graph: Graph) -> Graph:
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        match value.op:
            case ir.Reduce(Op.ADD, (axis,)) if picked := _picked(value.inputs[0], axis):
                replacements[value] = picked + 0  # A sum is never -0.0.
    return simplify.replace(graph, replacements)


def _picked(rows: Value, axis: int) -> Value | None:
    """The sum along `axis`, if `rows` is `where(position == place, number, 0)`, perhaps cast."""
    if rows.applies(Op.CAST):
        picked = _picked(rows.inputs[0], axis)
        return picked and Value(rows.op, (picked,), rows.dtype, picked.shape)
    if not rows.applies(Op.WHERE) or ir.uniform(rows.inputs[2]) != 0:
        return None
    hits, number, _ = rows.inputs
    counter = ir.Iota(ir.axes(rows.shape)[axis])
    others = [x for x in hits.inputs if x.op != counter]
    if not hits.applies(Op.EQUAL) or len(others) != 1:
        return None
    if not all(_repeats_along(x, axis) for x in (number, *others)):
        return None
    number, place = (ir.select(x, axis, 0) for x in (number, *others))
    return ir.where((place >= 0) & (place < ir.iota(place.shape, rows.shape[axis])), number, 0)


def _repeats_along(x: Value, axis: int) -> bool:
    if not isinstance(x.op, ir.Reindex) or needs_a_position(x, x.shape[axis]):
        return False
    return dims.as_atom(ir.axes(x.shape)[axis]) not in dims.indices(*x.op.index, *x.op.valid)
