"""Products with weights of a few bits, which are unpacked in registers.

Tensor cores take only their left operand from registers. So the weights go on the left, and a
tile of the result is transposed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler.codegen.template import SizeClasses, covering_width, reachable
from preheat.compiler.codegen.triton import block_rows
from preheat.compiler.codegen.triton.block_weights import TILE_MULTIPLE, Arranged, plane_by_pairs
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import DType

_ORIGIN, _ORIGIN_BITS = 1024, 0x6400
"""The last place of this float16 is 1, so a code in its low bits needs no conversion."""


class BlockMatmul(TritonTemplate):
    """A tile of one row is for `block_rows`. A tile's columns are those of each twin."""

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def problem(self) -> str:
        weights, copies = self._layout.weights, "2 of " * (len(self.group.twins) - 1)
        shapes = (
            f"({self._rows} x {weights.depth}) by {copies}({weights.depth} x {weights.columns})"
        )
        return f"{'normalised ' * self._normalises}{shapes}, {weights}"

    @cached_property
    def _layout(self) -> Arranged:
        return Arranged.of(self.group.anchor)

    @cached_property
    def _rows(self) -> Dim:
        return dims.product(self.group.anchor.shape[:-1])

    @property
    def _normalises(self) -> bool:
        return len(self.group.anchor.inputs) > 1

    def size_classes(self) -> SizeClasses[Tile]:
        twins, layout = len(self.group.twins), self._layout
        steps = math.ceil(layout.depth / (32 * layout.run))
        # A thread has registers for four runs of four columns. Each block works out the norm
        # for itself, so blocks that normalise are wider.
        runs, columns = (1, 8) if self._normalises else (4 // twins, 4)
        one = self._one_row(columns, covering_width(math.ceil(steps / runs), 1, 8))
        if self._normalises or dims.proves_at_least(1, self._rows):
            return SizeClasses((one,))
        if not self.uses_tensor_cores(self.group.anchor.dtype):
            return reachable(
                self._rows, [(8, one), (math.inf, self._fitted(Tile(32, 32, 32, 4, 2)))]
            )
        few, some = Tile(16, 64, 256, 4, 4), Tile(64, 64, 128, 4, 3)
        # Unpacking a weight costs the same however many rows it then meets.
        many = (
            Tile(256 // twins, 128, 64, 8, 4)
            if self.target.name == "sm_90"
            else Tile(128, 128 // twins, 64, 4, 3)
        )
        sizes = {
            s.name: max(s.low, 1) for s in dims.variables(self._rows) if isinstance(s, dims.Symbol)
        }
        ladder = [(16, few), (256, some), (math.inf, many)]
        ladder = [(limit, self._fitted(tile)) for limit, tile in ladder]
        if dims.evaluate(self._rows, sizes) == 1:
            ladder = [(1, one), ladder[0], ladder[2]]
        return reachable(self._rows, ladder)

    def candidates(self) -> Sequence[Tile]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Tile]:
        twins, runs = len(self.group.twins), self._layout.depth // self._layout.run
        tiles = [
            self._one_row(columns // twins, warps)
            for columns, warps in itertools.product((2, 4, 8, 16), (1, 2, 4, 8))
            if 16 * (warps - 1) < runs and columns * math.ceil(runs / (32 * warps)) <= 48
        ]
        is_one_row = self._normalises or dims.proves_at_least(1, self._rows)
        if not is_one_row and self.uses_tensor_cores(self.group.anchor.dtype):
            shapes = [(16, 16, 256, 1), (16, 32, 256, 2), (16, 64, 128, 4), (16, 64, 256, 4)]
            shapes += [(32, 64, 128, 4), (64, 64, 128, 4), (128, 64, 64, 4), (128, 64, 128, 4)]
            shapes += [(rows, 128, depth, 8) for rows in (128, 256 // twins) for depth in (64, 128)]
            shapes += [(256 // twins, 64, 64, 4), (128, 128 // twins, 64, 4)]
            tiles += (self._fitted(Tile(*shape, stages)) for shape in shapes for stages in (3, 4))
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Tile]:
        rows = dims.evaluate(self._rows, sizes)
        least, most = (1, 1) if rows == 1 else (min(rows // 4, 128), max(16, 2 * rows))
        return [tile for tile in self._candidates if least <= tile.rows <= most] or self._candidates

    def _one_row(self, columns: int, warps: int) -> Tile:
        return Tile(1, columns, 32 * warps * self._layout.run, warps, stages=4)

    def _fitted(self, tile: Tile) -> Tile:
        """Shrink `tile` until it divides the depth and its operands fit in shared memory."""
        layout, dtype, twins = self._layout, self.group.anchor.dtype, len(self.group.twins)
        least = max(layout.run, 16 * self._layout.planes // 2)
        tile = replace(tile, depth=max(tile.depth, least))
        if layout.depth % tile.depth:
            tile = replace(tile, depth=TILE_MULTIPLE)
        itemsize = dtype.itemsize if self.uses_tensor_cores(dtype) else 4
        while True:
            streamed = tile.rows * itemsize + twins * tile.columns * (layout.weights.bits + 2) / 8
            unpacked = twins * tile.columns * itemsize
            need = max(
                tile.depth * (tile.stages * streamed + unpacked), 2 * tile.rows * tile.columns
            )
            if need <= self.target.shared_bytes:
                return tile
            if tile.stages > 2:
                tile = replace(tile, stages=tile.stages - 1)
            elif tile.depth > least:
                tile = replace(tile, depth=tile.depth // 2)
            else:
                tile = replace(
                    tile, rows=max(tile.rows // 2, 16), columns=max(tile.columns // 2, 16)
                )

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        if tile.rows == 1:
            return block_rows.write(tile, fused)
        source, products, loops = fused.source, self.group.twins, self.group.loops
        (a,), weights = self.group.anchor.inputs, self._layout.weights
        # Neighbouring blocks share weights, so those come from memory once.
        counts = math.ceil(weights.columns / tile.columns), dims.ceildiv(self._rows, tile.rows)
        column_tile, row_tile = source.block(*counts)
        n = source.lane("n", 0, tile.columns, column_tile, weights.columns)
        m = source.lane("m", 1, tile.rows, row_tile, self._rows)
        down = source.lane("down", 0, tile.depth, 0, tile.depth)
        fused.bind(loops[:-1], m.expr)
        fused.bind(loops[-1:], n.expr)

        for number in range(len(products)):
            source.line(f"total{number} = tl.zeros(({tile.columns}, {tile.rows}), tl.float32)")
        with source.loop("step", math.ceil(weights.depth / tile.depth)) as step:
            start = step * tile.depth
            if weights.depth % tile.depth:
                left_over = source.formula(weights.depth - start)
                source.bound(down, combine("{} < {}", source.formula(down.expr), left_over))
            right = fused.tile(a, (*loops[:-1], start + down.expr), (down, m))
            for number, product in enumerate(products):
                left = _unpacked(source, product, tile, start, has_ptx=not self.target.is_amd)
                total = f"total{number}"
                source.line(f"{total} = {self.multiply_add(left, right, total, a.dtype)}")

        for number, product in enumerate(products):
            fused.provide(product, Term(f"total{number}", frozenset([n, m])))
        fused.finish()
        return dims.product(counts)


def _unpacked(source: Source, product: Value, tile: Tile, start: Dim, *, has_ptx: bool) -> Term:
    """The weights of the columns `n`, from `start` on."""
    layout = Arranged.of(product)
    (words, scales, zeros), weights = layout.pointers(source), layout.weights
    first = source.formula(dims.floordiv(start, layout.planes))
    along = f"{first} + tl.arange(0, {tile.depth // layout.planes})[None, :]"
    address = f"{words} + n * {layout.depth // layout.planes} + {along}"
    by_run = tile.columns, tile.depth // layout.run, layout.run_words
    source.line(f"codes = tl.reshape(tl.load({address}), {by_run})")

    is_exact = layout.has_whole_zeros and product.dtype is DType.FLOAT16
    spell = _plane_in_float32 if not is_exact else _plane_by_pairs if has_ptx else _plane_in_float16
    planes = [spell(shift, (1 << weights.bits) - 1) for shift in range(0, 16, weights.bits)]
    while (half := len(planes) // 2) > 0:
        planes = [f"tl.join({planes[at]}, {planes[at + half]})" for at in range(half)]
    source.line(f"planes = tl.reshape({planes[0]}, {(*by_run, layout.planes)})")

    # Triton pipelines a load only if each thread has four bytes of it, so scales may repeat.
    spans = max(tile.depth // weights.block_size, 64 * tile.warps // tile.columns, 1)
    by_span = tile.columns, spans, tile.depth // spans
    source.line(f"steps = tl.reshape(tl.permute(planes, (0, 1, 3, 2)), {by_span})")
    starts = f"{source.formula(start)} + tl.arange(0, {spans})[None, :] * {by_span[2]}"
    source.line(f"setting = ({starts}) // {weights.block_size} * {layout.columns} + n")
    scale, zero = (f"tl.load({x} + setting).to(steps.dtype)[:, :, None]" for x in (scales, zeros))
    source.line(f"steps -= {zero if zeros else weights.middle} + {_ORIGIN * is_exact}")
    source.line(f"weights = tl.reshape(steps * {scale}, {tile.columns, tile.depth})")
    return Term(f"weights.to(tl.{product.dtype})")


def _plane_in_float32(shift: int, mask: int) -> str:
    return f"(codes >> {shift} & {mask}).to(tl.float32)"


def _plane_in_float16(shift: int, mask: int) -> str:
    return f"(codes >> {shift} & {mask} | {_ORIGIN_BITS}).to(tl.float16, bitcast=True)"


def _plane_by_pairs(shift: int, mask: int) -> str:
    return plane_by_pairs(shift, mask, _ORIGIN_BITS)
