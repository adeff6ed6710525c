"""Matmul and convolution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from preheat import dims
from preheat.compiler.ir.heavy import Heavy, same_axes, tile_source
from preheat.compiler.ir.primitives import Constant
from preheat.compiler.ir.value import Value
from preheat.compiler.ir.views import window_count
from preheat.dims import Dim, Shape
from preheat.dtypes import FLOAT8, Array, DType


@dataclass(frozen=True)
class Matmul(Heavy):
    """A batched GEMM: `[*groups, *rows, K]` times `[*groups, K, N]` gives `[*groups, *rows, N]`.

    Operands of 8 bits, signed or not in any mixture, give exact sums in int32. FP8 operands,
    of either encoding, give float32. A pass may ask for float32 from half-precision operands too,
    and on a CPU may leave only the weights in half precision.
    """

    fast_accumulation: bool = field(default=False, repr=False)
    """Whether FP8 tensor cores may keep the whole sum, though they hold only about 14 bits."""

    takes_epilogue = True
    merges_neighbors = True
    only_multiplies = True
    is_row_wise = True
    tile_operands = (0, 1)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        a, b = map(_as_accumulator, operands)
        groups = b.shape[:-2]
        m = int(np.prod(a.shape[len(groups) : -1]))
        return np.asarray(a.reshape(*groups, m, a.shape[-1]) @ b).reshape(shape)

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        a, b = value.inputs
        k = dims.index("inner", a.shape[-1])
        return [(*position[:-1], k), (*position[: b.rank - 2], k, position[-1])]

    def sliceable_axes(self, value: Value) -> list[Mapping[int, int]]:
        n, groups = value.rank - 1, value.inputs[1].rank - 2
        return [same_axes(range(n)), same_axes(range(groups)) | {groups + 1: n}]

    def preferred_orders(self, value: Value) -> Mapping[int, Sequence[int]]:
        """Tensor cores want both operands K-major."""
        a, b = value.inputs
        return {0: range(a.rank), 1: (*range(b.rank - 2), b.rank - 1, b.rank - 2)}

    def main_loop_length(self, value: Value) -> Dim:
        return value.inputs[0].shape[-1]

    def weight_reuse(self, value: Value) -> Dim | None:
        a, b = value.inputs
        has_weights = isinstance(tile_source(b).op, Constant)
        return dims.product(a.shape[b.rank - 2 : -1]) if has_weights else None


@dataclass(frozen=True)
class Conv(Heavy):
    """Unpadded cross-correlation of `[N, C, *size]` with `[M, C / groups, *window]`.

    Padding is a view of the input. Operands of 8 bits give exact sums in int32. It has no
    template: `passes.decompose` turns it into a matmul or a sum.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        x, weights = map(_as_accumulator, operands)
        (batch, filters, *size), (_, channels, *window) = shape, weights.shape
        groups, pixels = self.groups, int(np.prod(size))
        by_group = weights.reshape(groups, filters // groups, channels, *window)
        total = np.zeros((batch, groups, filters // groups, pixels), x.dtype)
        for tap in np.ndindex(*window):
            picks: list[Any] = [
                slice(at * dilation, at * dilation + (n - 1) * stride + 1, stride)
                for at, dilation, n, stride in zip(
                    tap, self.dilations, size, self.strides, strict=True
                )
            ]
            patch = x[(..., *picks)].reshape(batch, groups, channels, pixels)
            factors = np.ascontiguousarray(by_group[(..., *tap)])
            total += factors * patch if channels == 1 else factors @ patch
        return total.reshape(shape)


def matmul(a: Value, b: Value, dtype: DType | None = None) -> Value:
    groups = b.shape[:-2]
    assert (a.shape[: len(groups)], a.shape[-1]) == (groups, b.shape[-2])
    return Value(Matmul(), (a, b), dtype or _result_type(a, b), (*a.shape[:-1], b.shape[-1]))


def _result_type(a: Value, b: Value) -> DType:
    if {a.dtype, b.dtype} <= {DType.INT8, DType.UINT8}:
        return DType.INT32
    if a.dtype in FLOAT8 and b.dtype in FLOAT8:
        return DType.FLOAT32
    assert a.dtype is b.dtype
    return a.dtype


def conv(
    x: Value, weights: Value, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Value:
    assert x.shape[1] == weights.shape[1] * groups
    geometry = zip(x.shape[2:], weights.shape[2:], strides, dilations, strict=True)
    shape = (x.shape[0], weights.shape[0], *(window_count(*along) for along in geometry))
    op = Conv(tuple(strides), tuple(dilations), groups)
    return Value(op, (x, weights), _result_type(x, weights), shape)


def _as_accumulator(x: Array) -> Array:
    if x.itemsize > 1:
        return x
    return x.astype(np.float32 if DType.of(x) in FLOAT8 else np.int32)
