"""Dequantises the weights of those weight-only quantised matmuls that no template can run."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.ir import Graph, QuantizedWeights, Value
from preheat.compiler.passes import simplify
from preheat.dtypes import DType


def dequantize_weights(graph: Graph) -> Graph:
    """The templates need constant weights, and sum in float32. Any others get a dense matmul."""
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        if isinstance(value.op, ir.QuantizedMatmul):
            weights = QuantizedWeights.of(value)
            if not weights.is_constant or value.dtype.arithmetic is not DType.FLOAT32:
                a, dense = value.inputs[0], ir.move_axis(weights.dequantized(), -1, -2)
                if routing := ir.Routing.of(value):
                    replacements[value] = ir.grouped_matmul(a, dense, routing)
                else:
                    replacements[value] = ir.matmul(a, dense)
    return simplify.replace(graph, replacements)
