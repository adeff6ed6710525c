"""Products of one input with several weights, such as Q, K and V, become one wider product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify
from preheat.dims import Dim


@dataclass(frozen=True)
class _Layer:
    product: Value
    bias: Value | None
    result: Value


def merge_matmuls(graph: Graph) -> Graph:
    siblings: dict[Value, list[_Layer]] = defaultdict(list)
    for value in graph.values:
        if (layer := _as_layer(graph, value)) and not has_epilogue(graph, layer.result):
            siblings[value.inputs[0]].append(layer)

    replacements: dict[Value, Value] = {}
    for x, layers in siblings.items():
        if len(layers) == 1:
            continue
        wide = ir.matmul(x, ir.concat([layer.product.inputs[1] for layer in layers], 1))
        wide.origins = frozenset().union(*(layer.product.origins for layer in layers))
        if any(layer.bias for layer in layers):
            wide += ir.concat([layer.bias or _no_bias(layer.product) for layer in layers], 0)
            wide.origins = frozenset().union(*(layer.result.origins for layer in layers))
        start: Dim = 0
        for layer in layers:
            replacements[layer.result] = ir.narrow(wide, x.rank - 1, start, layer.result.shape[-1])
            replacements[layer.result].origins = wide.origins
            start += layer.result.shape[-1]
    return simplify.replace(graph, replacements)


def _as_layer(graph: Graph, product: Value) -> _Layer | None:
    if not isinstance(product.op, ir.Matmul):
        return None
    weights = product.inputs[1]
    if not isinstance(weights.op, ir.Constant) or weights.rank != 2 or not weights.dtype.is_float:
        return None
    user = graph.sole_user(product)
    if user is not None and user.applies(Op.ADD):
        for addend in user.inputs:
            by_column = addend.op == ir.Reindex(ir.axes(product.shape)[-1:])
            bias = addend.inputs[0] if by_column else None
            if bias and isinstance(bias.op, ir.Constant) and bias.shape == weights.shape[1:]:
                return _Layer(product, bias, user)
    return _Layer(product, None, product)


def _no_bias(product: Value) -> Value:
    """Adding -0.0 changes no float at all."""
    return ir.constant(np.full(dims.evaluate(product.shape[-1], {}), -0.0), product.dtype)


def has_epilogue(graph: Graph, value: Value) -> bool:
    """Work on a slice of the wide product could not join its kernel, and would need another."""
    return value in graph.outputs or any(
        has_epilogue(graph, user)
        if isinstance(user.op, ir.Reindex)
        else isinstance(user.op, ir.Elementwise)
        for user in graph.users[value]
    )
