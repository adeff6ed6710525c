"""Prefix sums and products. Each SIMD lane scans a line of its own, in order."""

from __future__ import annotations

from collections.abc import Iterable

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import LlvmTemplate, ParallelWork, Tile, length
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.ir import Op
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import CpuTarget


@implements(ir.Scan, on=CpuTarget)
class Scan(LlvmTemplate[Tile]):
    @property
    def kind(self) -> str:
        return "scan"

    @property
    def problem(self) -> str:
        return " x ".join(map(str, self.group.anchor.shape))

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses((Tile(1, 1),))

    def write(self, tile: Tile, fused: LlvmFused) -> ParallelWork:
        builder, anchor, loops = fused.builder, self.group.anchor, self.group.loops
        assert isinstance(anchor.op, ir.Scan)
        op, axis, dtype = anchor.op.op, anchor.op.axis, anchor.dtype.arithmetic
        wide = DType.FLOAT64 if op is Op.ADD and dtype.is_float else dtype
        rows, columns = loops[:axis], tuple(loop for loop in loops[axis + 1 :] if loop != 0)
        counts = length(rows), dims.ceildiv(length(columns), builder.lanes)
        with builder.tasks(*counts) as (row, vector):
            fused.bind(rows, row)
            lanes: Iterable[Dim] = builder.vectors(length(columns), vector, 1) if columns else [0]
            for column in lanes:
                fused.bind(columns, column)
                start = fused.number(ir.identity_of(op, wide), wide)
                total = fused.fn.variable(start.spread(builder.lanes if columns else 1))
                with builder.loop(anchor.shape[axis]) as step:
                    fused.bind([loops[axis]], step)
                    term = fused.element(anchor.inputs[0], loops).to(wide)
                    total.set(scalars.operation(op, total.get(), term))
                    fused.provide(anchor, total.get().to(dtype))
                    fused.store([anchor])
        return ParallelWork(dims.product(counts), 4 * dims.product(counts) * anchor.shape[axis])
