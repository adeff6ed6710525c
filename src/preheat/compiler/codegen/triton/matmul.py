"""The general matmul: (M x K) by (K x N), with a block for each output tile and a fused epilogue.

A convolution is an implicit GEMM. Its left operand is an im2col view, which is never stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.codegen.triton import scalars, tiling
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.codegen.triton.tile_cost import Size, shared_bytes
from preheat.compiler.ir.estimate import typical
from preheat.compiler.passes.alignment import readable_length
from preheat.dims import Dim, Index, Shape
from preheat.plan import GpuTarget

_WIDEST_UNGROUPED = 24
"""With more tiles than this along N, blocks take them in a grouped order."""
_NARROWEST_PIECE = 32
_SPARE_BYTES = {32: 192, 64: 64}
"""The register budget for epilogue prefetch that keeps occupancy, by accumulators per thread."""


class Readable(NamedTuple):
    """How far loads may go along each axis of the operands. See `readable_length`."""

    m: Dim
    left_k: Dim
    right_k: Dim
    n: Dim


@implements(ir.Matmul, on=GpuTarget)
class Matmul(TritonTemplate):
    version = 2

    @property
    def kind(self) -> str:
        from_conv = any("Conv" in origin.op_type for origin in self.group.anchor.origins)
        return "convolution" if from_conv else "matmul"

    @property
    def problem(self) -> str:
        p = self.shape
        copies = "" if p.groups == 1 else f"{p.groups} of "
        how = " in 8 bits" if self.group.anchor.inputs[0].dtype.itemsize == 1 else ""
        return f"{copies}({p.m} x {p.k}) by ({p.k} x {p.n}){how}"

    @cached_property
    def shape(self) -> tiling.MatmulShape:
        a, b = self.group.anchor.inputs
        groups = b.rank - 2
        return tiling.MatmulShape(
            groups=dims.product(b.shape[:groups]),
            m=dims.product(a.shape[groups:-1]),
            n=b.shape[-1],
            k=a.shape[-1],
            itemsize=a.dtype.itemsize if self.target.has_tensor_cores(a.dtype) else 4,
            tensor_cores=self.uses_tensor_cores(a.dtype),
            share=self._share,
            is_transposed=self._is_transposed,
            promotes_sums=self.promotes_sums,
        )

    @property
    def _is_transposed(self) -> bool:
        a = self.group.anchor.inputs[0]
        inner = Index("inner", a.shape[-1])
        _, offset, _ = self.schedule.locate(self.group, a, (*self.group.loops[:-1], inner.expr))
        return dims.split_linear(offset, inner)[0] not in (0, 1)

    @property
    def _share(self) -> float:
        """Its share of the work of the matmuls that run concurrently with it, or 1 for the last."""
        run = self.schedule.concurrent_with.get(self.group, [self.group])
        matmuls = [group.anchor for group in run if isinstance(group.anchor.op, ir.Matmul)]
        work = {x: typical(x.size * x.inputs[0].shape[-1]) for x in matmuls}
        return (
            1 if self.group.anchor is matmuls[-1] else work[self.group.anchor] / sum(work.values())
        )

    @cached_property
    def _readable(self) -> Readable:
        (a, b), stored = self.group.anchor.inputs, {read.value for read in self.group.reads}

        def along(operand: ir.Value, axis: int) -> Dim:
            # A view that has a buffer of its own is read from there, and has lost its padding.
            return operand.shape[axis] if operand in stored else readable_length(operand, axis)

        m = along(a, -2) if a.rank == b.rank else self.shape.m
        return Readable(m, along(a, -1), along(b, -2), along(b, -1))

    def specialization(self) -> Readable:
        """A key does not say which kernel wrote an operand, and so whether zeros follow it."""
        return self._readable

    def size_classes(self) -> SizeClasses[Tile]:
        return tiling.choose(self.shape, self.target)

    def safe_choice(self) -> Tile:
        return tiling.safe_tile(self.shape, self.target)

    def candidates(self) -> Sequence[Tile]:
        rule, alone = self.size_classes(), replace(self.shape, share=1)
        if len(rule.choices) == 1 and rule != tiling.choose(alone, self.target):
            return rule.choices  # A search would time it alone, and undo that choice.
        return tiling.candidates(self.shape, self.target)

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Tile]:
        p = self.shape
        extents = p.groups * p.m, p.n, p.k, p.itemsize
        size = Size(*(dims.evaluate(extent, sizes) for extent in extents))._replace(share=p.share)
        return tiling.shortlist(p, size, self.target)

    def most_registers(self, tile: Tile) -> int:
        """Keeps two blocks on an SM, even with spills, so that a main loop hides each epilogue."""
        has_room = 2 * shared_bytes(tile, self.shape.itemsize) < self.target.shared_bytes
        each = self._accumulators_per_thread(tile)
        is_tight = tile.warps == 8 and (each == 64 or (each < 64 and self._has_heavy_epilogue))
        return 128 if is_tight and has_room and not self.target.is_amd else 0

    @cached_property
    def _has_heavy_epilogue(self) -> bool:
        """Whether it moves more than a result and a residual."""
        loops, stores = dims.indices(*self.group.loops), self.group.stores
        loaded = {x for x, position in self.group.reads if dims.indices(*position) == loops}
        moved = sum(x.dtype.itemsize for x in (*stores, *loaded))
        return len(stores) > 1 or moved > 2 * self.group.anchor.dtype.itemsize

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, p, loops = fused.source, self.shape, self.group.loops
        _, b = self.group.anchor.inputs
        batch, rows, column = loops[: b.rank - 2], loops[b.rank - 2 : -1], loops[-1:]

        counts = p.groups, dims.ceildiv(p.m, tile.rows), dims.ceildiv(p.n, tile.columns)
        group, row_tile, column_tile = _place_block(source, *counts)
        # Loads are wide only if a whole vector is in or out, so they go on into any padding.
        last_row = self._readable.m
        m = source.tile_axis("m", 0, tile.rows, row_tile, p.m, last_row)
        n = source.tile_axis("n", 1, tile.columns, column_tile, p.n, self._readable.n)
        pieces = self._pieces(tile, column_tile, source)
        fused.bind(batch, group)
        fused.bind(rows, m.expr)

        each = self._accumulators_per_thread(tile)
        spare_bytes = _SPARE_BYTES.get(max(each, 32), 0)
        prefetched = self.reads_that_fit(
            spare_bytes, each, tile.columns // 4, with_rows=last_row == p.m
        )
        for piece in pieces:
            fused.bind(column, piece.expr)
            fused.load_ahead(prefetched)
        fused.bind(column, n.expr)
        self._multiply(tile, batch, m, n, fused)
        if last_row != p.m:
            source.limit(m, p.m)
        self._finish(m, pieces, fused)
        return dims.product(counts)

    def _accumulators_per_thread(self, tile: Tile) -> int:
        each = tile.rows * tile.columns // (tile.warps * self.target.architecture.lanes)
        return 2 * each if self.promotes_sums else each

    def _multiply(
        self,
        tile: Tile,
        matrix: Shape,
        m: Index,
        n: Index,
        fused: TritonFused,
    ) -> None:
        """The loop over K, by that matrix of B. It leaves the tile's accumulators in `total`."""
        source, anchor, loops = fused.source, self.group.anchor, self.group.loops
        a, b, *_ = anchor.inputs
        shape, width, slices = [tile.rows, tile.columns], tile.depth // tile.slices, []
        if tile.slices > 1:
            shape.insert(0, tile.slices)
            slices.append(source.tile_axis("slice", -1, tile.slices, 0, tile.slices))

        # K is a counter plus a tile axis, so a filter's tap comes out as scalar arithmetic.
        across = source.tile_axis("across", 1, width, 0, width)
        down = source.tile_axis("down", 0, width, 0, width)
        source.line(f"total = tl.zeros({tuple(shape)}, {scalars.register_type(anchor.dtype)})")
        with source.loop("step", dims.ceildiv(self.shape.k, tile.depth)) as step:
            start = step * tile.depth + sum(axis.expr * width for axis in slices)
            for axis, depth in ((across, self._readable.left_k), (down, self._readable.right_k)):
                if dims.content(depth) % tile.depth:
                    source.limit(axis, depth - start)
            left = fused.tile(a, (*loops[:-1], start + across.expr), (*slices, m, across))
            position = (*matrix, start + down.expr, loops[-1])
            right = fused.tile(b, position, (*slices, down, n))
            source.line(f"total = {self.multiply_add(left, right, 'total', a.dtype)}")
        if slices:
            source.line(f"total = add_slices(total, {tile.slices.bit_length() - 1})")

    def _pieces(self, tile: Tile, column_tile: Dim, source: Source) -> list[Index]:
        """Epilogue subtiling: a few columns at a time, where all at once would cost occupancy."""
        count, each = 1, self._accumulators_per_thread(tile)
        most = 16 if self._has_heavy_epilogue else 32 if self.shape.itemsize == 4 else each
        while each > most * count and tile.columns > _NARROWEST_PIECE * count:
            count *= 2
        return self._column_axes(tile, count, column_tile, source)

    def _column_axes(self, tile: Tile, count: int, column_tile: Dim, source: Source) -> list[Index]:
        columns, axes = self.shape.n, []
        for number in range(count):
            piece = column_tile * count + number
            axes.append(
                source.tile_axis(f"column{number}", 1, tile.columns // count, piece, columns)
            )
            if dims.content(columns) % tile.columns:
                source.limit(axes[-1], columns)
        return axes

    def _finish(self, m: Index, pieces: Sequence[Index], fused: TritonFused) -> None:
        source, totals = fused.source, ["total"]
        while len(totals) < len(pieces):
            halves = {x: (source.fresh("half"), source.fresh("half")) for x in totals}
            for whole, (left, right) in halves.items():
                source.line(f"{left}, {right} = halve({whole})")
            totals = [half for pair in halves.values() for half in pair]
        for n, total in zip(pieces, totals, strict=True):
            fused.forget_elements()
            fused.bind(self.group.loops[-1:], n.expr)
            fused.provide(self.group.anchor, Term(total, frozenset([m, n])))
            fused.finish()


def _place_block(source: Source, groups: Dim, rows: Dim, columns: Dim) -> Shape:
    if not _is_grouped(rows, columns):
        return source.block(groups, rows, columns)
    group, number = source.block(groups, rows * columns)
    return group, *place_tile(source, number, rows, columns)


def place_tile(source: Source, number: Dim, rows: Dim, columns: Dim) -> Shape:
    """The row and column of a tile, in a grouped order that keeps operands in the L2 cache."""
    if not _is_grouped(rows, columns):
        return dims.unflatten(number, (rows, columns))
    terms = [source.formula(x) for x in (number, rows, columns)]
    return tuple(
        source.define(Index(name, count), source.let(combine(f"{name}({{}}, {{}}, {{}})", *terms)))
        for name, count in (("banded_row", rows), ("banded_column", columns))
    )


def _is_grouped(rows: Dim, columns: Dim) -> bool:
    return not dims.proves_at_least(_WIDEST_UNGROUPED, columns) and not dims.proves_at_least(
        1, rows
    )
