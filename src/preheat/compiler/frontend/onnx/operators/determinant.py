"""Det, by Gaussian elimination with partial pivoting: one loop iteration for each column."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check_rank,
)
from preheat.compiler.frontend.onnx.operators.reductions import arg_max
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Value
from preheat.dims import Dim


@lowers("Det")
def determinant(context: Context, x: Value) -> Value:
    check_rank(x, 2)
    order = context.unify(x.shape[-2], x.shape[-1], "its matrices have {} rows and {} columns")
    batch, last = x.shape[:-2], x.rank - 1
    x = context.broadcast_to(x, (*batch, order, order))

    def iteration(step: Dim, state: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        matrix, product = state
        rows, done = ir.positions((order, 1), 0), ir.sizes([step], [])
        sizes = ir.where(rows < done, -1, abs(ir.narrow(matrix, last, step, 1)))
        best = arg_max(context, sizes, axis=-2)
        shape = (*batch, 1, order)
        coordinates = [ir.positions(shape, axis) for axis in range(x.rank)]
        coordinates[-2] = ir.broadcast(best, shape)
        pivot_row = ir.gather(matrix, coordinates, str(context.origin))
        pivot = ir.narrow(pivot_row, last, step, 1)
        swapped = ir.where(rows.equals(best), ir.narrow(matrix, last - 1, step, 1), matrix)
        factors = ir.where(pivot.equals(0), 0, ir.narrow(swapped, last, step, 1) / pivot)
        signed = ir.reshape(ir.where(best.equals(done), pivot, -pivot), batch)
        return (swapped - factors * pivot_row, product * signed), ()

    start = x.widened(), ir.full(batch, 1, x.dtype.arithmetic)
    if not context.assume(dims.at_least(order, 1)):
        return start[1].cast(x.dtype)
    return context.loop(order, start, iteration)[0][1].cast(x.dtype)
