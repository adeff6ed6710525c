"""Matrix products on tensor cores. A convolution is one whose left operand is a view."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler.codegen.template import Emitted, SizeClasses
from preheat.compiler.codegen.triton import scalars, tiling
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.codegen.triton.tile_cost import Size
from preheat.dims import Dim


class Matmul(TritonTemplate):
    @property
    def kind(self) -> str:
        from_conv = any("Conv" in origin.op_type for origin in self.group.anchor.origins)
        return "convolution" if from_conv else "matmul"

    @property
    def problem(self) -> str:
        p = self.product
        copies = "" if p.groups == 1 else f"{p.groups} of "
        how = " in 8 bits" if self.group.anchor.inputs[0].dtype.itemsize == 1 else ""
        return f"{copies}({p.rows} x {p.depth}) by ({p.depth} x {p.columns}){how}"

    @cached_property
    def product(self) -> tiling.Product:
        a, b = self.group.anchor.inputs
        groups = b.rank - 2
        return tiling.Product(
            groups=dims.product(b.shape[:groups]),
            rows=dims.product(a.shape[groups:-1]),
            columns=b.shape[-1],
            depth=a.shape[-1],
            itemsize=a.dtype.itemsize if self.target.has_tensor_cores(a.dtype) else 4,
            tensor_cores=self.uses_tensor_cores(a.dtype),
        )

    def size_classes(self) -> SizeClasses[Tile]:
        return tiling.choose(self.product, self.target)

    def safe_choice(self) -> Tile:
        return tiling.safe_tile(self.product, self.target)

    def candidates(self) -> Sequence[Tile]:
        return tiling.candidates(self.product, self.target)

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Tile]:
        return tiling.shortlist(self.product, self.size_at(sizes), self.target)

    def size_at(self, sizes: Mapping[str, int]) -> Size:
        p = self.product
        extents = p.groups * p.rows, p.columns, p.depth, p.itemsize
        return Size(*(dims.evaluate(extent, sizes) for extent in extents))

    def emit(self, choice: Tile) -> Emitted:
        """Bytes make for few turns. Buffers that none would fill only keep other blocks out."""
        if self.product.itemsize == 1 and isinstance(self.product.depth, int):
            turns = math.ceil(self.product.depth / choice.depth)
            choice = replace(choice, stages=min(choice.stages, turns + 1))
        return super().emit(choice)

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, p, loops = fused.source, self.product, self.group.loops
        a, b = self.group.anchor.inputs
        batch, rows, column = loops[: b.rank - 2], loops[b.rank - 2 : -1], loops[-1]

        # Neighbouring blocks share rows of the left operand, which is the one too big for L2.
        counts = p.groups, dims.ceildiv(p.rows, tile.rows), dims.ceildiv(p.columns, tile.columns)
        group, row_tile, column_tile = source.block(*counts)
        m = source.lane("m", 0, tile.rows, row_tile, p.rows)
        n = source.lane("n", 1, tile.columns, column_tile, p.columns)
        fused.bind(batch, group)
        fused.bind(rows, m.expr)
        fused.bind([column], n.expr)

        # The depth is a counter plus a lane, so a filter's tap comes out as scalar arithmetic.
        across = source.lane("across", 1, tile.depth, 0, tile.depth)
        down = source.lane("down", 0, tile.depth, 0, tile.depth)
        sums = scalars.register_type(self.group.anchor.dtype)
        source.line(f"total = tl.zeros(({tile.rows}, {tile.columns}), {sums})")
        with source.loop("step", dims.ceildiv(p.depth, tile.depth)) as step:
            start = step * tile.depth
            if dims.content(p.depth) % tile.depth:
                left_over = source.formula(p.depth - start)
                for lane in (across, down):
                    source.bound(lane, combine("{} < {}", source.formula(lane.expr), left_over))
            left = fused.tile(a, (*batch, *rows, start + across.expr), (m, across))
            right = fused.tile(b, (*batch, start + down.expr, column), (down, n))
            source.line(f"total = {self.multiply_add(left, right, 'total', a.dtype)}")

        fused.provide(self.group.anchor, Term("total", frozenset([m, n])))
        fused.finish()
        return dims.product(counts)
