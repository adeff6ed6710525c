"""The main loop of training's attention: a block holds some rows, and the columns go by.

Rows are queries and columns are keys, or the other way round. Tiles that the mask hides are
skipped, and those that it shows whole are not tested.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.triton.attention import LOG2_E
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Value
from preheat.compiler.ir.dropout import MULTIPLIERS, threshold
from preheat.compiler.ir.heavy import tile_source
from preheat.dims import Dim, Index, Shape
from preheat.dtypes import DType

_BY_THREAD = 0b110
"""The bits of a column's position that differ among threads. The rest fold into constants."""


class Turn(NamedTuple):
    """One tile of columns, as axes for the operands and for the scores."""

    step: Dim
    down: Index
    across: Index
    is_edge: Term | None
    """Whether some row may not see all of it."""


@dataclass(frozen=True)
class Sweep:
    template: TritonTemplate
    tile: Tile
    fused: TritonFused
    op: ir.Attend | ir.AttendBackward
    scoring: ir.Scoring
    sight: ir.Sight
    head: Shape
    """The position along the first two axes of the scores."""
    row_tile: Dim
    row: Index
    rows_are_keys: bool = False

    @property
    def columns(self) -> Dim:
        return self.scoring.shape[2 if self.rows_are_keys else 3]

    def read(self, value: Value, column: Dim = 0) -> Term:
        """From an operand that broadcasts to the scores."""
        return self.fused.element(value, self._position(value, self.row.expr, column))

    @contextmanager
    def turns(self, *, skips: bool = True) -> Iterator[Turn]:
        source, width = self.fused.source, self.tile.columns
        first, clear_stop = (self._end(x, "min") for x in (self.sight.first, self.sight.clear_stop))
        stop, clear_first = (self._end(x, "max") for x in (self.sight.stop, self.sight.clear_first))
        steps = dims.ceildiv(self.columns, width)
        start, stop = self._steps(first, stop) if skips else (Term("0"), source.formula(steps))
        if self._has_columns:
            # If it cannot tell that the loop runs, ptxas makes each matrix instruction wait.
            source.line(f"tl.assume(tl.cast({start}, tl.int32) < {stop})")
        counter = Index(source.fresh("step"), steps)
        with source.nested(f"for {counter} in range({start}, {stop}):", counter) as step:
            down = source.tile_axis(source.fresh("down"), 0, width, step, self.columns)
            across = source.tile_axis(source.fresh("across"), 1, width, step, self.columns)
            left = source.formula(step * width)
            outside = f"({{0}} < {{1}}) | ({{0}} + {width} > {{2}})"
            is_edge = combine(outside, left, clear_first, clear_stop)
            is_open = ir.uniform(self.scoring.mask) == 1 and not source.mask([across])
            yield Turn(step, down, across, None if is_open else is_edge)

    def product(self, held: Term, passing: Term, turn: Turn) -> Term:
        """`held @ passing.T`."""
        zeros = f"tl.zeros(({self.tile.rows}, {self.tile.columns}), tl.float32)"
        flipped = combine("tl.trans({})", passing)
        product = self.template.multiply_add(held, flipped, zeros, self.scoring.q.dtype)
        return self.variable("product", product, self.row, turn.across)

    def accumulate(self, total: str, weights: Term | str, passing: Term) -> str:
        """`total + weights @ passing`."""
        rounded = Term(f"{weights}.to({passing}.dtype)")
        return self.template.multiply_add(rounded, passing, total, self.scoring.q.dtype)

    def variable(self, stem: str, code: str, *axes: Index) -> Term:
        """One that may be assigned again."""
        name = Term(self.fused.source.fresh(stem), frozenset(axes))
        self.fused.source.line(f"{name} = {code}")
        return name

    @property
    def unit(self) -> float:
        """What `scores` have yet to be multiplied by."""
        return 1.0 if self._scales_first else self.op.scale

    def scores(self, held: Term, passing: Term, turn: Turn) -> Term:
        scores = self.product(held, passing, turn)
        if self._scales_first:
            bias = self.read(self.scoring.bias, turn.across.expr)
            self.fused.source.line(f"{scores} = {scores} * {self.op.scale} + {bias}.to(tl.float32)")
        return scores

    def relative(self, scores: Term, column: Dim = 0) -> Term:
        """`scores` less the peak of the bias, which is what the log-sum-exp is measured from."""
        if ir.uniform(self.scoring.bias) == 0:
            return scores
        return combine("subtract({}, {})", scores, self.read(self.scoring.bias_peak, column))

    def exponential(self, scores: Term, shift: str) -> str:
        """`exp(scores * unit - shift)`."""
        if self._scales_first:
            # A bias of -3.4e38 would overflow if the base were changed first.
            return f"tl.exp2(subtract({scores}, {shift}) * {LOG2_E})"
        return f"tl.exp2({scores} * {self.unit * LOG2_E} - {shift} * {LOG2_E})"

    @property
    def _scales_first(self) -> bool:
        """Otherwise the scale and the change to base 2 are one multiply-add with the shift."""
        return ir.uniform(self.scoring.bias) != 0 or self.op.scale <= 0

    def hide(self, block: Term, fill: str, turn: Turn) -> None:
        """Overwrite the elements that are masked, or overhang."""
        if turn.is_edge is None:
            return
        by_formula = isinstance(self.sight.first.op, ir.Iota)
        source = self.fused.source
        edge = Index(source.fresh("edge"), dims.ceildiv(self.columns, self.tile.columns))
        with source.nested(f"if {turn.is_edge}:", edge) as step:
            source.line(f"{edge} = {source.formula(turn.step)}")
            seen = self._is_in_range(turn) if by_formula else self._has_bit(step)
            source.line(f"{block} = tl.where({seen}, {block}, {fill})")

    def _is_in_range(self, turn: Turn) -> str:
        source = self.fused.source
        first, stop = (source.formula(self._formula(x, self.row.expr)) for x in self.sight[:2])
        place = source.formula(turn.across.expr)
        return f"({place} < {stop})" + (f" & ({place} >= {first})" if first.code != "0" else "")

    def _has_bit(self, step: Dim) -> str:
        width, left = self.tile.columns, step * self.tile.columns
        offset = f"tl.arange(0, {width})[None, :]"
        first, skipped = dims.floordiv(left, 32), self.fused.source.formula(dims.mod(left, 32))
        word = f"{self.read(self.sight.bits, first)} >> {skipped}"
        for n in range(1, width // 32):
            word = f"tl.where({offset} < {32 * n}, {word}, {self.read(self.sight.bits, first + n)})"
        return (
            f"(({word}) >> ({offset} & {_BY_THREAD})) & (1 << ({offset} & {31 - _BY_THREAD})) != 0"
        )

    def dropped(self, block: Term, turn: Turn, zero: str = "0.0") -> Term:
        """With zeros for the weights that dropout takes. The others are not yet scaled."""
        if self.op.rate == 0:
            return block
        source, width = self.fused.source, self.tile.columns
        of_head, *lots = self.scoring.lots
        of_rows, of_columns = lots[::-1] if self.rows_are_keys else lots
        held = source.let(combine("{} * {}", *map(self.read, (of_head, of_rows))))
        # A column's lot is a power, and so a product over the bits of its position.
        multiplier = MULTIPLIERS[not self.rows_are_keys]

        def factor(bits: int) -> Term:
            powers = (
                f"tl.where(tl.arange(0, {width})[None, :] & {bit} != 0, "
                f"{self.fused.number(pow(multiplier, bit, 2**32), DType.UINT32)}, {one})"
                for bit in (1 << n for n in range(width.bit_length() - 1))
                if bit & bits
            )
            return source.let(Term(" * ".join(powers)))

        one, limit = (self.fused.number(x, DType.UINT32) for x in (1, threshold(self.op.rate)))
        moved = self.read(of_columns, turn.step * width)
        kept = f"{held} * {moved} * {factor(_BY_THREAD)} * {factor(~_BY_THREAD)} >= {limit}"
        return self.variable("dropped", f"tl.where({kept}, {block}, {zero})", *block.axes)

    def read_both(self, first: Value, second: Value, turn: Turn) -> tuple[Term, Term]:
        """Two numbers for each query.

        Triton has every thread fetch its own copy of a vector that is shorter than the block, an
        element at a time. Interleaved, and padded if need be, the two are fetched once.
        """
        fused, source, column = self.fused, self.fused.source, turn.across.expr
        stored = {read.value for read in fused.group.reads}
        is_staged = self.rows_are_keys and self.template.target.architecture.has_async_copies
        if not is_staged or not stored.issuperset(map(tile_source, (first, second))):
            return self.read(first, column), self.read(second, column)
        addresses = []
        for value in (first, second):
            buffer, offset, _ = fused.locate(value, self._position(value, 0, column))
            start = source.spread(source.formula(fused.bound(offset)), [turn.across])
            addresses.append(f"({source.pointer(buffer, DType.FLOAT32)} + {start})[:, :, None]")
        slots = max(2, 32 * self.tile.warps // self.tile.columns)
        slot = f"tl.arange(0, {slots})[None, None, :]"
        inside = source.mask([turn.across])
        mask = f"({slot} < 2)" + (f" & {inside}[:, :, None]" if inside else "")
        picked = f"tl.where({slot} == 0, {', '.join(addresses)})"
        both = self.variable("both", f"tl.load({picked}, {mask}, 0)")
        while (slots := slots // 2) > 1:
            halves = f"tl.reshape({both}, (1, {self.tile.columns}, 2, {slots}))"
            both = self.variable("both", f"tl.split(tl.permute({halves}, (0, 1, 3, 2)))[0]")
        left, right = (self.variable("part", f"tl.split({both})[{n}]", turn.across) for n in (0, 1))
        return left, right

    @property
    def _has_columns(self) -> bool:
        return self.columns == self.row.extent or dims.proves_at_least(self.columns, 1)

    def _steps(self, first: Term, stop: Term) -> tuple[Term, Term]:
        """The tiles of columns to visit. If there are any, that is at least one."""
        source, width = self.fused.source, self.tile.columns
        stop = combine("tl.minimum({}, {})", stop, source.formula(self.columns))
        if self._has_columns:
            first = source.let(
                combine("tl.minimum({}, {})", first, source.formula(self.columns - 1))
            )
            stop = combine("tl.maximum({}, {} + 1)", stop, first)
        ends = combine(f"{{}} // {width}", first), combine(f"({{}} + {width - 1}) // {width}", stop)
        return source.let(ends[0]), source.let(ends[1])

    def _end(self, end: Value, fold: str) -> Term:
        """The least or the greatest of an end of the sight, among the tile's rows."""
        source, top = self.fused.source, self.row_tile * self.tile.rows
        bottom = dims.minimum(top + self.tile.rows, self.row.extent) - 1
        both = (self.fused.element(end, self._position(end, row, 0)) for row in (top, bottom))
        return source.let(combine(f"tl.{fold}imum({{}}, {{}}).to(tl.{source.index_type})", *both))

    def _formula(self, end: Value, row: Dim) -> Dim:
        assert isinstance(end.op, ir.Iota)
        return self.fused.bound(ir.at([end.op.formula], end.shape, self._position(end, row, 0))[0])

    def _position(self, value: Value, row: Dim, column: Dim) -> Shape:
        position = (*self.head, *((column, row) if self.rows_are_keys else (row, column)))
        return ir.broadcast_position(value, position)
