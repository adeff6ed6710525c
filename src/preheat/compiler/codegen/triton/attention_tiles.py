"""The tiles of flash attention: the rule's choices, and the tuner's candidates."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, reachable
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.ir import Value
from preheat.plan import GpuTarget


def head_width(x: Value) -> int:
    return covering_width(x.shape[-1], 16, 256)


def widest_head_bytes(target: GpuTarget) -> int:
    """The smallest tile of the backward kernel keeps 16 rows of six operands in shared memory."""
    return 1 << (target.shared_bytes // (16 * 6) - 1).bit_length() - 1


@dataclass(frozen=True)
class TileRule:
    x: ir.AttentionOperands[Value]
    target: GpuTarget
    has_tensor_cores: bool
    tall: Tile
    """The tile for when there is work enough."""
    held: int = 1
    """How many times over shared memory has to hold a tile's rows."""

    def panels(self, operand: Value) -> list[int]:
        """The widths of the blocks that a head is loaded in: powers of two that cover it."""
        return [head_width(operand)]

    def size_classes(self) -> SizeClasses[Tile]:
        if not self.has_tensor_cores:
            return SizeClasses((self._fitted(Tile(16, 32, stages=2)),))
        if self.x.block_mask:
            # Training has work enough for tall tiles, and a second class would delay its start.
            return SizeClasses(self._ladder().choices[-1:])
        return self._ladder()

    def candidates(self) -> list[Tile]:
        heights, widths, depths = self._search_space()
        tiles = (
            self._fitted(Tile(rows, columns, warps=warps, stages=stages))
            for (rows, warps), columns, stages in itertools.product(heights, widths, depths)
            if rows <= covering_width(self.x.q.shape[-2], 16, 128)
        )
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    def _ladder(self) -> SizeClasses[Tile]:
        """Short tiles are for when tall ones would leave most of the device idle."""
        few, many = self._fitted(Tile(16, 128, stages=2)), self._fitted(self.tall)
        ladder = [(32 * self.target.processors, few), (math.inf, many)]
        return reachable(dims.product(self.x.q.shape[:-1]), ladder)

    def _search_space(self) -> tuple[list[tuple[int, int]], list[int], list[int]]:
        """Rows with their warps, columns, and pipeline stages."""
        stages = sorted({2, self.tall.stages})
        if self.has_tensor_cores:
            return [(16, 2), (16, 4), (32, 4), (64, 4), (128, 8)], [32, 64, 128], stages
        return [(16, 4), (32, 4), (32, 8)], [16, 32], stages

    def _fitted(self, tile: Tile) -> Tile:
        """Shrink `tile` until its operands fit in shared memory."""
        q, k, v, *_ = self.x
        key_width, value_width = head_width(k), head_width(v)
        tile = replace(tile, columns=covering_width(k.shape[-2], 16, tile.columns))
        captured = sum(x.dtype.itemsize for x in self.x.captured if ir.uniform(x) is None)
        while tile.columns > 16 or tile.rows > 16:
            streamed = (tile.stages + 1) * tile.columns * (key_width + value_width)
            held = self.held * tile.rows * (key_width + value_width + tile.columns)
            staged = tile.stages * tile.rows * tile.columns * captured
            if (streamed + held) * q.dtype.itemsize + staged <= self.target.shared_bytes:
                break
            if tile.columns >= tile.rows:
                tile = replace(tile, columns=tile.columns // 2)
            else:
                tile = replace(tile, rows=tile.rows // 2)
        # The widest float32 heads on the smallest cards, whose scalar matmuls take any height.
        least = 16 * (2 * key_width + value_width + 16) * q.dtype.itemsize
        return replace(tile, rows=8) if least > self.target.shared_bytes else tile


@dataclass(frozen=True)
class KVCacheTileRule(TileRule):
    """For a key range, where a few queries may meet any number of keys."""

    is_split: bool = False

    def panels(self, operand: Value) -> list[int]:
        """Two panels spare a head of 96 its padding."""
        depth = dims.evaluate(operand.shape[-1], {})
        whole = covering_width(depth, 16, 512)
        rest = covering_width(depth - whole // 2, 16, 512)
        return [whole // 2, rest] if whole // 2 + rest < whole else [whole]

    def _ladder(self) -> SizeClasses[Tile]:
        """With a whole cache to go through, a deeper pipeline pays."""
        few = Tile(16, 64, warps=2, stages=2) if self.is_split else Tile(16, 32, warps=2, stages=3)
        ladder = [(32, self._fitted(few)), (math.inf, self._fitted(self.tall))]
        return reachable(self.x.q.shape[-2], ladder)

    def _search_space(self) -> tuple[list[tuple[int, int]], list[int], list[int]]:
        if self.has_tensor_cores:
            return [(16, 2), (16, 4), (64, 4), (128, 8)], [32, 64, 128], [1, 2, 3]
        return [(16, 4), (32, 8)], [16, 32], [1, 2, 3]

    def _fitted(self, tile: Tile) -> Tile:
        """Fewer stages come first, and then fewer columns."""
        itemsize = self.x.q.dtype.itemsize if self.has_tensor_cores else 4
        key_width, value_width = (sum(self.panels(x)) for x in (self.x.k, self.x.v))
        captured = sum(ir.uniform(x) is None for x in self.x.captured)
        while True:
            streamed = tile.stages * tile.columns * (key_width + value_width + captured * tile.rows)
            held = tile.rows * (key_width + tile.columns)
            if (streamed + held) * itemsize <= self.target.shared_bytes:
                return tile
            if tile.stages > 2:
                tile = replace(tile, stages=2)
            elif tile.columns > 16:
                tile = replace(tile, columns=tile.columns // 2)
            elif tile.rows > 16:
                tile = replace(tile, rows=tile.rows // 2)
            else:
                return replace(tile, stages=1, rows=16 if self.has_tensor_cores else 8)
