"""A product with too few columns to fill a vector: vectors run along the depth instead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from preheat import dims
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.packing import Panels
from preheat.compiler.codegen.llvm.template import Work
from preheat.compiler.ir import Op
from preheat.dims import Dim
from preheat.dtypes import DType


def pays(product: MatmulProblem, lanes: int) -> bool:
    """By a rough count of cycles for each row, of which a sum across lanes takes a few."""
    if not product.has_constant_weights or product.runs.stride != 1:
        return False
    depth, columns = (dims.evaluate(size, {}) for size in (product.depth, product.columns))
    vectors = math.ceil(product.runs.length / lanes) * dims.evaluate(product.run_count, {})
    return bool(0 < columns <= lanes and columns * (0.6 * vectors + 3) < 0.7 * depth)


@dataclass(frozen=True)
class ByDots:
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"dot products, {self.rows} rows by {self.columns} columns at once"

    def write(self, product: MatmulProblem, fused: LlvmFused) -> Work:
        frame = fused.frame
        totals = frame.scratch(self.rows * frame.lanes)
        counts = product.batch, dims.ceildiv(product.rows, self.rows)
        with frame.tasks(*counts) as (group, tile):
            fused.bind(product.batch_loops, group)
            first = frame.formula(tile * self.rows)
            with frame.loop(dims.ceildiv(product.columns, self.columns)) as part:
                columns = [
                    dims.minimum(part * self.columns + spare, product.columns - 1)
                    for spare in range(self.columns)
                ]
                for (row, column), total in self._sum(product, fused, group, first, columns):
                    frame.address(totals, row * frame.lanes + column).store(total)
            with product.each_row(fused, first, self.rows) as line:
                product.finish_row(fused, totals + line * frame.lanes, panel=0, vectors=1)
        per_tile = self.rows * product.columns * (dims.ceildiv(product.depth, 2 * frame.lanes) + 8)
        return Work(dims.product(counts), dims.product(counts) * per_tile)

    def _sum(
        self,
        product: MatmulProblem,
        fused: LlvmFused,
        group: Dim,
        first: Val,
        columns: Sequence[Dim],
    ) -> list[tuple[tuple[int, Dim], Val]]:
        frame, run_length = fused.frame, product.runs.length
        packed = frame.pointer(Panels(product.right, width=1), DType.FLOAT32)
        zero = fused.number(0, DType.FLOAT32).spread(frame.lanes)
        sums = {
            (row, column): fused.fn.variable(zero) for row in range(self.rows) for column in columns
        }
        with frame.loop(product.run_count) as run:
            start = run * run_length
            rows = product.left_rows(fused, first, self.rows, start)
            for k in frame.vectors(dims.minimum(product.depth - start, run_length)):
                for (row, column), total in sums.items():
                    at = (group * product.columns + column) * product.depth + start + k
                    left, right = fused.read(rows[row], k), fused.read(packed, at)
                    total.set(left.intrinsic("fmuladd", right, total.get()))
        return [(cell, scalars.fold_lanes(Op.ADD, total.get())) for cell, total in sums.items()]
