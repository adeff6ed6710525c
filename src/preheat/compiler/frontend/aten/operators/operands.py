"""PyTorch's rules for axes, broadcasting and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.aten.registry import require
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim, Expr
from preheat.dtypes import DType, Scalar

Number: TypeAlias = Scalar | Expr
Operand: TypeAlias = Value | Number


def axis_of(x: Value, dim: Dim) -> int:
    require(isinstance(dim, int) and x.rank)
    assert isinstance(dim, int)
    return dim % x.rank


def axes_of(x: Value, chosen: int | Sequence[int] | None) -> list[int]:
    """The axes of a reduction, in order. Naming no axis means all of them."""
    chosen = [chosen] if isinstance(chosen, int) else chosen
    return sorted(axis_of(x, dim) for dim in chosen) if chosen and x.rank else list(range(x.rank))


def from_start(position: Dim, length: Dim) -> Dim:
    """A negative position counts from the end."""
    if dims.is_nonnegative(position):
        return position
    require(dims.proves_at_least(-1, position))
    return position + length


def broadcast_to(x: Operand, shape: Sequence[Dim], dtype: DType) -> Value:
    """`x` as a tensor of this shape and type. PyTorch guards that symbolic lengths agree."""
    if isinstance(x, Expr):
        x = ir.sizes([x], [])
    elif not isinstance(x, Value):
        require(isinstance(x, int | float))
        require(not dtype.is_integer or dtype.lowest <= x <= dtype.highest)
        x = ir.constant(x, dtype)
    require(x.rank <= len(shape))
    for given, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        require(given in (1, wanted) or (isinstance(given, Expr) and isinstance(wanted, Expr)))
    return ir.broadcast(x.cast(dtype), shape)


def sum_over(x: Value, axes: Sequence[int]) -> Value:
    return ir.reduce(Op.ADD, x, axes) if axes else x


def mean_over(x: Value, axes: Sequence[int]) -> Value:
    count = ir.sizes([dims.product(x.shape[axis] for axis in axes)], [])
    return sum_over(x, axes) * ir.apply(Op.RECIPROCAL, count.cast(x.dtype))
