"""Parts of tensors, and the parts of its operands that a part of a value is computed from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.dims import Dim, Shape

Runs: TypeAlias = tuple[range, ...]
"""Positions along one axis, in order. No two runs touch."""
Region: TypeAlias = Mapping[int, Runs]
"""What is kept of some static axes. All of every other axis is."""

WHOLE: Region = {}


def union(a: Region, b: Region, shape: Shape) -> Region:
    joined = {axis: _merged((*a[axis], *b[axis])) for axis in a if axis in b}
    return {axis: runs for axis, runs in joined.items() if _length(runs) != shape[axis]}


def shape_of(region: Region, shape: Shape) -> Shape:
    return tuple(_length(region[axis]) if axis in region else n for axis, n in enumerate(shape))


def starts(region: Region, rank: int) -> list[int]:
    return [region[axis][0].start if axis in region else 0 for axis in range(rank)]


def position_in_whole(region: Region, shape: Shape) -> Shape:
    """Where `axes` of the part lie in the whole. The region has one run to an axis."""
    pairs = zip(starts(region, len(shape)), ir.axes(shape_of(region, shape)), strict=True)
    return tuple(start + along for start, along in pairs)


def computable(value: Value, wanted: Region) -> Region:
    """The least region around `wanted` that the primitive can give without the rest."""
    match value.op:
        case ir.Constant():
            return wanted
        case ir.Reindex() | ir.Gather():  # Formulas can be shifted, but not cut.
            return {axis: (range(x[0].start, x[-1].stop),) for axis, x in wanted.items()}
    free = {axis for passed in _passed_axes(value) for axis in passed.values()}
    if isinstance(value.op, ir.BlockMatmul):
        free.add(value.rank - 1)
    return {axis: runs for axis, runs in wanted.items() if axis in free}


def read_by(value: Value, region: Region) -> list[Region]:
    """For each operand, given a region that is computable."""
    match value.op:
        case ir.Reindex(index):
            return [_swept(index, value, region)]
        case ir.Gather():
            coordinates = value.inputs[1:]
            formulas = map(_formula_in_range, coordinates, value.inputs[0].shape)
            return [_swept(formulas, value, region), *(region for _ in coordinates)]
    return [
        {own: region[axis] for own, axis in passed.items() if axis in region}
        for passed in _passed_axes(value)
    ]


def _passed_axes(value: Value) -> list[dict[int, int]]:
    """For each operand, the axes that are read at just the position of some axis of the result."""
    every = range(value.rank)
    shared: Sequence[int] = ()
    match value.op:
        case ir.Reduce(_, folded):
            kept = (axis for axis in range(value.inputs[0].rank) if axis not in folded)
            return [dict(zip(kept, every, strict=True))]
        case ir.Matmul():
            last = value.inputs[1].rank - 1
            rows, groups = ({axis: axis for axis in x} for x in (every[:-1], every[: last - 1]))
            return [rows, groups | {last: every[-1]}]
        case ir.Elementwise() | ir.Quantize() | ir.Dequantize():
            shared = every
        case ir.Concat(joined):
            shared = [axis for axis in every if axis != joined]
        case ir.BlockMatmul():
            shared = every[:-1]
        case ir.Append() | ir.CachedAttention():
            shared = every[:2]
    return [{axis: axis for axis in shared if axis < x.rank} for x in value.inputs]


def _formula_in_range(coordinate: Value, extent: Dim) -> Dim | None:
    """A gather wraps a negative coordinate round, and must still catch one that is too large."""
    op = coordinate.op
    if isinstance(op, ir.Iota) and dims.proves_within(op.formula, extent):
        return op.formula
    return None


def _swept(index: Iterable[Dim | None], value: Value, region: Region) -> Region:
    """The box of the source that the formulas stay in. `None` may be anywhere."""
    position, box = position_in_whole(region, value.shape), {}
    for axis, (formula, extent) in enumerate(zip(index, value.inputs[0].shape, strict=True)):
        if formula is not None and isinstance(extent, int):
            low, high = dims.interval(*ir.at([formula], value.shape, position))
            run = range(int(max(low, 0)), int(min(high + 1, extent)))
            if 0 < len(run) < extent:
                box[axis] = (run,)
    return box


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _merged(runs: Iterable[range]) -> Runs:
    merged: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return tuple(merged)
