"""Row kernels: reductions and the elementwise work around them, such as softmax and norms.

A short row stays in registers. A long one is read again for each reduction, and for the stores,
but a softmax's maximum and sum share a pass (online softmax).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.reduction import RowTemplate
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements, reachable
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Op, Value
from preheat.compiler.schedule.group import extent
from preheat.compiler.schedule.join import LONGEST_RESIDENT_ROW
from preheat.compiler.schedule.roots import is_row_reduction
from preheat.dims import Dim, Index
from preheat.dtypes import FLOAT8, DType
from preheat.plan import GpuTarget

_MOST_LOADS_AHEAD = 12


@implements(ir.Reduce, on=GpuTarget)
class Reduction(RowTemplate[GpuTarget, Tile], TritonTemplate):
    @cached_property
    def _rows(self) -> Dim:
        return dims.product(map(extent, self._kept))

    @cached_property
    def _length(self) -> Dim:
        return dims.product(map(extent, self._folded))

    def size_classes(self) -> SizeClasses[Tile]:
        if self.schedule.layout.loops(self.group)[-1] in self._folded:
            if dims.proves_at_least(self._length, LONGEST_RESIDENT_ROW + 1):
                return SizeClasses((self._tile(1, 2048, 16),))
            resident = dims.proves_at_least(LONGEST_RESIDENT_ROW, self._length)
            columns = covering_width(self._length, 1, LONGEST_RESIDENT_ROW if resident else 1024)
            rows = covering_width(self._rows, 1, max(1, 1024 // columns))
            # Scaling to FP8 adds two reductions to a norm's. Fewer warps exchange less for each.
            each = 32 if any(x.dtype in FLOAT8 for x in self.group.stores) else 8
            return SizeClasses((self._tile(rows, columns, each),))
        widest = covering_width(self._length, 1, 512)
        if math.isfinite(dims.interval(self._length)[1]):
            return SizeClasses((self._across(widest),))
        return reachable(self._length, [(64, self._across(8)), (math.inf, self._across(widest))])

    def _across(self, columns: int) -> Tile:
        """For a reduction along an outer axis, with enough rows to fill a 32-byte sector."""
        return self._tile(covering_width(self._rows, 1, max(16, 2048 // columns)), columns, 16)

    def _tile(self, rows: int, columns: int, each: int) -> Tile:
        """A tile with about `each` elements for a thread."""
        warps = rows * columns // (self.target.architecture.lanes * each)
        return Tile(rows, columns, warps=min(max(warps, 1), 16))

    def candidates(self) -> Sequence[Tile]:
        rule = self.safe_choice()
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
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        blocks = dims.ceildiv(self._rows, tile.rows)
        row = fused.source.tile_axis("row", 0, tile.rows, fused.source.block(blocks)[0], self._rows)
        fused.bind(self._kept, row.expr)
        self._reduce_rows(tile, row, fused)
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
            column = source.tile_axis("column", 1, tile.columns, part, self._length)
            fused.bind(self._folded, column.expr)
            yield column

    def _reduce_rows(self, tile: Tile, row: Index, fused: TritonFused) -> None:
        pending = list(filter(is_row_reduction, self.group.members))
        is_resident = dims.proves_at_least(tile.columns, self._length)
        if pending and is_resident:
            self._load_ahead(tile, fused)
        while pending:
            member = pending.pop(0)
            row_sum = next((x for x in pending if self._is_softmax_pair(x, member)), None)
            if row_sum and not is_resident:
                pending.remove(row_sum)
                self._online_softmax(member, row_sum, tile, row, fused)
            else:
                fused.provide(member, self._reduce(member, tile, row, fused))

    def _load_ahead(self, tile: Tile, fused: TritonFused) -> None:
        """Prefetch the row's operands, since Triton moves no load above a reduction."""
        with self._columns(tile, fused):
            for value, position in list(dict.fromkeys(self.group.reads))[:_MOST_LOADS_AHEAD]:
                if fused.is_inside(value, position):
                    fused.element(value, position)
        if self.schedule.is_decoding and not self.target.is_amd:
            fused.source.line("keep_order()")  # Or a norm waits for its row, and then for its gain.

    def _is_softmax_pair(self, row_sum: Value, row_max: Value) -> bool:
        """Whether these are `sum(exp(x - row_max))` and `max(x)`."""
        assert isinstance(row_sum.op, ir.Reduce)
        (powers,), positions = row_sum.inputs, self.group.operand_positions
        if row_sum.op.op is not Op.ADD or row_max.op != ir.Reduce(Op.MAX, row_sum.op.axes):
            return False
        if not (powers.applies(Op.EXP) and powers.inputs[0].applies(Op.SUB)):
            return False
        x, shift = powers.inputs[0].inputs
        is_maximum = (
            shift.inputs == (row_max,) and shift.op == ir.unreduce(row_max, x, row_sum.op.axes).op
        )
        is_same = row_max.inputs == (x,) and positions[row_sum] == positions[row_max]
        return is_maximum and is_same and x.dtype is DType.FLOAT32

    def _online_softmax(
        self, row_max: Value, row_sum: Value, tile: Tile, row: Index, fused: TritonFused
    ) -> None:
        """Both reductions in one pass: the sum so far is rescaled whenever the maximum rises."""
        source, shape = fused.source, (tile.rows, 1)
        high, total = (
            Term(source.fresh(name), frozenset([row])) for name in ("row_max", "row_sum")
        )
        source.line(f"{high} = {scalars.filled(-math.inf, row_max.dtype, shape)}")
        source.line(f"{total} = {scalars.filled(0, row_max.dtype, shape)}")
        with self._columns(tile, fused) as column:
            x = fused.element(row_max.inputs[0], self.group.operand_positions[row_max])
            whole = f"tl.broadcast_to({x}, ({tile.rows}, {tile.columns}))"
            if inside := source.mask([column]):
                whole = f"tl.where({inside}, {whole}, float('-inf'))"
            source.line(f"{high}, {total} = add_powers({high}, {total}, {whole})")
        # Where all is masked, the sum is of exp(-inf + inf).
        is_blank = combine("({} == float('-inf')) & ({} > 0)", high, source.formula(self._length))
        fused.provide(row_max, high)
        fused.provide(
            row_sum, source.let(combine("tl.where({}, float('nan'), {})", is_blank, total))
        )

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
        return source.let(combine(scalars.fold(op, dtype, 1), partial))
