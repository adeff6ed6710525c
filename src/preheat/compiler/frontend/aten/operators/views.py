"""Views, and other operators that only move elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.aten.graph import TensorType
from preheat.compiler.frontend.aten.operators.operands import axis_of, broadcast_to, from_start
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import Scalar


@lowers("alias", "detach", is_view=True)
@lowers("lift_fresh_copy")
def same(x: Value) -> Value:
    return x


@lowers("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", is_view=True)
def reshape(out: TensorType, x: Value, *_how: object) -> Value:
    return ir.reshape(x, out.shape)


@lowers("expand", is_view=True)
def expand(out: TensorType, x: Value, _shape: object, *, implicit: bool = False) -> Value:
    return broadcast_to(x, out.shape, out.dtype)


@lowers("permute", is_view=True)
def permute(x: Value, order: Sequence[int]) -> Value:
    return ir.transpose(x, [axis_of(x, dim) for dim in order])


@lowers("t", "transpose.int", is_view=True)
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return ir.transpose(x, [swapped.get(axis, axis) for axis in range(x.rank)])


@lowers("select.int", is_view=True)
def select(x: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    return ir.select(x, axis, from_start(index, x.shape[axis]))


@lowers("slice.Tensor", is_view=True)
def narrow(
    out: TensorType, x: Value, dim: int = 0, start: Dim | None = 0, _end: object = 0, step: Dim = 1
) -> Value:
    axis = axis_of(x, dim)
    require(isinstance(step, int))
    assert isinstance(step, int)
    return ir.narrow(x, axis, _clamped(start, x.shape[axis]), out.shape[axis], step)


@lowers("split_with_sizes", "unsafe_split_with_sizes", is_view=True)
def split(x: Value, lengths: Sequence[Dim], dim: int = 0) -> list[Value]:
    axis = axis_of(x, dim)
    return [ir.narrow(x, axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)]


@lowers("split.Tensor", "unsafe_split.Tensor", is_view=True)
def split_evenly(x: Value, length: Dim, dim: int = 0) -> list[Value]:
    whole = x.shape[axis_of(x, dim)]
    count = dims.ceildiv(whole, length)
    require(isinstance(count, int) and count)
    assert isinstance(count, int)
    return split(x, [*[length] * (count - 1), whole - length * (count - 1)], dim)


@lowers("unbind.int", is_view=True)
def unbind(x: Value, dim: int = 0) -> list[Value]:
    axis = axis_of(x, dim)
    require(isinstance(count := x.shape[axis], int))
    assert isinstance(count, int)
    return [ir.select(x, axis, position) for position in range(count)]


@lowers("cat")
def concatenate(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    parts = [x.cast(out.dtype) for x in parts if x.shape != (0,)]
    require(parts)
    axis = axis_of(parts[0], dim)
    require(len({(x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) == 1)
    return ir.concat(parts, axis)


@lowers("stack")
def stack(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % len(out.shape)
    return concatenate(out, [ir.insert_axes(x, [axis]) for x in parts], axis)


@lowers("repeat")
def repeat(out: TensorType, x: Value, _times: object) -> Value:
    position = ir.axes(out.shape)[len(out.shape) - x.rank :]
    return ir.view(x, out.shape, [*map(dims.mod, position, x.shape)])


@lowers("flip")
def flip(x: Value, chosen: Sequence[int]) -> Value:
    return functools.reduce(ir.flip, [axis_of(x, dim) for dim in chosen], x)


@lowers("constant_pad_nd")
def pad(x: Value, widths: Sequence[Dim], fill: Scalar = 0) -> Value:
    """The widths start with the last axis."""
    require(isinstance(fill, int | float))
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    rounded = ir.uniform(broadcast_to(fill, (), x.dtype))
    return ir.pad(x, pairs[::-1], 0 if rounded is None else rounded)


@lowers("slice_backward")
def slice_backward(
    out: TensorType, grad: Value, _shape: object, dim: int, start: Dim, _end: object, step: Dim
) -> Value:
    axis = axis_of(grad, dim)
    require(step == 1)
    before = _clamped(start, out.shape[axis])
    after = out.shape[axis] - before - grad.shape[axis]
    return ir.pad(grad, [(before, after), *[(0, 0)] * (grad.rank - axis - 1)])


@lowers("select_backward")
def select_backward(out: TensorType, grad: Value, shape: object, dim: int, index: Dim) -> Value:
    axis = dim % len(out.shape)
    start = from_start(index, out.shape[axis])
    return slice_backward(out, ir.insert_axes(grad, [axis]), shape, axis, start, None, 1)


@lowers("slice_scatter")
def slice_scatter(
    out: TensorType,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Dim | None = 0,
    _end: object = 0,
    step: Dim = 1,
) -> Value:
    axis = axis_of(x, dim)
    require(step == 1)
    before = _clamped(start, x.shape[axis])
    end = before + part.shape[axis]
    parts = [ir.narrow(x, axis, 0, before), part, ir.narrow(x, axis, end, x.shape[axis] - end)]
    return concatenate(out, parts, axis)


@lowers("select_scatter")
def select_scatter(out: TensorType, x: Value, part: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(x, dim)
    start = from_start(index, x.shape[axis])
    return slice_scatter(out, x, ir.insert_axes(part, [axis]), axis, start)


@lowers("tril")
def lower_triangle(x: Value, diagonal: Dim = 0) -> Value:
    *_, row, column = ir.axes(x.shape)
    return ir.where(ir.iota(x.shape, column - row - diagonal) <= 0, x, 0)


@lowers("triu")
def upper_triangle(x: Value, diagonal: Dim = 0) -> Value:
    *_, row, column = ir.axes(x.shape)
    return ir.where(ir.iota(x.shape, column - row - diagonal) >= 0, x, 0)


def _clamped(start: Dim | None, length: Dim) -> Dim:
    return dims.minimum(dims.maximum(from_start(start or 0, length), 0), length)
