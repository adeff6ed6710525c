"""Row kernels: reductions and the elementwise work around them, such as softmax and norms.

A short row stays in registers. A long one is read again for each reduction, and for the stores.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.reduction import RowTemplate
from preheat.compiler.codegen.template import SizeClasses, covering_width
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Value
from preheat.compiler.schedule.fuse import LONGEST_RESIDENT_ROW
from preheat.compiler.schedule.group import extent
from preheat.compiler.schedule.roots import is_row_reduction
from preheat.dims import Dim, Index
from preheat.plan import GpuTarget


class Reduction(RowTemplate[GpuTarget, Tile], TritonTemplate):
    @cached_property
    def _rows(self) -> Dim:
        return dims.product(map(extent, self._kept))

    @cached_property
    def _length(self) -> Dim:
        return dims.product(map(extent, self._folded))

    def size_classes(self) -> SizeClasses[Tile]:
        if self.schedule.layout.loops(self.group)[-1] in self._folded:
            resident = dims.proves_at_least(LONGEST_RESIDENT_ROW, self._length)
            columns = covering_width(self._length, 1, LONGEST_RESIDENT_ROW if resident else 1024)
            rows, each = covering_width(self._rows, 1, max(1, 1024 // columns)), 8
        else:
            # Neighbouring rows are neighbours in memory, so a block takes a sector's worth.
            columns = covering_width(self._length, 1, 512)
            rows, each = covering_width(self._rows, 1, max(16, 2048 // columns)), 16
        warps = min(max(rows * columns // (self.target.architecture.lanes * each), 1), 16)
        return SizeClasses((Tile(rows, columns, warps=warps),))

    def candidates(self) -> Sequence[Tile]:
        (rule,) = self.size_classes().choices
        heights = {covering_width(self._rows, 1, max(1, rule.rows * n // 4)) for n in (1, 4, 8, 16)}
        widths = [rule.columns]
        if not dims.proves_at_least(rule.columns, self._length):
            widths += rule.columns // 4, covering_width(self._length, 1, 4 * rule.columns)
        tiles = (
            Tile(rows, columns, warps=warps)
            for rows in sorted(heights)
            for columns in widths
            for warps in (1, 2, 4, 8, 16)
            if 4 <= rows * columns // (self.target.architecture.lanes * warps) <= 32
        )
        return list(dict.fromkeys([rule, *tiles]))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        blocks = dims.ceildiv(self._rows, tile.rows)
        row = fused.source.lane("row", 0, tile.rows, fused.source.block(blocks)[0], self._rows)
        fused.bind(self._kept, row.expr)
        for member in filter(is_row_reduction, self.group.members):
            fused.provide(member, self._reduce(member, tile, row, fused))
        along_row = dims.indices(*self._folded)
        whole = [x for x in self.group.stores if along_row & dims.indices(*self.group.members[x])]
        if whole:
            with self._columns(tile, fused):
                fused.store(whole)
        fused.store(x for x in self.group.stores if x not in whole)
        return blocks

    @contextmanager
    def _columns(self, tile: Tile, fused: TritonFused) -> Iterator[Index]:
        """Visit the row, a tile at a time."""
        source = fused.source
        resident = dims.proves_at_least(tile.columns, self._length)
        with source.loop(
            "part", 1 if resident else dims.ceildiv(self._length, tile.columns)
        ) as part:
            column = source.lane("column", 1, tile.columns, part, self._length)
            fused.bind(self._folded, column.expr)
            yield column

    def _reduce(self, member: Value, tile: Tile, row: Index, fused: TritonFused) -> Term:
        assert isinstance(member.op, ir.Reduce)
        source, op, dtype = fused.source, member.op.op, member.dtype
        partial = Term(source.fresh("partial"), frozenset([row]))
        identity = scalars.filled(ir.identity_of(op, dtype), dtype, (tile.rows, tile.columns))
        source.line(f"{partial} = {identity}")
        with self._columns(tile, fused) as column:
            term = fused.element(member.inputs[0], self.group.operand_positions[member])
            updated = scalars.operation(op, dtype).format(partial, term)
            if inside := source.mask([column]):
                updated = f"tl.where({inside}, {updated}, {partial})"
            source.line(f"{partial} = {updated}")
        return source.let(combine(scalars.fold_columns(op, dtype), partial))
