"""Runs the IR in NumPy: the meaning that every pass and kernel must keep.

Half-precision values are held in float32, as in kernels. They are rounded by an explicit cast,
and on the way out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from preheat import dims
from preheat.compiler.ir import primitives as prim
from preheat.compiler.ir.graph import Graph
from preheat.compiler.ir.operations import identity_of
from preheat.compiler.ir.value import Value
from preheat.dtypes import Array
from preheat.errors import InvalidArgument
from preheat.reference import elementwise, indexing, products
from preheat.reference.elementwise import Op


def run(graph: Graph, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Array]:
    """The outputs, which may share memory with the feeds and the graph's constants."""
    arrays: dict[Value, Array] = {}
    with np.errstate(all="ignore"):
        for value in graph.values:
            if isinstance(value.op, prim.Input):
                arrays[value] = feeds[value.op.name]
            else:
                arrays[value] = evaluate(value, [arrays[x] for x in value.inputs], sizes)
            for operand in set(value.inputs):
                if graph.users[operand][-1] is value and operand not in graph.outputs:
                    del arrays[operand]
        return [arrays[value].astype(value.dtype.numpy, copy=False) for value in graph.outputs]


def evaluate(value: Value, operands: Sequence[Array], sizes: Mapping[str, int]) -> Array:
    """One primitive, given its operands."""
    shape = tuple(dims.evaluate(extent, sizes) for extent in value.shape)
    match value.op:
        case prim.Constant(data):
            return data
        case prim.Sizes(entries):
            numbers = np.array([dims.evaluate(entry, sizes) for entry in entries], np.int64)
            return numbers.astype(value.dtype.numpy).reshape(shape)
        case prim.Iota(formula):
            return np.broadcast_to(indexing.grid(formula, shape, sizes), shape)
        case prim.Reindex(index, valid, fill):
            return indexing.reindex(operands[0], shape, index, valid, fill, sizes)
        case prim.Gather(site):
            return _gather(operands, shape, site)
        case prim.Concat(axis) if len({operand.dtype for operand in operands}) == 1:
            return np.concatenate(operands, axis)
    return _compute(value, list(map(_widen, value.inputs, operands)), shape)


def _compute(value: Value, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
    match value.op:
        case prim.Elementwise(Op.CAST):
            rounded = indexing.unbroadcast(operands[0]).astype(value.dtype.numpy)
            return np.broadcast_to(rounded, shape)
        case prim.Elementwise(op):
            result = elementwise.DEFINITIONS[op](*map(indexing.unbroadcast, operands))
            return np.broadcast_to(result, shape)
        case prim.Concat(axis):
            return np.concatenate(operands, axis)
        case prim.Reduce(op, axes):
            return elementwise.reduce(op, operands[0], axes, identity_of(op, value.dtype))
        case prim.Matmul():
            return products.matmul(*operands)
        case prim.Conv(strides, dilations, groups):
            return products.conv(operands[0], operands[1], shape[2:], strides, dilations, groups)
        case prim.Attention(steps, nan_to_zero):
            q, k, v, *extras = operands
            return products.attention(q, k, v, lambda s: _adjust(s, steps, extras), nan_to_zero)
    raise AssertionError(f"{value} has no definition")


def _widen(value: Value, array: Array) -> Array:
    if not value.dtype.is_half or array.dtype == np.float32:
        return array
    return np.broadcast_to(indexing.unbroadcast(array).astype(np.float32), array.shape)


def _adjust(scores: Array, steps: Sequence[prim.ScoreStep], extras: Sequence[Array]) -> Array:
    pending = iter(extras)
    for step in steps:
        operands = [scores if i == step.position else next(pending) for i in range(step.arity)]
        scores = elementwise.DEFINITIONS[step.op](*operands)
    return scores


def _gather(operands: Sequence[Array], shape: tuple[int, ...], site: str) -> Array:
    source, *coordinates = operands
    if 0 in shape:
        return np.empty(shape, source.dtype)
    try:
        picked = indexing.gather(source, [indexing.unbroadcast(along) for along in coordinates])
    except indexing.OutOfRange as error:
        raise InvalidArgument(f"An index is out of range in {site}: {error}.") from None
    return np.broadcast_to(picked, shape)
