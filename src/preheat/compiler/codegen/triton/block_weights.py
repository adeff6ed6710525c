"""Weights of a few bits, as the GPU's kernels read them. One arrangement serves every size.

A column is cut into *runs* of up to 16 bytes, which share a scale. A run is a few 16-bit words,
and its codes are dealt out to them in turn. So one shift and one mask of all its words give a
*plane* of neighbouring weights, two to a register, which is how tensor cores want them.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from preheat.compiler import ir
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.source import Source
from preheat.compiler.ir import Value
from preheat.dtypes import Array, DType
from preheat.reference.blocks import BlockWeights, unpack

TILE_MULTIPLE = 128
"""Columns and depth are padded to a multiple of this, with scales of zero."""
_COLUMNS_AT_ONCE = 64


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
        words = np.zeros((self.columns, self.depth // self.run, self.run_words), np.uint16)

        def deal(start: int) -> None:
            codes = unpack(weights.packed[start : start + _COLUMNS_AT_ONCE], weights.bits)
            planes = codes.reshape(len(codes), -1, self.planes, self.run_words)
            dealt = words[start : start + len(codes), : planes.shape[1]]
            for plane in range(self.planes):
                dealt |= planes[:, :, plane].astype(np.uint16) << plane * weights.bits

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(deal, range(0, weights.columns, _COLUMNS_AT_ONCE)))
        return words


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
