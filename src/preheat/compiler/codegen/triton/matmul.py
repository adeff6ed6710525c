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
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.codegen.triton.tile_cost import Size
from preheat.compiler.schedule.align import readable_length
from preheat.dims import Dim, Index, Shape

_WIDEST_PATCH = 24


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

        counts = p.groups, dims.ceildiv(p.rows, tile.rows), dims.ceildiv(p.columns, tile.columns)
        group, row_tile, column_tile = _place_block(source, *counts)
        m = source.lane_from("m", 0, tile.rows, row_tile * tile.rows, p.rows)
        fused.bind(batch, group)
        fused.bind(rows, m.expr)
        panels: dict[Index, str] = {}
        start, sums = column_tile * tile.columns, scalars.register_type(self.group.anchor.dtype)
        for number, width in enumerate(_panel_widths(tile)):
            n = source.lane_from(f"n{number}", 1, width, start, p.columns)
            panels[n], start = f"total{number}", start + width
            source.line(f"{panels[n]} = tl.zeros(({tile.rows}, {width}), {sums})")

        def limit(rows: Dim, columns: Dim) -> None:
            source.limit(m, rows if dims.content(rows) % tile.rows else None)
            for n in panels:
                source.limit(n, columns if dims.content(columns) % tile.columns else None)

        # Loads are wide only if a whole vector is in or out, so they go on into any padding.
        limit(readable_length(a, -2) if len(rows) == 1 else p.rows, readable_length(b, -1))
        # The depth is a counter plus a lane, so a filter's tap comes out as scalar arithmetic.
        across = source.lane("across", 1, tile.depth, 0, tile.depth)
        down = source.lane("down", 0, tile.depth, 0, tile.depth)
        with source.loop("step", dims.ceildiv(p.depth, tile.depth)) as step:
            start = step * tile.depth
            for lane, depth in ((across, readable_length(a, -1)), (down, readable_length(b, -2))):
                source.limit(lane, depth - start if dims.content(depth) % tile.depth else None)
            left = fused.tile(a, (*batch, *rows, start + across.expr), (m, across))
            rights = []
            for n in panels:
                fused.bind([column], n.expr)
                rights.append(fused.tile(b, (*batch, start + down.expr, column), (down, n)))
            for total, right in zip(panels.values(), rights, strict=True):
                source.line(f"{total} = {self.multiply_add(left, right, total, a.dtype)}")

        limit(p.rows, p.columns)
        for n, total in panels.items():
            fused.next_panel()
            fused.bind([column], n.expr)
            fused.provide(self.group.anchor, Term(total, frozenset([m, n])))
            fused.finish()
        return dims.product(counts)


def _panel_widths(tile: Tile) -> list[int]:
    """Triton's blocks are powers of two, so 192 columns are a panel of 128 and one of 64."""
    return [1 << bit for bit in reversed(range(10)) if tile.columns >> bit & 1]


def _place_block(source: Source, groups: Dim, rows: Dim, columns: Dim) -> Shape:
    """Blocks that run at once share operands through the L2 cache, so they form a squat patch."""
    if dims.proves_at_least(_WIDEST_PATCH, columns) or dims.proves_at_least(1, rows):
        return source.block(groups, rows, columns)
    group, number = source.block(groups, rows * columns)
    terms = [source.formula(x) for x in (number, rows, columns)]
    row, column = (
        source.define(Index(name, count), source.let(combine(f"{name}({{}}, {{}}, {{}})", *terms)))
        for name, count in (("banded_row", rows), ("banded_column", columns))
    )
    return group, row, column
