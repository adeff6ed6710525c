"""Matrix products on tensor cores. A convolution is one whose left operand is a view."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import Emitted, SizeClasses
from preheat.compiler.codegen.triton import scalars, tiling
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.codegen.triton.tile_cost import Size, shared_bytes
from preheat.compiler.schedule.align import readable_length
from preheat.compiler.schedule.estimate import typical
from preheat.dims import Dim, Index, Shape

_WIDEST_PATCH = 24
_NARROWEST_PIECE = 32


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
            share=self._share,
            is_turned=self._is_turned,
        )

    @property
    def _is_turned(self) -> bool:
        a = self.group.anchor.inputs[0]
        inner = Index("inner", a.shape[-1])
        _, offset, _ = self.schedule.locate(self.group, a, (*self.group.loops[:-1], inner.expr))
        return dims.split_linear(offset, inner)[0] not in (0, 1)

    @property
    def _share(self) -> float:
        """Its part of the work of the products that run beside it, unless it is the last."""
        run = self.schedule.beside.get(self.group, [self.group])
        products = [group.anchor for group in run if isinstance(group.anchor.op, ir.Matmul)]
        work = {x: typical(x.size * x.inputs[0].shape[-1]) for x in products}
        return (
            1 if self.group.anchor is products[-1] else work[self.group.anchor] / sum(work.values())
        )

    def size_classes(self) -> SizeClasses[Tile]:
        return tiling.choose(self.product, self.target)

    def safe_choice(self) -> Tile:
        return tiling.safe_tile(self.product, self.target)

    def candidates(self) -> Sequence[Tile]:
        rule, alone = self.size_classes(), replace(self.product, share=1)
        if len(rule.choices) == 1 and rule != tiling.choose(alone, self.target):
            return rule.choices  # A search would time it alone, and undo that choice.
        return tiling.candidates(self.product, self.target)

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Tile]:
        return tiling.shortlist(self.product, self.size_at(sizes), self.target)

    def size_at(self, sizes: Mapping[str, int]) -> Size:
        p = self.product
        extents = p.groups * p.rows, p.columns, p.depth, p.itemsize
        return Size(*(dims.evaluate(extent, sizes) for extent in extents))._replace(share=p.share)

    def emit(self, choice: Tile) -> Emitted:
        """Bytes make for few turns. Buffers that none would fill only keep other blocks out."""
        if self.product.itemsize == 1 and isinstance(self.product.depth, int):
            turns = math.ceil(self.product.depth / choice.depth)
            choice = replace(choice, stages=min(choice.stages, turns + 1))
        return super().emit(choice)

    def most_registers(self, tile: Tile) -> int:
        """A heavy epilogue has to run beside another block's main loop, even if it then spills."""
        has_room = 2 * shared_bytes(tile, self.product.itemsize) < self.target.shared_bytes
        is_tight = tile.warps == 8 and tile.rows * tile.columns <= 128 * 128
        return 128 if self._is_heavy and has_room and is_tight and not self.target.is_amd else 0

    @cached_property
    def _is_heavy(self) -> bool:
        """Whether its epilogue moves more than a result and a residual."""
        loops, stores = dims.indices(*self.group.loops), self.group.stores
        loaded = {x for x, position in self.group.reads if dims.indices(*position) == loops}
        moved = sum(x.dtype.itemsize for x in (*stores, *loaded))
        return len(stores) > 1 or moved > 2 * self.group.anchor.dtype.itemsize

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, p, loops = fused.source, self.product, self.group.loops
        a, b = self.group.anchor.inputs
        batch, rows, column = loops[: b.rank - 2], loops[b.rank - 2 : -1], loops[-1]

        counts = p.groups, dims.ceildiv(p.rows, tile.rows), dims.ceildiv(p.columns, tile.columns)
        group, row_tile, column_tile = _place_block(source, *counts)
        # Loads are wide only if a whole vector is in or out, so they go on into any padding.
        last_row = readable_length(a, -2) if len(rows) == 1 else p.rows
        m = source.lane("m", 0, tile.rows, row_tile, p.rows, last_row)
        n = source.lane("n", 1, tile.columns, column_tile, p.columns, readable_length(b, -1))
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
            for lane, depth in ((across, readable_length(a, -1)), (down, readable_length(b, -2))):
                if dims.content(depth) % tile.depth:
                    source.limit(lane, depth - start)
            left = fused.tile(a, (*batch, *rows, start + across.expr), (m, across))
            right = fused.tile(b, (*batch, start + down.expr, column), (down, n))
            source.line(f"total = {self.multiply_add(left, right, 'total', a.dtype)}")

        if last_row != p.rows:
            source.limit(m, p.rows)
        self._finish(tile, m, column_tile, fused)
        return dims.product(counts)

    def _finish(self, tile: Tile, m: Index, column_tile: Dim, fused: TritonFused) -> None:
        """A few columns at a time, where all at once would take the registers of a second block."""
        source, columns, pieces = fused.source, self.product.columns, ["total"]
        each = tile.rows * tile.columns // (tile.warps * self.target.architecture.lanes)
        most = 16 if self._is_heavy else 32 if self.product.itemsize == 4 else each
        while each > most * len(pieces) and tile.columns > _NARROWEST_PIECE * len(pieces):
            halves = {x: (source.fresh("half"), source.fresh("half")) for x in pieces}
            for whole, (left, right) in halves.items():
                source.line(f"{left}, {right} = halve({whole})")
            pieces = [half for pair in halves.values() for half in pair]
        for number, total in enumerate(pieces):
            width, piece = tile.columns // len(pieces), column_tile * len(pieces) + number
            n = source.lane(f"column{number}", 1, width, piece, columns)
            if dims.content(columns) % tile.columns:
                source.limit(n, columns)
            fused.forget_elements()
            fused.bind(self.group.loops[-1:], n.expr)
            fused.provide(self.group.anchor, Term(total, frozenset([m, n])))
            fused.finish()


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
