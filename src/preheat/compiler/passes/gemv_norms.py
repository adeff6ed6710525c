"""Fuses an RMSNorm into the GEMVs that read it, on a GPU.

Every block of a GEMV reads the whole row, and so can take its norm, which saves a launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.passes import simplify
from preheat.dims import Dim, Shape
from preheat.dtypes import Array, DType

VECTOR_BYTES = 16
LEAST_K = 256
"""With a shorter one, a warp of a dense GEMV would do little but add up its lanes."""


@dataclass(frozen=True)
class RmsNormGemv(ir.QuantizedMatmul):
    """A quantised matmul of one row, with an RMSNorm of that row as its prologue.

    A fifth operand, shaped like the row, is the norm's gain.
    """

    epsilon: float

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        x, *weights, gain = operands
        return super().evaluate([_normalised(x, gain, self.epsilon), *weights], shape)

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        reads = super().reads(value, position)
        return [*reads, reads[0]]

    def sliceable_axes(self, value: Value) -> list[Mapping[int, int]]:
        return [*super().sliceable_axes(value), {}]


@dataclass(frozen=True)
class DenseRmsNormGemv(ir.Heavy):
    """`RmsNormGemv` with dense weights. Its operands are a row, a constant `[K, N]` and a gain."""

    epsilon: float

    takes_epilogue = True
    tile_operands = (0, 1)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        x, weights, gain = operands
        return np.asarray(_normalised(x, gain, self.epsilon) @ weights)

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        *row, n = position
        k = dims.index("inner", value.inputs[1].shape[0])
        return [(*row, k), (k, n), (*row, k)]

    def preferred_orders(self, value: Value) -> Mapping[int, Sequence[int]]:
        return {1: (1, 0)}

    def sibling_key(self, value: Value) -> Hashable:
        """A gated MLP's two projections read the same row."""
        x, _, gain = value.inputs
        return self, x, gain, value.shape

    def weight_reuse(self, value: Value) -> Dim:
        return 1


def gains_of(matmul: Value) -> tuple[Value, ...]:
    """The gain of a fused RMSNorm, if there is one."""
    return matmul.inputs[-1:] if isinstance(matmul.op, RmsNormGemv | DenseRmsNormGemv) else ()


def fuse_norms_into_gemvs(graph: Graph) -> Graph:
    narrowed = cache(_narrowed)  # Siblings must be given the same value.
    found = {value: _with_norm(graph, value, narrowed) for value in graph.values}
    return simplify.replace(graph, {old: new for old, new in found.items() if new})


def _with_norm(
    graph: Graph, matmul: Value, narrowed: Callable[[Value, DType], Value]
) -> Value | None:
    is_gemv = type(op := matmul.op) is ir.QuantizedMatmul or _is_dense_gemv(graph, matmul)
    if not is_gemv or dims.product(matmul.shape[:-1]) != 1:
        return None
    row, *weights = matmul.inputs
    if (norm := _as_rms_norm(row)) is None or norm.x.dtype is not matmul.dtype:
        return None
    if not isinstance(norm.gain.op, ir.Constant):
        return None  # Under PDL, the kernel reads it before those ahead have ended.
    fused: ir.Heavy = DenseRmsNormGemv(norm.epsilon)
    if isinstance(op, ir.QuantizedMatmul):
        fused = RmsNormGemv(op.bits, op.may_round, norm.epsilon)
    return replace(matmul, op=fused, inputs=(norm.x, *weights, narrowed(norm.gain, norm.x.dtype)))


def _is_dense_gemv(graph: Graph, matmul: Value) -> bool:
    """Whether it suits `Gemv`. Only matmuls may read its row, or the norm's kernel would stay."""
    if type(matmul.op) is not ir.Matmul:
        return False
    row, weights = matmul.inputs
    if not (isinstance(weights.op, ir.Constant) and weights.rank == 2 and weights.dtype.is_half):
        return False
    k = dims.evaluate(weights.shape[0], {})
    is_in_vectors = k >= LEAST_K and k * weights.dtype.itemsize % VECTOR_BYTES == 0
    return is_in_vectors and all(type(x.op) is ir.Matmul for x in graph.users[row])


class _RmsNorm(NamedTuple):
    x: Value
    gain: Value
    epsilon: float


def _as_rms_norm(result: Value) -> _RmsNorm | None:
    if not (scaled := _uncast(result)).applies(Op.MUL):
        return None
    unit, gain = scaled.inputs
    if not unit.applies(Op.MUL):
        return None
    wide, inverse = unit.inputs
    epsilon = _epsilon(_source(inverse), wide)
    if epsilon is None or wide.dtype is not DType.FLOAT32:
        return None
    return _RmsNorm(_uncast(wide), gain, epsilon)


def _normalised(x: Array, gain: Array, epsilon: float) -> Array:
    return np.asarray(x * gain / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon))


def _narrowed(constant: Value, dtype: DType) -> Value:
    """The constant in `dtype`, if that loses nothing."""
    narrow = ir.constant(ir.data_of(constant), dtype)
    return narrow if np.array_equal(ir.data_of(narrow), ir.data_of(constant)) else constant


def _epsilon(inverse: Value, x: Value) -> float | None:
    """The epsilon, if it is finite and `inverse` is `rsqrt(mean(x * x) + epsilon)`."""
    if not inverse.applies(Op.RSQRT) or not (shifted := inverse.inputs[0]).applies(Op.ADD):
        return None
    mean, epsilon = shifted.inputs[0], ir.uniform(shifted.inputs[1])
    if epsilon is None or not math.isfinite(epsilon) or not mean.applies(Op.MUL):
        return None
    total, share = mean.inputs[0], ir.uniform(mean.inputs[1])
    if total.op != ir.Reduce(Op.ADD, (x.rank - 1,)) or share is None:
        return None
    (squares,) = total.inputs
    is_mean = abs(share * dims.evaluate(x.shape[-1], {}) - 1) < 1e-6
    return (
        float(epsilon) if is_mean and squares.applies(Op.MUL) and squares.inputs == (x, x) else None
    )


def _uncast(value: Value) -> Value:
    return value.inputs[0] if value.applies(Op.CAST) else value


def _source(value: Value) -> Value:
    return value.inputs[0] if isinstance(value.op, ir.Reindex) and not value.op.valid else value
