"""Scatters. Updates that could collide are applied in order, by one task."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import LlvmTemplate, ParallelWork, Tile, length
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.dims import Dim, Shape
from preheat.plan import CpuTarget


@implements(ir.Scatter, on=CpuTarget)
class Scatter(LlvmTemplate[Tile]):
    """The result's buffer already holds the base."""

    @property
    def kind(self) -> str:
        return "scatter"

    @property
    def problem(self) -> str:
        return f"{self.group.anchor.inputs[1].size} updates"

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses((Tile(1, 64),))

    def write(self, tile: Tile, fused: LlvmFused) -> ParallelWork:
        builder, anchor = fused.builder, self.group.anchor
        position = tuple(dims.index(f"u{a}", n) for a, n in enumerate(anchor.inputs[1].shape))
        apart = tuple(position[axis] for axis in ir.passed_axes(anchor))
        in_order = tuple(loop for loop in position if loop not in apart)
        columns = apart[-1:] if apart[-1:] == position[-1:] else ()
        rows = apart[: len(apart) - len(columns)]
        vectors = dims.ceildiv(length(columns), builder.lanes)
        counts = length(rows), dims.ceildiv(vectors, tile.vectors)
        with builder.tasks(*counts) as (row, part), builder.loop(length(in_order)) as step:
            fused.bind(rows, row)
            fused.bind(in_order, step)
            lanes: Iterable[Dim] = [0]
            if columns:
                lanes = builder.vectors(length(columns), part * tile.vectors, tile.vectors)
            for column in lanes:
                fused.bind(columns, column)
                self._update(fused, position)
        return ParallelWork(dims.product(counts), 8 * length((*rows, *in_order)) * vectors)

    def _update(self, fused: LlvmFused, position: Shape) -> None:
        anchor = self.group.anchor
        assert isinstance(anchor.op, ir.Scatter)
        buffer = replace(fused.buffer(anchor), changes=True)
        offset = fused.checked_offset(anchor, anchor.inputs[2:], position, anchor.op.site)
        update = fused.element(anchor.inputs[1], position)
        if anchor.op.op is not None:
            old = scalars.from_storage(fused.read(buffer, offset), anchor.dtype)
            update = scalars.operation(anchor.op.op, old, update)
        fused.write(buffer, offset, scalars.to_storage(update, anchor.dtype))
