"""The CPU's pointwise template: elementwise work, views and gathers, with no reduction."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import (
    LlvmTemplate,
    ParallelWork,
    Tile,
    leaves_its_axis,
    length,
)
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.ir.estimate import typical
from preheat.compiler.schedule.group import Read, extent
from preheat.dims import Dim, Shape
from preheat.plan import CpuTarget

_VECTORS_IN_A_TASK = 256
_TRANSPOSED_TILE = Tile(rows=256, vectors=2)
"""Narrow, so that the cache lines which one row gathers from are still there for the next."""


@implements(ir.Elementwise, on=CpuTarget)
class Pointwise(LlvmTemplate[Tile]):
    """A task is a tile: some iterations of one loop, by some vectors of the innermost."""

    @property
    def kind(self) -> str:
        return "pointwise"

    @property
    def problem(self) -> str:
        return (
            " x ".join(str(extent(loop)) for loop in self.schedule.layout.loops(self.group)) or "1"
        )

    @cached_property
    def _columns(self) -> Shape:
        """The loops that vectors run along."""
        loops = self.schedule.layout.loops(self.group)
        columns = self.vector_loops(loops)
        if 2 * typical(length(columns)) < self.target.lanes:
            roomy = [x for x in loops if typical(extent(x)) >= self.target.lanes]
            return tuple(roomy[-1:]) or columns
        return columns

    @cached_property
    def _others(self) -> Shape:
        """The other loops. The last runs along a tile's rows."""
        loops = [x for x in self.schedule.layout.loops(self.group) if x not in self._columns]
        return tuple(sorted(loops, key=self._is_transposed))

    def _is_transposed(self, loop: Dim) -> bool:
        """Whether some access is contiguous along `loop`, and strides along the columns."""
        row, column = dims.as_atom(loop), dims.as_atom(self._columns[-1])
        assert row is not None
        assert column is not None
        slopes = ([dims.split_linear(x, atom)[0] for atom in (row, column)] for x in self.offsets)
        return any(a == 1 and typical(b) >= self.target.lanes for a, b in slopes)

    def size_classes(self) -> SizeClasses[Tile]:
        if self._others and self._is_transposed(self._others[-1]):
            return SizeClasses((_TRANSPOSED_TILE,))
        vectors = typical(dims.ceildiv(length(self._columns), self.target.lanes))
        return SizeClasses((Tile(max(1, _VECTORS_IN_A_TASK // vectors), _VECTORS_IN_A_TASK),))

    def write(self, tile: Tile, fused: LlvmFused) -> ParallelWork:
        builder, outer, inner = fused.builder, self._others[:-1], self._others[-1:]
        rows, columns = length(inner), length(self._columns)
        registers = self.registers_along(self._columns)
        vectors, run = (
            dims.ceildiv(columns, builder.lanes * registers),
            -(-tile.vectors // registers),
        )
        counts = length(outer), dims.ceildiv(rows, tile.rows), dims.ceildiv(vectors, run)
        instructions = 0
        with builder.widened(registers), builder.tasks(*counts) as (plane, row_tile, column_tile):
            fused.bind(outer, plane)
            first_row = builder.formula(row_tile * tile.rows)
            with builder.loop(rows, first_row, first_row + tile.rows) as row:
                fused.bind(inner, row)
                for _ in _with_and_without_overread(fused, self._columns):
                    for column in builder.vectors(columns, column_tile * run, run):
                        fused.bind(self._columns, column)
                        fused.finish()
                        instructions = fused.fn.length
        cycles = length(self._others) * vectors * registers * (4 + instructions // 3)
        return ParallelWork(dims.product(counts), cycles)


def _with_and_without_overread(fused: LlvmFused, columns: Shape) -> Iterator[None]:
    """Version the caller's code for the bound row: with unmasked loads of padding, and without.

    Masked loads are slow without AVX-512. What lies past a padded row's end is nearly always the
    next row, so it can be loaded and discarded. Only a buffer's first and last rows need masks.
    """
    reads = fused.group.reads
    padded = dict.fromkeys(read.value for read in reads if leaves_its_axis(read, columns))
    margins = [_margins(fused, read, columns) for read in reads if read.value in padded]
    if fused.has_masks or not margins or not all(margins):
        yield
        return
    has_room = fused.all_of(fused.test(margin) for pair in margins for margin in pair)
    with fused.overreading(padded, has_room):
        yield
    with fused.fn.when(~has_room):
        yield


def _margins(fused: LlvmFused, read: Read, columns: Shape) -> Shape:
    """How much of the buffer lies before and after a row's loads. Empty if that is not known."""
    layout, along = fused.schedule.layout, dims.indices(*columns)
    first = layout.offset(*read) - layout.offset(read.value, (0,) * read.value.rank)
    span: Dim = 0
    taps = dims.indices(first) - dims.indices(*fused.group.loops)
    for index in (*along, *taps):
        slope, first = dims.split_linear(first, index)
        is_linear = not dims.indices(slope) and index not in dims.indices(first)
        if not is_linear or not dims.is_nonnegative(slope):
            return ()
        span += slope * (index.extent - 1 + fused.builder.lanes * (index in along))
    margins = first, read.value.size - 1 - first - span
    return () if any(dims.is_nonnegative(-1 - margin) for margin in margins) else margins
