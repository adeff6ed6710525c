"""Computes only the part of each value that is read, and keeps only that part of each weight.

Regions flow from the outputs to the operands. Whatever cannot be computed in part is computed
whole, so the graph means the same however little the pass achieves.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.passes import regions, simplify
from preheat.compiler.passes.regions import WHOLE, Region, Runs
from preheat.dims import Shape
from preheat.dtypes import Array


def trim(graph: Graph, known: Mapping[Value, tuple[Region, Value]]) -> Graph:
    """`known` has a part of some values, which serves if it is all that is read of them."""
    kept: dict[Value, Region] = dict.fromkeys(graph.outputs, WHOLE)
    reads: dict[Value, list[Region]] = {}
    made: dict[Value, Value] = {}
    for value in reversed(graph.values):
        if value in known and kept.get(value) == known[value][0]:
            made[value] = known[value][1]
        elif value in kept:
            kept[value] = regions.computable(value, kept[value])
            reads[value] = regions.read_by(value, kept[value])
            for x, read in zip(value.inputs, reads[value], strict=True):
                kept[x] = regions.union(kept.get(x, read), read, x.shape)

    for value in reversed(reads):
        pairs = zip(value.inputs, reads[value], strict=True)
        operands = tuple(_part(made[x], kept[x], read) for x, read in pairs)
        made[value] = _remade(value, kept[value], operands, reads[value])
    return simplify.simplifier().graph(Graph(tuple(made[x] for x in graph.outputs)))


def _part(x: Value, held: Region, wanted: Region) -> Value:
    """`x` is the region `held` of some value, and that region contains `wanted`."""
    for axis, runs in wanted.items():
        if runs != (among := held.get(axis)):
            pieces = [ir.narrow(x, axis, _place(run.start, among), len(run)) for run in runs]
            x = ir.concat(pieces, axis)
    return x


def _place(position: int, among: Runs | None) -> int:
    if among is None:
        return position
    return sum(len(range(run.start, min(run.stop, position))) for run in among)


def _remade(
    value: Value, region: Region, operands: tuple[Value, ...], reads: Sequence[Region]
) -> Value:
    if not region and operands == value.inputs:
        return value
    op, shape = value.op, regions.shape_of(region, value.shape)
    match op:
        case ir.Constant(data):
            for axis, runs in region.items():
                data = _taken(data, axis, runs)
            return ir.constant(data)
        case ir.BlockMatmul(weights) if columns := region.get(value.rank - 1):
            op = replace(op, weights=weights.mapped(partial(_taken, axis=0, runs=columns)))
        case ir.Reindex():
            op = _shifted_view(value, op, region, reads[0])
        case ir.Gather():
            source, *coordinates = operands
            firsts = regions.starts(reads[0], source.rank)
            moved = (x - n if n else x for x, n in zip(coordinates, firsts, strict=True))
            operands = source, *moved
    return replace(value, op=op, inputs=operands, shape=shape)


def _shifted_view(value: Value, op: ir.Reindex, region: Region, read: Region) -> ir.Reindex:
    (source,) = value.inputs
    position = regions.position_in_whole(region, value.shape)
    index = _within(ir.at(op.index, value.shape, position), read)
    inverse = None
    ours, theirs = regions.shape_of(region, value.shape), regions.shape_of(read, source.shape)
    if op.inverse is not None and dims.product(ours) == dims.product(theirs):
        landing = ir.at(op.inverse, source.shape, regions.position_in_whole(read, source.shape))
        inverse = _within(landing, region)
    return ir.Reindex(index, ir.at(op.valid, value.shape, position), op.fill, inverse)


def _within(position: Shape, region: Region) -> Shape:
    firsts = regions.starts(region, len(position))
    return tuple(along - first for along, first in zip(position, firsts, strict=True))


def _taken(array: Array, axis: int, runs: Runs) -> Array:
    """One run is a view, which reads nothing from the model's file."""
    pieces = [array[(*[slice(None)] * axis, slice(run.start, run.stop))] for run in runs]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
