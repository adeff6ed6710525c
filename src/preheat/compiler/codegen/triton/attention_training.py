"""Flash attention for training. The backward kernel makes the weights again, a tile at a time."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.compiler.codegen.triton.attention import FlashTemplate, head_width
from preheat.compiler.codegen.triton.attention_sweep import Sweep, Turn
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.ir import Value
from preheat.compiler.ir.dropout import boost
from preheat.dims import Dim, Index
from preheat.plan import GpuTarget


def widest_head_bytes(target: GpuTarget) -> int:
    """The smallest tile of the backward kernel keeps 16 rows of six operands in shared memory."""
    return 1 << (target.shared_bytes // (16 * 6) - 1).bit_length() - 1


class _Training(FlashTemplate):
    @property
    @abstractmethod
    def scoring(self) -> ir.Scoring: ...

    @property
    def operands(self) -> tuple[Value, ...]:
        q, k, v, bias, *_ = self.scoring
        return q, k, v, bias

    def size_classes(self) -> SizeClasses[Tile]:
        """Training has work enough for tall tiles, and a second class would delay its start."""
        return SizeClasses(super().size_classes().choices[-1:])

    @property
    def sharers(self) -> Dim:
        """How many heads have the same keys and values."""
        return dims.floordiv(self.scoring.q.shape[1], self.scoring.k.shape[1])


@implements(ir.Attend, on=GpuTarget)
class Attend(_Training):
    TALL = Tile(64, 64, stages=3)

    @property
    def scoring(self) -> ir.Scoring:
        return ir.Scoring(*self.group.anchor.inputs)

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor, scoring = fused.source, self.group.anchor, self.scoring
        assert isinstance(anchor.op, ir.Attend)
        q, k, v, *_ = scoring
        counts = (*q.shape[:2], dims.ceildiv(q.shape[2], tile.rows))
        batch, head, order = source.block(*counts)
        # Under a causal mask the last queries have the most work, so they start first.
        row_tile = counts[2] - 1 - order
        row = source.tile_axis("row", 0, tile.rows, row_tile, q.shape[2])
        inner = source.tile_axis("inner", 1, head_width(k), 0, k.shape[3])
        outer = source.tile_axis("outer", 1, head_width(v), 0, v.shape[3])
        for loop, place in zip(self.group.loops, (batch, head, row.expr, outer.expr), strict=True):
            fused.bind([loop], place)

        sweep = Sweep(
            self, tile, fused, anchor.op, scoring, scoring.sight, (batch, head), row_tile, row
        )
        group = dims.floordiv(head, self.sharers)
        q_tile = fused.tile(q, (batch, head, row.expr, inner.expr), (row, inner))
        self.start_softmax(source, tile, head_width(v))
        with sweep.turns() as turn:
            down = turn.down
            k_tile = fused.tile(k, (batch, group, down.expr, inner.expr), (down, inner))
            v_tile = fused.tile(v, (batch, group, down.expr, outer.expr), (down, outer))
            scores = sweep.scores(q_tile, k_tile, turn)
            sweep.hide(scores, "float('-inf')", turn)
            highest = f"tl.max({scores}, 1)[:, None] * {sweep.unit}"
            self.update_softmax(source, highest, sweep.exponential(scores, "shift"))
            # A constant zero would be selected after rounding, from the halves of registers.
            weights = sweep.dropped(Term("weights", scores.axes), turn, zero="decay * 0")
            source.line(f"total = {sweep.accumulate('total * decay', weights, v_tile)}")

        result = f"total * tl.where(mass == 0, 0.0, {boost(anchor.op.rate)} / mass)"
        if out := self.group.results.get(0):
            fused.provide(out, source.let(Term(result, frozenset([row, outer]))))
        if log_sum_exp := self.group.results.get(1):
            peak = sweep.relative(Term("peak", frozenset([row])))
            fused.provide(log_sum_exp, source.let(combine("{} + tl.log(mass)", peak)))
        fused.finish()
        return dims.product(counts)


@implements(ir.AttendBackward, on=GpuTarget)
class AttendBackward(_Training):
    """A block takes a tile of keys past the queries, then a tile of queries past the keys.

    That makes the weights twice. In return no two blocks add to one sum, so equal inputs give equal
    bits, and under a causal mask all blocks have the same work.
    """

    TALL = Tile(64, 32, stages=3)
    HELD = 2

    @property
    def kind(self) -> str:
        return "attention_backward"

    @property
    def scoring(self) -> ir.Scoring:
        return ir.Backward.of(self.group.anchor).scoring

    @property
    def _op(self) -> ir.AttendBackward:
        assert isinstance(self.group.anchor.op, ir.AttendBackward)
        return self.group.anchor.op

    def most_registers(self, tile: Tile) -> int:
        """Left alone, ptxas takes some that it hardly needs, which keeps a third block out."""
        q, k, v, bias = self.operands
        sums = tile.rows * (head_width(k) + head_width(v) + 2 * tile.columns) // (32 * tile.warps)
        is_light = q.dtype.is_half and ir.uniform(bias) == 0 and sums <= 96
        return 168 if is_light and self.target.name == "sm_90" else 0

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, scoring, op = fused.source, self.scoring, self._op
        k, v = scoring.k, scoring.v
        length = self.group.anchor.shape[1]
        counts = (*k.shape[:2], dims.ceildiv(length, tile.rows))
        batch, group, row_tile = source.block(*counts)
        row = source.tile_axis("row", 0, tile.rows, row_tile, length)
        axes = (
            source.tile_axis("inner", 1, head_width(k), 0, k.shape[3]),
            source.tile_axis("outer", 1, head_width(v), 0, v.shape[3]),
        )
        sweep = Sweep(self, tile, fused, op, scoring, scoring.sight, (batch, group), row_tile, row)
        if op.of_keys and 0 in self.group.results:
            self._write_keys(sweep, *axes)
        if op.of_queries:
            with source.loop("sharer", self.sharers) as sharer:
                head = group * self.sharers + sharer
                self._write_queries(replace(sweep, head=(batch, head)), group, *axes)
        return dims.product(counts)

    def _write_keys(self, by_group: Sweep, inner: Index, outer: Index) -> None:
        fused, row, (batch, group) = by_group.fused, by_group.row, by_group.head
        grad, (q, k, v, *_), sight, *_ = ir.Backward.of(self.group.anchor)
        k_tile = fused.tile(k, (batch, group, row.expr, inner.expr), (row, inner))
        v_tile = fused.tile(v, (batch, group, row.expr, outer.expr), (row, outer))
        dk, dv = self._zeros(by_group, "dk", k, inner), self._zeros(by_group, "dv", v, outer)
        with fused.source.loop("member", self.sharers) as sharer:
            head = (batch, group * self.sharers + sharer)
            sweep = replace(by_group, sight=sight, head=head, rows_are_keys=True)
            with sweep.turns() as turn:
                down = turn.down
                q_tile = fused.tile(q, (*head, down.expr, inner.expr), (down, inner))
                grad_tile = fused.tile(grad, (*head, down.expr, outer.expr), (down, outer))
                scores = sweep.scores(k_tile, q_tile, turn)
                pull = sweep.product(v_tile, grad_tile, turn)
                weights, dscores = self._through_softmax(sweep, turn, scores, pull)
                fused.source.line(f"{dv} = {sweep.accumulate(dv.code, weights, grad_tile)}")
                fused.source.line(f"{dk} = {sweep.accumulate(dk.code, dscores, q_tile)}")
        first = group + q.shape[1] * self._op.of_queries
        self._put(by_group, first, inner, dk, self._op.scale)
        self._put(by_group, first + k.shape[1], outer, dv, 1.0)

    def _write_queries(self, sweep: Sweep, group: Dim, inner: Index, outer: Index) -> None:
        fused, row, (batch, head) = sweep.fused, sweep.row, sweep.head
        grad, (q, k, v, *_), *_ = ir.Backward.of(self.group.anchor)
        q_tile = fused.tile(q, (batch, head, row.expr, inner.expr), (row, inner))
        grad_tile = fused.tile(grad, (batch, head, row.expr, outer.expr), (row, outer))
        dq = self._zeros(sweep, "dq", q, inner)
        with sweep.turns(skips=1 not in self.group.results) as turn:
            down = turn.down
            k_tile = fused.tile(k, (batch, group, down.expr, inner.expr), (down, inner))
            v_tile = fused.tile(v, (batch, group, down.expr, outer.expr), (down, outer))
            scores = sweep.scores(q_tile, k_tile, turn)
            pull = sweep.product(grad_tile, v_tile, turn)
            _, dscores = self._through_softmax(sweep, turn, scores, pull)
            if 1 in self.group.results:
                position = (batch, head, row.expr, turn.across.expr)
                fused.put(self.group.results[1], position, self._boosted(sweep, dscores, 1.0))
            fused.source.line(f"{dq} = {sweep.accumulate(dq.code, dscores, k_tile)}")
        if 0 in self.group.results:
            self._put(sweep, head, inner, dq, self._op.scale)

    def _through_softmax(
        self, sweep: Sweep, turn: Turn, scores: Term, pull: Term
    ) -> tuple[Term, Term]:
        """The weights that are kept and the scores' gradient, both without dropout's boost."""
        *_, log_sum_exp, mean_pull = ir.Backward.of(self.group.anchor)
        shift, mean = map(str, sweep.read_both(log_sum_exp, mean_pull, turn))
        if ir.uniform(sweep.scoring.bias) != 0:
            shift = f"tl.where({shift} == float('-inf'), 0.0, {shift})"
        relative = sweep.relative(scores, turn.across.expr)
        weights = sweep.variable("weights", sweep.exponential(relative, shift), *scores.axes)
        sweep.hide(weights, "0.0", turn)
        kept = sweep.dropped(weights, turn)
        dscores = f"{kept} * {pull} - {weights} * {mean}"
        if kept is weights:
            dscores = f"{weights} * ({pull} - {mean})"
        return kept, sweep.variable("dscores", dscores, *scores.axes)

    def _zeros(self, sweep: Sweep, stem: str, like: Value, channel: Index) -> Term:
        zeros = f"tl.zeros(({sweep.tile.rows}, {head_width(like)}), tl.float32)"
        return sweep.variable(stem, zeros, sweep.row, channel, *dims.indices(*sweep.head))

    def _boosted(self, sweep: Sweep, total: Term, factor: float) -> Term:
        return sweep.variable("result", f"{total} * {factor * boost(self._op.rate)}", *total.axes)

    def _put(self, sweep: Sweep, head: Dim, channel: Index, total: Term, factor: float) -> None:
        position = (sweep.head[0], sweep.row.expr, head, channel.expr)
        sweep.fused.put(self.group.results[0], position, self._boosted(sweep, total, factor))
