"""Prefix sums and products. Each SIMD lane scans a line of its own, in order."""

from __future__ import annotations

from collections.abc import Iterable

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import (
    LlvmTemplate,
    ParallelWork,
    Tile,
    accesses,
    is_dense,
    length,
)
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.ir import Op
from preheat.compiler.ir.estimate import typical
from preheat.compiler.schedule.group import Read, leaves
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import CpuTarget
from preheat.runtime.memory import CACHE_LINE

_STEPS_AHEAD = 4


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
        registers = self.registers_along(columns)
        if self.target.has_mask_registers and is_dense(
            self.schedule, accesses(self.group), columns
        ):
            # A wider strip streams better, but there must be some left to share among threads.
            vectors = typical(length(columns)) // builder.lanes
            registers = 8 if vectors >= 32 else 4 if vectors >= 8 else registers
        counts = length(rows), dims.ceildiv(length(columns), builder.lanes * registers)
        with builder.widened(registers), builder.tasks(*counts) as (row, vector):
            fused.bind(rows, row)
            lanes: Iterable[Dim] = builder.vectors(length(columns), vector, 1) if columns else [0]
            for column in lanes:
                fused.bind(columns, column)
                start = fused.number(ir.identity_of(op, wide), wide)
                total = fused.fn.variable(start.spread(builder.lanes if columns else 1))
                with builder.loop(anchor.shape[axis]) as step:
                    if columns:
                        fused.bind([loops[axis]], step + _STEPS_AHEAD)
                        self._prefetch(fused)
                    fused.bind([loops[axis]], step)
                    term = fused.element(anchor.inputs[0], loops).to(wide)
                    total.set(scalars.operation(op, total.get(), term))
                    fused.provide(anchor, total.get().to(dtype))
                    fused.store([anchor])
        tasks = dims.product(counts)
        return ParallelWork(tasks, 4 * registers * tasks * anchor.shape[axis])

    def _prefetch(self, fused: LlvmFused) -> None:
        """Fetch the bound vector of each operand. Hardware does not foresee a long stride."""
        builder, group = fused.builder, self.group
        # `group.reads` places the operand anywhere on the scanned axis, not at this step.
        terms = leaves([Read(group.anchor.inputs[0], group.loops)], {x for x, _ in group.reads})
        for access in filter(group.is_inside, dict.fromkeys([*terms, *accesses(group)])):
            offset = fused.bound(self.schedule.layout.offset(*access))
            for lane in range(0, builder.lanes, CACHE_LINE // access.value.dtype.itemsize):
                place = dims.substitute(offset, {builder.lane: lane})
                builder.address(fused.buffer(access.value), place).prefetch(cache_level=1)
