"""Weights of a few bits each, in blocks that share a scale."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from preheat import dims
from preheat.compiler.ir.heavy import Heavy, same_axes
from preheat.compiler.ir.value import Value
from preheat.dims import Dim, Shape
from preheat.dtypes import Array


def unpack(packed: Array, bits: int) -> Array:
    """The codes in the bytes of the last axis, low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (1 << bits) - 1).reshape(*packed.shape[:-1], -1)


def pack(codes: Array, bits: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    in_bytes = codes.reshape(*codes.shape[:-1], -1, len(shifts)) << shifts
    return np.asarray(np.bitwise_or.reduce(in_bytes, -1))


@dataclass(frozen=True, eq=False, repr=False)
class BlockWeights:
    """A weight is `(code - zero) * scale`. Each array is by column and then by block."""

    packed: Array
    """The bytes of each block."""
    scales: Array
    zeros: Array | None
    """Whole numbers in uint8, or any in the type of the scales. With none, all are `middle`."""
    bits: int

    @property
    def columns(self) -> int:
        return len(self.packed)

    @property
    def blocks(self) -> int:
        return int(self.packed.shape[1])

    @property
    def block_size(self) -> int:
        return int(self.packed.shape[2]) * 8 // self.bits

    @property
    def depth(self) -> int:
        return self.blocks * self.block_size

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def mapped(self, cut: Callable[[Array], Array]) -> BlockWeights:
        """With some of the columns or blocks, which `cut` takes from each array."""
        zeros = None if self.zeros is None else cut(self.zeros)
        return BlockWeights(cut(self.packed), cut(self.scales), zeros, self.bits)

    def dense(self) -> Array:
        """`[depth, columns]` in float32."""
        zeros = self.middle if self.zeros is None else self.zeros[..., None].astype(np.float32)
        steps = unpack(self.packed, self.bits).astype(np.float32) - zeros
        weights: Array = steps * self.scales[..., None].astype(np.float32)
        return weights.reshape(self.columns, self.depth).T

    def __repr__(self) -> str:
        zeros = "" if self.zeros is None else f" with {self.zeros.dtype} zero points"
        return f"{self.bits} bits in blocks of {self.block_size}{zeros}"


@dataclass(frozen=True)
class QuantizedMatmul(Heavy):
    """`[*rows, K]` times quantised weights gives `[*rows, N]`."""

    weights: BlockWeights
    may_round: bool
    """Whether the operand may be rounded to int8, with a scale for each short run of it."""
    epsilon: float | None = None
    """With one, each row is first divided by its root mean square and multiplied by a gain, which
    is a second operand of the same shape."""

    takes_epilogue = True
    tile_operands = (0,)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        a = operands[0]
        if self.epsilon is not None:
            a = a * operands[1] / np.sqrt(np.square(a).mean(-1, keepdims=True) + self.epsilon)
        return np.asarray(a @ self.weights.dense())

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        return [(*position[:-1], dims.index("inner", self.weights.depth))] * len(value.inputs)

    def sliceable_axes(self, value: Value) -> list[Mapping[int, int]]:
        return [same_axes(range(value.rank - 1))] * len(value.inputs)

    def sibling_key(self, value: Value) -> Hashable:
        return value.inputs, value.shape, repr(self.weights), self.may_round, self.epsilon

    def weight_reuse(self, value: Value) -> Dim:
        return dims.product(value.shape[:-1])


def quantized_matmul(a: Value, weights: BlockWeights, *, may_round: bool) -> Value:
    assert (a.shape[-1], a.dtype.numpy) == (weights.depth, weights.scales.dtype)
    return Value(
        QuantizedMatmul(weights, may_round), (a,), a.dtype, (*a.shape[:-1], weights.columns)
    )
