"""Reductions and prefix sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from preheat.compiler import ir
from preheat.compiler.frontend.aten.graph import TensorType
from preheat.compiler.frontend.aten.operators.operands import axes_of, axis_of, mean_over, sum_over
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType

Reduction = Callable[[Value, Sequence[int]], Value]


def _reduce(
    formula: Reduction,
    out: TensorType,
    x: Value,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: object = None,
) -> Value:
    require(out.dtype is not DType.UINT8)  # `any` and `all` treat uint8 as Boolean.
    return ir.reshape(formula(x.cast(out.dtype).widened(), axes_of(x, dim)), out.shape)


def _extreme(op: Op, x: Value, axes: Sequence[int]) -> Value:
    """Booleans are compared as numbers."""
    x = x.cast(DType.INT32) if x.dtype is DType.BOOL else x
    require(0 not in x.shape)
    return ir.reduce(op, x, axes) if axes else x


def _sum(x: Value, axes: Sequence[int]) -> Value:
    require(x.dtype is not DType.BOOL)
    return sum_over(x, axes)


_FORMULAS: dict[tuple[str, ...], Reduction] = {
    ("sum", "sum.dim_IntList"): _sum,
    ("mean", "mean.dim"): mean_over,
    ("amax", "max", "any", "any.dim"): functools.partial(_extreme, Op.MAX),
    ("amin", "min", "all", "all.dim"): functools.partial(_extreme, Op.MIN),
}
for _operators, _formula in _FORMULAS.items():
    lowers(*_operators)(functools.partial(_reduce, _formula))


@lowers("cumsum")
def cumsum(out: TensorType, x: Value, dim: int, *, dtype: object = None) -> Value:
    require(out.dtype is not DType.BOOL)
    return ir.scan(Op.ADD, x.cast(out.dtype).widened(), axis_of(x, dim))
