"""Weights of a few bits, as the GPU's kernels read them. One arrangement serves every size.

A column is cut into *runs* of up to 16 bytes, which share a scale. A run is a few 16-bit words,
and its codes are dealt out to them in turn. So one shift and one mask of all its words give a
*plane* of neighbouring weights, two to a register, which is how tensor cores want them.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np

from preheat.compiler import ir
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.source import Source
from preheat.compiler.ir import Value
from preheat.dtypes import Array, DType
from preheat.reference.blocks import BlockWeights, unpack

TILE_MULTIPLE = 128
"""Columns and depth are padded to a multiple of this, with scales of zero."""
_COLUMNS_AT_ONCE = 128


@dataclass(frozen=True)
class Arranged:
    weights: BlockWeights

    @classmethod
    def of(cls, product: Value) -> Arranged:
        assert isinstance(product.op, ir.BlockMatmul)
        return cls(product.op.weights)

    @property
    def planes(self) -> int:
        return 16 // self.weights.bits

    @property
    def run(self) -> int:
        return min(self.weights.block_size, 8 * self.planes)

    @property
    def run_words(self) -> int:
        return self.run // self.planes

    @property
    def depth(self) -> int:
        return self.weights.depth + -self.weights.depth % TILE_MULTIPLE

    @property
    def columns(self) -> int:
        return self.weights.columns + -self.weights.columns % TILE_MULTIPLE

    @property
    def has_whole_zeros(self) -> bool:
        return self.weights.zeros is None or self.weights.zeros.dtype == np.uint8

    def pointers(self, source: Source) -> tuple[str, str, str | None]:
        """To the words, by column, and to the scales and any zero points, by block."""
        real = scalars.element_type(DType.of(self.weights.scales))
        words, scales = source.pointer(self, "u16"), source.pointer(_ByBlock(self, "scales"), real)
        if self.weights.zeros is None:
            return words, scales, None
        return words, scales, source.pointer(_ByBlock(self, "zeros"), real)

    def pack(self) -> Array:
        weights = self.weights
        words = np.zeros((self.columns, self.depth // self.planes), np.uint16)
        # A table spreads each piece of a plane over as many words as it has codes.
        piece_bits = min(self.run_words * weights.bits, 4 * weights.bits, 16)
        table, pieces = (
            _spread(piece_bits, weights.bits),
            self.run_words * weights.bits // piece_bits,
        )

        def deal(start: int) -> None:
            some = np.ascontiguousarray(weights.packed[start : start + _COLUMNS_AT_ONCE])
            cut = unpack(some, piece_bits) if piece_bits < 8 else some.view(f"u{piece_bits // 8}")
            spread = table.take(cut.reshape(-1, self.planes, pieces).T)
            for plane in range(1, self.planes):
                spread[:, 0] |= spread[:, plane] << plane * weights.bits
            dealt = np.stack(list(spread[:, 0]), -1).view(np.uint16).reshape(len(some), -1)
            words[start : start + len(some), : dealt.shape[1]] = dealt

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(deal, range(0, weights.columns, _COLUMNS_AT_ONCE)))
        return words


@cache
def _spread(piece_bits: int, bits: int) -> Array:
    """For every piece, its codes in 16 bits each, as one integer."""
    codes = np.arange(1 << piece_bits)[:, None] >> np.arange(0, piece_bits, bits) & (1 << bits) - 1
    return np.asarray(codes.astype(np.uint16).view(f"u{2 * codes.shape[1]}").ravel())


@dataclass(frozen=True)
class _ByBlock:
    arranged: Arranged
    field: str

    def pack(self) -> Array:
        weights = self.arranged.weights
        shape = self.arranged.depth // weights.block_size, self.arranged.columns
        table = np.zeros(shape, weights.scales.dtype)
        table[: weights.blocks, : weights.columns] = getattr(weights, self.field).T
        return table
