"""The first stage of a split reduction. Each block reduces a run of rows to one partial result.

It may be a row kernel too, so a norm's backward pass gives all three gradients from one read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.reduction import Reduction
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.ir import Value
from preheat.compiler.schedule.join import LONGEST_RESIDENT_ROW
from preheat.dims import Dim, Index, Shape
from preheat.plan import GpuTarget

_VECTOR = 4
_ELEMENTS = 4096
"""The elements of one iteration. Blocks are few, so each needs many loads in flight."""


@implements(ir.PartialReduce, on=GpuTarget)
class PartialReduction(Reduction):
    @property
    def problem(self) -> str:
        return f"{super().problem}, in {self.group.partials[0].shape[0]} parts"

    @cached_property
    def _kept(self) -> Shape:
        return self.group.spanned

    @cached_property
    def _folded(self) -> Shape:
        return tuple(x for x in self.schedule.layout.loops(self.group) if x not in self._kept)

    @property
    def _run(self) -> Dim:
        op = self.group.partials[0].op
        assert isinstance(op, ir.PartialReduce)
        return op.run

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses((self._sized(_ELEMENTS, 32),))

    def candidates(self) -> Sequence[Tile]:
        tiles = (
            self._sized(_ELEMENTS * n // 4, each) for n in (4, 1, 2, 8) for each in (32, 16, 8)
        )
        return list(dict.fromkeys(tiles))

    def _sized(self, elements: int, each: int) -> Tile:
        step = dims.content(self._run)
        tallest = step & -step
        if self.group.reduced:
            widest = LONGEST_RESIDENT_ROW
        elif self.schedule.layout.loops(self.group)[-1] in self._folded:
            widest = 1024
            if len(self.group.members) == 1:  # It has registers to spare.
                elements, each = 2 * elements, 2 * each
        else:
            widest = max(1, elements // tallest)
        columns = covering_width(self._length, 1, widest)
        return self._tile(min(tallest, max(1, elements // columns)), columns, each)

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, partials = fused.source, self.group.partials
        counts = partials[0].shape[0], dims.ceildiv(self._length, tile.columns)
        part, column_tile = source.block(*counts)
        self._column = source.tile_axis("column", 1, tile.columns, column_tile, self._length)
        fused.bind(self._folded, self._column.expr)
        fused.bind(self.group.members[partials[0]][:1], part)

        # The threads of a wide tile each hold whole columns, and fold them at no cost.
        is_wide = tile.columns >= tile.warps * self.target.architecture.lanes * _VECTOR
        shape = (1 if is_wide else tile.rows, tile.columns)
        totals = {x: Term(source.fresh("total"), frozenset([self._column])) for x in partials}
        for member, total in totals.items():
            source.line(f"{total} = {scalars.filled(_identity(member), member.dtype, shape)}")
        iterations = dims.floordiv(self._run, tile.rows)
        left = dims.ceildiv(self._rows, tile.rows) - part * iterations
        with source.loop("iteration", dims.minimum(iterations, left)) as iteration:
            row = source.tile_axis("row", 0, tile.rows, part * iterations + iteration, self._rows)
            fused.bind(self._kept, row.expr)
            self._reduce_rows(tile, row, fused)
            terms = [self._term(member, row, tile, fused) for member in partials]
            fused.store(x for x in self.group.stores if x not in partials)
            for (member, total), term in zip(totals.items(), terms, strict=True):
                more = _fold(member, term, fused) if is_wide else term
                updated = scalars.operation(_op(member), member.dtype).format(total, more)
                source.line(f"{total} = {updated}")
        for member, total in totals.items():
            fused.provide(member, total if is_wide else _fold(member, total, fused))
        fused.store(partials)
        return dims.product(counts)

    @contextmanager
    def _columns(self, tile: Tile, fused: TritonFused) -> Iterator[Index]:
        yield self._column

    def _term(self, member: Value, row: Index, tile: Tile, fused: TritonFused) -> Term:
        """A tile of what `member` reduces, with the identity wherever it overhangs."""
        source = fused.source
        term = fused.element(member.inputs[0], self.group.operand_positions[member])
        if inside := source.mask([row]):
            identity = fused.number(_identity(member), member.dtype)
            term = source.let(combine("tl.where({}, {}, {})", inside, term, identity))
        whole = f"tl.broadcast_to({term}, ({tile.rows}, {tile.columns}))"
        axes = frozenset([row, self._column])
        return term if axes <= term.axes else source.let(Term(whole, term.axes | axes))


def _op(partial: Value) -> ir.Op:
    assert isinstance(partial.op, ir.PartialReduce)
    return partial.op.op


def _identity(partial: Value) -> float:
    return ir.identity_of(_op(partial), partial.dtype)


def _fold(partial: Value, term: Term, fused: TritonFused) -> Term:
    return fused.source.let(combine(scalars.fold(_op(partial), partial.dtype, 0), term))
