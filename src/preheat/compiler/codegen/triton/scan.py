"""Prefix sums and products. A block scans some lines a tile at a time, with a running carry."""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.dims import Dim
from preheat.plan import GpuTarget


@implements(ir.Scan, on=GpuTarget)
class Scan(TritonTemplate):
    @property
    def kind(self) -> str:
        return "scan"

    @property
    def problem(self) -> str:
        return " x ".join(map(str, self.group.anchor.shape))

    @property
    def _op(self) -> ir.Scan:
        assert isinstance(self.group.anchor.op, ir.Scan)
        return self.group.anchor.op

    @property
    def _lines(self) -> Dim:
        shape, axis = self.group.anchor.shape, self._op.axis
        return dims.product((*shape[:axis], *shape[axis + 1 :]))

    def size_classes(self) -> SizeClasses[Tile]:
        length, *inner = self.group.anchor.shape[self._op.axis :]
        # Unless the axis is the innermost, neighbouring lines are neighbours in memory.
        columns = covering_width(length, 2, 1024 if dims.product(inner) == 1 else 64)
        return SizeClasses((Tile(covering_width(self._lines, 1, 1024 // columns), columns),))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor, loops = fused.source, self.group.anchor, self.group.loops
        op, axis, dtype = self._op.op, self._op.axis, anchor.dtype
        blocks, length = dims.ceildiv(self._lines, tile.rows), anchor.shape[axis]
        row = source.tile_axis("row", 0, tile.rows, source.block(blocks)[0], self._lines)
        fused.bind((*loops[:axis], *loops[axis + 1 :]), row.expr)
        source.line(f"carry = {scalars.filled(ir.identity_of(op, dtype), dtype, (tile.rows, 1))}")
        with source.loop("part", dims.ceildiv(length, tile.columns)) as part:
            column = source.tile_axis("column", 1, tile.columns, part, length)
            fused.bind([loops[axis]], column.expr)
            term = fused.element(anchor.inputs[0], loops)
            source.line(f"terms = tl.broadcast_to({term}, ({tile.rows}, {tile.columns}))")
            source.line(f"within = tl.associative_scan(terms, 1, fold_{op.name.lower()})")
            source.line(f"running = {scalars.operation(op, dtype).format('carry', 'within')}")
            is_last = f"tl.arange(0, {tile.columns})[None, :] == {tile.columns - 1}"
            source.line(f"carry = tl.sum(tl.where({is_last}, running, 0), 1)[:, None]")
            fused.provide(anchor, Term("running", frozenset([row, column])))
            fused.store([anchor])
        return blocks
