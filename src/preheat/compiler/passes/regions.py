"""Parts of tensors, and the parts of its operands that a part of a value is computed from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.compiler.passes import slices
from preheat.compiler.passes.slices import Slices
from preheat.dims import Dim, Shape

Region: TypeAlias = Mapping[int, Slices]
"""What is kept of some axes. All of every other axis is."""

WHOLE: Region = {}


def union(a: Region, b: Region, shape: Shape) -> Region:
    """A region that holds both."""
    if not (a and b):
        return WHOLE
    joined = {axis: slices.union(a[axis], b[axis], shape[axis]) for axis in a if axis in b}
    return {axis: x for axis, x in joined.items() if slices.length(x) != shape[axis]}


def box(region: Region) -> Region:
    """The bounding box: the region with one slice for each axis."""
    return {axis: x if len(x) == 1 else (slices.hull(x),) for axis, x in region.items()}


def shape_of(region: Region, shape: Shape) -> Shape:
    return tuple(slices.length(region[a]) if a in region else n for a, n in enumerate(shape))


def over_part(formula: Dim, shape: Shape, region: Region) -> Dim:
    """A formula over `axes(shape)`, written over the axes of a box instead."""
    if not region:
        return formula
    own = enumerate(ir.axes(shape_of(region, shape)))
    return ir.at([formula], shape, [region[a][0].at(i) if a in region else i for a, i in own])[0]


def position_in_part(region: Region, position: Shape) -> Shape:
    """Where a position in the whole lies in a box."""
    return tuple(slices.place(i, region[a]) if a in region else i for a, i in enumerate(position))


def computable(value: Value, wanted: Region) -> Region:
    """The least region around `wanted` that the primitive can give without the rest."""
    match value.op:
        case ir.Constant():
            return wanted
        case ir.Reindex() | ir.Gather():  # Formulas can be shifted, but not cut.
            return box(wanted)
    free = {axis for passed in _passed_axes(value) for axis in passed.values()}
    return {axis: x for axis, x in wanted.items() if axis in free}


def read_by(value: Value, region: Region) -> list[Region]:
    """The region of each operand that a computable region of `value` reads."""
    match value.op:
        case ir.Reindex(index):
            return [_swept(index, value, region)]
        case ir.Gather():
            coordinates = value.inputs[1:]
            formulas = map(_formula_in_range, coordinates, value.inputs[0].shape)
            return [_swept(formulas, value, region), *(region for _ in coordinates)]
    if not region:
        return [WHOLE] * len(value.inputs)
    return [
        {own: region[axis] for own, axis in passed.items() if axis in region}
        for passed in _passed_axes(value)
    ]


def _passed_axes(value: Value) -> Sequence[Mapping[int, int]]:
    """For each operand, the axes that are read at just the position of some axis of the result."""
    every = range(value.rank)
    shared: Sequence[int] = ()
    match value.op:
        case ir.Reduce(_, folded):
            kept = (axis for axis in range(value.inputs[0].rank) if axis not in folded)
            return [dict(zip(kept, every, strict=True))]
        case ir.Heavy() as op:
            return op.sliceable_axes(value)
        case ir.Elementwise() | ir.Quantize() | ir.Dequantize():
            shared = every
        case ir.Concat(joined):
            shared = [axis for axis in every if axis != joined]
    return [{axis: axis for axis in shared if axis < x.rank} for x in value.inputs]


def _formula_in_range(coordinate: Value, extent: Dim) -> Dim | None:
    """The coordinate's formula, if it is sure to need neither wrapping round nor a check."""
    op = coordinate.op
    if isinstance(op, ir.Iota) and dims.proves_within(op.formula, extent):
        return op.formula
    return None


def _swept(index: Iterable[Dim | None], value: Value, region: Region) -> Region:
    """The box of the source that the formulas stay in. `None` may be anywhere."""
    swept = {
        axis: slices.swept(over_part(formula, value.shape, region), extent)
        for axis, (formula, extent) in enumerate(zip(index, value.inputs[0].shape, strict=True))
        if formula is not None
    }
    return {axis: (part,) for axis, part in swept.items() if part}
