"""A matmul whose N is too small to fill a vector: dot products, with vectors along K."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from preheat import dims
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.gemm import FloatPanels
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.template import ParallelWork
from preheat.compiler.ir import Op
from preheat.dims import Dim
from preheat.dtypes import DType


def pays(matmul: MatmulProblem, lanes: int) -> bool:
    """Whether this beats the packed GEMM, by a rough count of cycles with the horizontal sums."""
    if not matmul.has_constant_weights or matmul.runs.stride != 1:
        return False
    depth, columns = (dims.evaluate(size, {}) for size in (matmul.k, matmul.n))
    vectors = math.ceil(matmul.runs.length / lanes) * dims.evaluate(matmul.run_count, {})
    return bool(0 < columns <= lanes and columns * (0.6 * vectors + 3) < 0.7 * depth)


@dataclass(frozen=True)
class DotProducts:
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"dot products, {self.rows} rows by {self.columns} columns at once"

    def write(self, matmul: MatmulProblem, fused: LlvmFused) -> ParallelWork:
        builder = fused.builder
        totals = builder.scratch(self.rows * builder.lanes)
        counts = matmul.batch, dims.ceildiv(matmul.m, self.rows)
        with builder.tasks(*counts) as (group, tile):
            fused.bind(matmul.batch_loops, group)
            first = builder.formula(tile * self.rows)
            with builder.loop(dims.ceildiv(matmul.n, self.columns)) as part:
                columns = [
                    dims.minimum(part * self.columns + spare, matmul.n - 1)
                    for spare in range(self.columns)
                ]
                for (row, column), total in self._sum(matmul, fused, group, first, columns):
                    builder.address(totals, row * builder.lanes + column).store(total)
            with matmul.each_row(fused, first, self.rows) as line:
                matmul.finish_row(fused, totals + line * builder.lanes, panel=0, vectors=1)
        per_tile = self.rows * matmul.n * (dims.ceildiv(matmul.k, 2 * builder.lanes) + 8)
        return ParallelWork(dims.product(counts), dims.product(counts) * per_tile)

    def _sum(
        self,
        matmul: MatmulProblem,
        fused: LlvmFused,
        group: Dim,
        first: Val,
        columns: Sequence[Dim],
    ) -> list[tuple[tuple[int, Dim], Val]]:
        builder, run_length = fused.builder, matmul.runs.length
        packed = builder.pointer(FloatPanels(matmul.b, width=1), DType.FLOAT32)
        zero = fused.number(0, DType.FLOAT32).spread(builder.lanes)
        sums = {
            (row, column): fused.fn.variable(zero) for row in range(self.rows) for column in columns
        }
        with builder.loop(matmul.run_count) as run:
            start = run * run_length
            rows = matmul.a_rows(fused, first, self.rows, start)
            for k in builder.vectors(dims.minimum(matmul.k - start, run_length)):
                for (row, column), total in sums.items():
                    at = (group * matmul.n + column) * matmul.k + start + k
                    left, right = fused.read(rows[row], k), fused.read(packed, at)
                    total.set(left.intrinsic("fmuladd", right, total.get()))
        return [(cell, scalars.fold_lanes(Op.ADD, total.get())) for cell, total in sums.items()]
