"""Gathers and scatters, embeddings among them."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.aten.graph import TensorType
from preheat.compiler.frontend.aten.operators.operands import axis_of, broadcast_to
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType

_PAST_ANY_END = 2**62


def without_wraparound(indices: Value) -> Value:
    """Make a negative index out of range, since the primitives would count it from the end."""
    indices = indices.cast(DType.INT64)
    return ir.where(indices < 0, _PAST_ANY_END, indices)


@lowers("embedding")
def embedding(table: Value, indices: Value, *_for_the_gradient: object) -> Value:
    require(0 not in table.shape)
    return ir.take(table, without_wraparound(indices), 0, "embedding")


@lowers("embedding_dense_backward", races=True)
def embedding_backward(
    out: TensorType, grad: Value, indices: Value, _rows: Dim, padding: Dim, by_frequency: bool
) -> Value:
    require(not by_frequency and 0 not in out.shape and grad.shape[:-1] == indices.shape)
    rows = ir.broadcast(indices.cast(DType.INT64), grad.shape, range(indices.rank))
    grad = grad.widened()
    if padding != -1:
        grad = ir.where(rows.equals(broadcast_to(padding, (), rows.dtype)), 0, grad)
    table = ir.full(out.shape, 0, grad.dtype)
    columns = ir.positions(grad.shape, grad.rank - 1)
    return ir.scatter(table, grad, [rows, columns], Op.ADD, "embedding")


@lowers("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    require(0 not in x.shape)
    return ir.take(x, without_wraparound(indices), axis_of(x, dim), "index_select")


@lowers("gather")
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    return ir.gather(x, _coordinates(x, dim, indices), "gather")


@lowers("scatter_add", races=True)
def scatter_add(x: Value, dim: int, indices: Value, updates: Value) -> Value:
    require(updates.shape == indices.shape and x.dtype.is_float)
    coordinates = _coordinates(x, dim, indices)
    return ir.scatter(x.widened(), updates.widened(), coordinates, Op.ADD, "scatter_add")


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    """Advanced indexing on adjacent axes, which the indices' broadcast shape replaces."""
    chosen = {axis: along for axis, along in enumerate(indices) if along is not None}
    first, stop = min(chosen), max(chosen) + 1
    require(len(chosen) == stop - first and 0 not in x.shape)
    require(all(along.dtype in (DType.INT32, DType.INT64) for along in chosen.values()))
    end = len(out.shape) - (x.rank - stop)
    common = (broadcast_to(along, out.shape[first:end], DType.INT64) for along in chosen.values())
    picked = [ir.broadcast(along, out.shape, range(first, end)) for along in common]
    passed = [ir.iota(out.shape, position) for position in ir.axes(out.shape)]
    return ir.gather(x, [*passed[:first], *picked, *passed[end:]], "index")


def _coordinates(x: Value, dim: int, indices: Value) -> list[Value]:
    axis = axis_of(x, dim)
    require(indices.rank == x.rank and not any(dims.proves_at_least(0, n) for n in x.shape))
    return [
        without_wraparound(indices) if a == axis else ir.positions(indices.shape, a)
        for a in range(x.rank)
    ]
