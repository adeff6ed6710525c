"""Pads the rows of a matmul's operand to whole cache lines, like Inductor's `pad_mm`.

Rows such as a vocabulary's 50,257 logits are not whole vectors. Unpadded, they could only be loaded
an element at a time, and the loads could not be pipelined.
"""

from __future__ import annotations

from dataclasses import replace

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.ir.heavy import tile_source
from preheat.compiler.passes import simplify
from preheat.dims import Dim

_VECTOR_BYTES, _LINE_BYTES = 16, 128
_SHORTEST_ROW = 256
_LEAST_USES = 128
"""How often each element must be multiplied, to repay a copy where one is needed."""


def align_operands(graph: Graph) -> Graph:
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        if not isinstance(value.op, ir.Matmul):
            continue
        a, b = value.inputs
        rows = dims.product(a.shape[b.rank - 2 : -1])
        for operand, uses in ((a, b.shape[-1]), (b, rows)):
            source = tile_source(operand)
            is_fixed = isinstance(source.op, ir.Constant | ir.Carried) or source in graph.outputs
            if not is_fixed and _is_ragged(operand) and typical(uses) >= _LEAST_USES:
                length = source.shape[-1]
                missing = dims.mod(-length, _LINE_BYTES // source.dtype.itemsize)
                padded = ir.apply(Op.COPY, ir.pad(replace(source), [(0, missing)]))
                replacements[source] = ir.narrow(padded, source.rank - 1, 0, length)
    return simplify.replace(graph, replacements)


def readable_length(operand: Value, axis: int) -> Dim:
    """How far along an axis an operand's buffer can be read. Past its own length lie zeros."""
    source, length = tile_source(operand), operand.shape[axis]
    if source.applies(Op.COPY) and _runs_along_rows(operand, axis):
        padding = source.inputs[0].op
        inside = length - 1 - ir.axes(source.shape)[-1]
        if isinstance(padding, ir.Reindex) and padding.fill == 0 and inside in padding.valid:
            return source.shape[-1]
    return length


def _is_ragged(operand: Value) -> bool:
    source = tile_source(operand)
    length = source.shape[-1] if source.rank > 1 else 0
    if not isinstance(length, int) or length < _SHORTEST_ROW:
        return False
    is_whole = any(_runs_along_rows(operand, a) and operand.shape[a] == length for a in (-2, -1))
    return is_whole and length * source.dtype.itemsize % _VECTOR_BYTES != 0


def _runs_along_rows(operand: Value, axis: int) -> bool:
    if tile_source(operand) is operand:
        return axis == -1
    assert isinstance(operand.op, ir.Reindex)
    return operand.rank >= -axis and operand.op.index[-1:] == (ir.axes(operand.shape)[axis],)
