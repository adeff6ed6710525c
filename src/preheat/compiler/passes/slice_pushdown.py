"""Computes only the part of each value that is read, and keeps only that part of each weight.

Regions flow from the outputs to the operands. Whatever cannot be computed in part is computed
whole, so the graph means the same however little the pass achieves.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.passes import regions, runs, simplify
from preheat.compiler.passes.regions import WHOLE, Region
from preheat.compiler.passes.runs import Run, Runs
from preheat.dtypes import Array

Widen: TypeAlias = Callable[[Value, Region], Region]
"""Given the region of a value that is read, a computable one that holds it."""


def trim(graph: Graph, known: Mapping[Value, tuple[Region, Value]]) -> Graph:
    """`known` has a part of some values, which serves if it is all that is read of them."""

    def is_known(value: Value, region: Region) -> bool:
        return value in known and known[value][0] == region

    kept = regions_read(graph, regions.computable, is_known)
    return keep(graph, kept, {x: known[x][1] for x in kept if is_known(x, kept[x])})


def regions_read(
    graph: Graph, widen: Widen, is_known: Callable[[Value, Region], bool] | None = None
) -> dict[Value, Region]:
    """What must be computed of each value. A region that is known needs no operands."""
    kept: dict[Value, Region] = dict.fromkeys(graph.outputs, WHOLE)
    for value in reversed(graph.values):
        if value in kept and not (is_known and is_known(value, kept[value])):
            kept[value] = widen(value, kept[value])
            for x, read in zip(value.inputs, regions.read_by(value, kept[value]), strict=True):
                kept[x] = regions.union(kept.get(x, read), read, x.shape)
    return kept


def keep(graph: Graph, kept: Mapping[Value, Region], given: Mapping[Value, Value]) -> Graph:
    """The graph that computes just these regions, apart from those that it is `given`."""
    made = dict(given)
    for value in graph.values:
        if value in kept and value not in made:
            if kept[value] or any(kept[x] for x in value.inputs):
                reads = regions.read_by(value, kept[value])
            else:
                reads = [WHOLE] * len(value.inputs)
            pairs = zip(value.inputs, reads, strict=True)
            operands = tuple(_part(made[x], kept[x], read) for x, read in pairs)
            made[value] = _remade(value, kept[value], operands, reads)
    return simplify.simplifier().graph(Graph(tuple(made[x] for x in graph.outputs)))


def _part(x: Value, held: Region, wanted: Region) -> Value:
    """`x` is the region `held` of some value, and that region contains `wanted`."""
    for axis, along in wanted.items():
        among = held.get(axis, (Run(0, x.shape[axis]),))
        if along != among:
            pieces = [
                ir.narrow(x, axis, runs.place(r.start, among), r.length, r.step) for r in along
            ]
            x = ir.concat(pieces, axis)
    return x


def _remade(
    value: Value, region: Region, operands: tuple[Value, ...], reads: Sequence[Region]
) -> Value:
    if not region and operands == value.inputs:
        return value
    op, shape = value.op, regions.shape_of(region, value.shape)
    match op:
        case ir.Constant(data):
            for axis, among in region.items():
                data = _taken(data, axis, among)
            return ir.constant(data)
        case ir.QuantizedMatmul(weights) if columns := region.get(value.rank - 1):
            op = replace(op, weights=weights.mapped(partial(_taken, axis=0, along=columns)))
        case ir.Reindex():
            op = _shifted_view(value, op, region, reads[0])
        case ir.Gather():
            source, *coordinates = operands
            for axis, among in reads[0].items():
                along = value.inputs[1 + axis].op
                assert isinstance(along, ir.Iota)
                moved = regions.over_part(along.formula, value.shape, region)
                coordinates[axis] = ir.iota(shape, runs.place(moved, among))
            operands = source, *coordinates
    return replace(value, op=op, inputs=operands, shape=shape)


def _shifted_view(value: Value, op: ir.Reindex, region: Region, read: Region) -> ir.Reindex:
    (source,) = value.inputs
    index, valid = (
        tuple(regions.over_part(x, value.shape, region) for x in formulas)
        for formulas in (op.index, op.valid)
    )
    inverse = None
    ours, theirs = regions.shape_of(region, value.shape), regions.shape_of(read, source.shape)
    if op.inverse is not None and dims.product(ours) == dims.product(theirs):
        landing = tuple(regions.over_part(x, source.shape, read) for x in op.inverse)
        inverse = regions.position_in_part(region, landing)
    return ir.Reindex(regions.position_in_part(read, index), valid, op.fill, inverse)


def _taken(array: Array, axis: int, along: Runs) -> Array:
    """One run is a view, which reads nothing from the model's file."""
    slices = (slice(run.start, run.stop, run.step) for run in along)
    pieces = [array[(*[slice(None)] * axis, piece)] for piece in slices]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
