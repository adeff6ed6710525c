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
from preheat.compiler.codegen.triton.tile_cost import PersistentTile, Size, shared_bytes
from preheat.compiler.schedule.align import readable_length
from preheat.compiler.schedule.estimate import typical
from preheat.compiler.schedule.group import Read
from preheat.dims import Dim, Index, Shape

_LINE_BYTES = 128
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
        )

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

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, p = fused.source, self.product
        counts = p.groups, dims.ceildiv(p.rows, tile.rows), dims.ceildiv(p.columns, tile.columns)
        tiles = dims.product(counts)
        if not isinstance(tile, PersistentTile):
            place = _place(source, *source.block(tiles), *counts)
            self._prefetch(tile, place, fused)
            self._multiply(tile, place, fused)
            self._finish(tile, place, fused)
            return tiles

        # Triton fuses the two loops, so one tile's operands arrive during the last one's epilogue.
        # For that, the epilogue has to count the tiles by itself.
        first, stride = source.formula(*source.block(tiles)), "tl.num_programs(0)"
        source.line(f"done = {first} - {stride}")
        turns = f"tl.range({first}, {source.formula(tiles)}, {stride}, flatten=True)"
        with source.nested(f"for begun in {turns}:", Index("begun", tiles)) as begun:
            self._multiply(tile, _place(source, begun, *counts), fused)
            source.line(f"done += {stride}")
            self._finish(tile, _place(source, source.variable("done", tiles), *counts), fused)
        return dims.minimum(tiles, self.target.processors)

    def most_registers(self, tile: Tile) -> int:
        """A heavy epilogue has to run beside another block's main loop, even if it then spills."""
        has_room = 2 * shared_bytes(tile, self.product.itemsize) < self.target.shared_bytes
        is_tight = tile.warps == 8 and tile.rows * tile.columns <= 128 * 128
        return 128 if self._is_heavy and has_room and is_tight and not self.target.is_amd else 0

    def _prefetch(self, tile: Tile, place: Shape, fused: TritonFused) -> None:
        """What the epilogue will load comes to the L2 cache during the main loop."""
        if not self._prefetches:
            return
        self._bind_rows(tile, place, fused, self.product.rows, "early")
        for number, (value, position) in enumerate(self._loaded):
            step = min(_LINE_BYTES // value.dtype.itemsize, tile.columns)
            count = dims.ceildiv(self.product.columns, step)
            line = fused.source.lane(f"line{number}", 1, tile.columns // step, place[2], count)
            fused.bind(self.group.loops[-1:], line.expr * step)
            if fused.is_inside(value, position):
                fused.prefetch(value, position)

    @cached_property
    def _prefetches(self) -> bool:
        return self._is_heavy and self.target.architecture.has_async_copies

    @cached_property
    def _loaded(self) -> list[Read]:
        """What the epilogue loads a whole tile of."""
        loops = dims.indices(*self.group.loops)
        return [x for x in dict.fromkeys(self.group.reads) if dims.indices(*x.position) == loops]

    @cached_property
    def _is_heavy(self) -> bool:
        stores = self.group.stores
        moved = sum(x.dtype.itemsize for x in (*stores, *(read.value for read in self._loaded)))
        return len(stores) > 1 or moved > 2 * self.group.anchor.dtype.itemsize

    def _multiply(self, tile: Tile, place: Shape, fused: TritonFused) -> None:
        source, p = fused.source, self.product
        (a, b), (batch, rows, column) = self.group.anchor.inputs, self._loops
        last_row = readable_length(a, -2) if len(rows) == 1 else p.rows

        # The depth is a counter plus a lane, so a filter's tap comes out as scalar arithmetic.
        across = source.lane("across", 1, tile.depth, 0, tile.depth)
        down = source.lane("down", 0, tile.depth, 0, tile.depth)
        sums = scalars.register_type(self.group.anchor.dtype)
        source.line(f"total = tl.zeros(({tile.rows}, {tile.columns}), {sums})")
        with source.loop("step", dims.ceildiv(p.depth, tile.depth)) as step:
            if isinstance(tile, PersistentTile):
                # Triton forgets that addresses are adjacent if they come from outside this loop.
                place = tuple(source.pinned(along, step) for along in place)
            # Loads are wide only if a whole vector is in or out, so they go on into any padding.
            m = self._bind_rows(tile, place, fused, last_row)
            n = source.lane("n", 1, tile.columns, place[2], p.columns, readable_length(b, -1))
            fused.bind([column], n.expr)
            start = step * tile.depth
            for lane, depth in ((across, readable_length(a, -1)), (down, readable_length(b, -2))):
                if dims.content(depth) % tile.depth:
                    source.limit(lane, depth - start)
            left = fused.tile(a, (*batch, *rows, start + across.expr), (m, across))
            right = fused.tile(b, (*batch, start + down.expr, column), (down, n))
            source.line(f"total = {self.multiply_add(left, right, 'total', a.dtype)}")

    def _finish(self, tile: Tile, place: Shape, fused: TritonFused) -> None:
        """A few columns at a time. All at once would take the registers of a second block."""
        source, pieces = fused.source, ["total"]
        m = self._bind_rows(tile, place, fused, self.product.rows, "row")
        each = tile.rows * tile.columns // (tile.warps * self.target.architecture.lanes)
        most = self._largest_piece(tile)
        while each > most * len(pieces) and tile.columns > _NARROWEST_PIECE * len(pieces):
            halves = {x: (source.fresh("half"), source.fresh("half")) for x in pieces}
            for whole, (left, right) in halves.items():
                source.line(f"{left}, {right} = halve({whole})")
            pieces = [half for pair in halves.values() for half in pair]
        for number, total in enumerate(pieces):
            width, piece = tile.columns // len(pieces), place[2] * len(pieces) + number
            n = source.lane(f"column{number}", 1, width, piece, self.product.columns)
            if dims.content(n.extent) % tile.columns:
                source.limit(n, n.extent)
            fused.forget_elements()
            fused.bind(self.group.loops[-1:], n.expr)
            fused.provide(self.group.anchor, Term(total, frozenset([m, n])))
            fused.finish()

    def _largest_piece(self, tile: Tile) -> int:
        """The most elements that a thread takes through the epilogue at once."""
        return 16 if self._is_heavy or isinstance(tile, PersistentTile) else 128

    def _bind_rows(
        self, tile: Tile, place: Shape, fused: TritonFused, end: Dim, name: str = "m"
    ) -> Index:
        batch, rows, _ = self._loops
        m = fused.source.lane(name, 0, tile.rows, place[1], self.product.rows, end)
        fused.bind(batch, place[0])
        fused.bind(rows, m.expr)
        return m

    @property
    def _loops(self) -> tuple[Shape, Shape, Dim]:
        """Over the groups, the rows and the columns."""
        loops, groups = self.group.loops, self.group.anchor.inputs[1].rank - 2
        return loops[:groups], loops[groups:-1], loops[-1]


def _place(source: Source, number: Dim, groups: Dim, rows: Dim, columns: Dim) -> Shape:
    """Tiles that run at once share operands through the L2 cache, so they form a squat patch."""
    if dims.proves_at_least(_WIDEST_PATCH, columns) or dims.proves_at_least(1, rows):
        return dims.unflatten(number, (groups, rows, columns))
    group, within = dims.unflatten(number, (groups, rows * columns))
    terms = [source.formula(x) for x in (within, rows, columns)]
    row, column = (
        source.let(combine(f"banded_{x}({{}}, {{}}, {{}})", *terms)) for x in ("row", "column")
    )
    return (
        group,
        source.define(Index(row.code, rows), row),
        source.define(Index(column.code, columns), column),
    )
