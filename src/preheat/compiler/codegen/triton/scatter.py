"""Scatters. Updates run at once where stores or atomics allow, and otherwise in order."""

from __future__ import annotations

from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Op
from preheat.compiler.schedule.group import extent
from preheat.dims import Dim, Shape
from preheat.plan import GpuTarget


@implements(ir.Scatter, on=GpuTarget)
class Scatter(TritonTemplate):
    """The result's buffer already holds the base."""

    @property
    def kind(self) -> str:
        return "scatter"

    @property
    def problem(self) -> str:
        return f"{self.group.anchor.inputs[1].size} updates"

    @property
    def _op(self) -> Op | None:
        assert isinstance(self.group.anchor.op, ir.Scatter)
        return self.group.anchor.op.op

    @property
    def _is_atomic(self) -> bool:
        dtype = self.group.anchor.dtype
        ops = (Op.ADD, Op.MAX, Op.MIN) if dtype.is_integer else (Op.ADD,)
        return self._op in ops and dtype.itemsize >= 4 and self.target.architecture.has_atomics

    @cached_property
    def _position(self) -> Shape:
        shape = self.group.anchor.inputs[1].shape
        return tuple(dims.index(f"u{axis}", length) for axis, length in enumerate(shape))

    @cached_property
    def _at_once(self) -> Shape:
        if self._op is None or self._is_atomic:
            return self._position
        return tuple(self._position[axis] for axis in ir.passed_axes(self.group.anchor))

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses((Tile(1, covering_width(_length(self._at_once), 1, 256)),))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor = fused.source, self.group.anchor
        assert isinstance(anchor.op, ir.Scatter)
        in_order = tuple(loop for loop in self._position if loop not in self._at_once)
        width = _length(self._at_once)
        blocks = dims.ceildiv(width, tile.columns)
        column = source.tile_axis("column", 1, tile.columns, source.block(blocks)[0], width)
        fused.bind(self._at_once, column.expr)
        with source.loop("iteration", _length(in_order)) as iteration:
            fused.bind(in_order, iteration)
            at = fused.checked_offset(anchor, anchor.inputs[2:], self._position, anchor.op.site)
            offset = source.spread(source.formula(at), [column])
            pointer = source.pointer(anchor, anchor.dtype)
            address = source.let(combine(f"{pointer} + {{}}", offset))
            update = fused.element(anchor.inputs[1], self._position)
            for line in self._statements(address, update, source.mask([column])):
                source.line(line)
        return blocks

    def _statements(self, address: Term, update: Term, mask: Term | None) -> list[str]:
        op, dtype = self._op, self.group.anchor.dtype
        if op is None:
            return [f"tl.store({address}, {scalars.before_store(dtype).format(update)}, {mask})"]
        if self._is_atomic:
            return [f"tl.atomic_{op.name.lower()}({address}, {update}, {mask}, 'relaxed')"]
        # An element may be loaded by other threads than the one that stores it.
        return [
            f"old = {scalars.after_load(dtype).format(f'tl.load({address}, {mask})')}",
            f"new = {scalars.operation(op, dtype).format('old', update)}",
            "tl.debug_barrier()",
            f"tl.store({address}, {scalars.before_store(dtype).format('new')}, {mask})",
            "tl.debug_barrier()",
        ]


def _length(loops: Shape) -> Dim:
    return dims.product(map(extent, loops))
