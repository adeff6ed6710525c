"""`x + scatter_add(zeros, ...)` becomes a scatter into `x`, as the gradient of a tied embedding."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify


def scatter_into_sums(graph: Graph) -> Graph:
    """This changes the order of the additions, so half precision is left alone."""
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        if not isinstance(value.op, ir.Scatter) or value.op.op is not Op.ADD or value.dtype.is_half:
            continue
        total = graph.sole_user(value)
        if total and total.applies(Op.ADD) and ir.uniform(value.inputs[0]) == 0:
            other = total.inputs[total.inputs[0] is value]
            if other is not value:
                replacements[total] = value.with_inputs([other, *value.inputs[1:]])
    return simplify.replace(graph, replacements)
