"""Reading and writing at positions that come from data."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.aten.operators.operands import axis_of, spread
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import TensorType

_PAST_ANY_END = 2**62


def unwrapped(picks: Value) -> Value:
    """The primitives count a negative position from the end. This makes it a fault."""
    picks = picks.cast(DType.INT64)
    return ir.where(picks < 0, _PAST_ANY_END, picks)


@lowers("embedding")
def embedding(table: Value, picks: Value, *_for_the_gradient: object) -> Value:
    require(0 not in table.shape)
    return ir.take(table, unwrapped(picks), 0, "embedding")


@lowers("embedding_dense_backward", races=True)
def embedding_backward(
    out: TensorType, grad: Value, picks: Value, _rows: Dim, padding: Dim, by_frequency: bool
) -> Value:
    require(not by_frequency and 0 not in out.shape and grad.shape[:-1] == picks.shape)
    rows = ir.broadcast(picks.cast(DType.INT64), grad.shape, range(picks.rank))
    grad = grad.widened()
    if padding != -1:
        grad = ir.where(rows.equals(spread(padding, (), rows.dtype)), 0, grad)
    table = ir.full(out.shape, 0, grad.dtype)
    columns = ir.positions(grad.shape, grad.rank - 1)
    return ir.scatter(table, grad, [rows, columns], Op.ADD, "embedding")


@lowers("index_select")
def index_select(x: Value, dim: int, picks: Value) -> Value:
    require(0 not in x.shape)
    return ir.take(x, unwrapped(picks), axis_of(x, dim), "index_select")


@lowers("gather")
def gather(x: Value, dim: int, picks: Value, *, sparse_grad: bool = False) -> Value:
    return ir.gather(x, _coordinates(x, dim, picks), "gather")


@lowers("scatter_add", races=True)
def scatter_add(x: Value, dim: int, picks: Value, updates: Value) -> Value:
    require(updates.shape == picks.shape and x.dtype.is_float)
    coordinates = _coordinates(x, dim, picks)
    return ir.scatter(x.widened(), updates.widened(), coordinates, Op.ADD, "scatter_add")


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(out: TensorType, x: Value, picks: Sequence[Value | None]) -> Value:
    """With integer tensors on neighbouring axes, whose place their common shape takes."""
    chosen = {axis: along for axis, along in enumerate(picks) if along is not None}
    first, stop = min(chosen), max(chosen) + 1
    require(len(chosen) == stop - first and 0 not in x.shape)
    require(all(along.dtype in (DType.INT32, DType.INT64) for along in chosen.values()))
    end = len(out.shape) - (x.rank - stop)
    common = (spread(along, out.shape[first:end], DType.INT64) for along in chosen.values())
    picked = [ir.broadcast(along, out.shape, range(first, end)) for along in common]
    passed = [ir.iota(out.shape, position) for position in ir.axes(out.shape)]
    return ir.gather(x, [*passed[:first], *picked, *passed[end:]], "index")


def _coordinates(x: Value, dim: int, picks: Value) -> list[Value]:
    axis = axis_of(x, dim)
    require(picks.rank == x.rank and not any(dims.proves_at_least(0, n) for n in x.shape))
    return [unwrapped(picks) if a == axis else ir.positions(picks.shape, a) for a in range(x.rank)]
