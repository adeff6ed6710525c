"""The forward half of training's attention, on the blocks that inference uses."""

from __future__ import annotations

import math

from preheat.compiler import ir
from preheat.compiler.codegen.llvm.attention import Attention, QueryBlock
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import Tile, Work
from preheat.compiler.codegen.template import implements
from preheat.compiler.ir import Op, Value
from preheat.compiler.ir.dropout import boost, threshold
from preheat.dims import Dim, Shape
from preheat.dtypes import DType
from preheat.plan import CpuTarget


@implements(ir.Attend, on=CpuTarget)
class Attend(Attention):
    """Each head must have keys and values of its own, if only as a view."""

    def write(self, tile: Tile, fused: LlvmFused) -> Work:
        return self.write_blocks(_Queries, tile, fused)


class _Queries(QueryBlock):
    @property
    def _op(self) -> ir.Attend:
        assert isinstance(self.fused.group.anchor.op, ir.Attend)
        return self.fused.group.anchor.op

    @property
    def _scoring(self) -> ir.Scoring:
        return ir.Scoring(*self.fused.group.anchor.inputs)

    def _read(self, value: Value, position: Shape) -> Val:
        return self.fused.element(value, ir.broadcast_position(value, position))

    def keys(self) -> tuple[Val, Val]:
        return self.covering(self._seen)

    def _seen(self, query: Dim) -> tuple[Val, Val]:
        position = (*self.fused.group.loops[:2], query, 0)
        return self._read(self._scoring.first, position), self._read(self._scoring.stop, position)

    def adjusted(self, products: Val, position: Shape) -> Val:
        scores, bias, mask = products * self._op.scale, self._scoring.bias, self._scoring.mask
        if ir.uniform(bias) != 0:
            scores += self._read(bias, position).to(DType.FLOAT32)
        if ir.uniform(mask) == 1:
            return scores
        return self._read(mask, position).select(scores, -math.inf)

    def weigh(self, first: Val, stop: Val) -> None:
        super().weigh(first, stop)
        if self._op.rate == 0:
            return
        fused, frame, scoring = self.fused, self.fused.frame, self._scoring
        *_, queries, keys = scoring.shape
        limit = fused.number(threshold(self._op.rate), DType.UINT32)
        for query in frame.vectors(queries, self.block * self.tile.vectors, self.tile.vectors):
            weights = frame.address(self.scores, query - frame.lane.expr - self.block * self.width)
            with frame.loop(keys, first, stop) as key:
                position = (*fused.group.loops[:2], query, key)
                by_head, by_query, by_key = (self._read(x, position) for x in scoring.lots)
                cell = weights + (frame.formula(key) - first) * self.width
                is_dropped = by_head * by_query * by_key < limit
                cell.store(is_dropped.select(0, cell.load(frame.lanes)))

    def normaliser(self, mass: Val, column: Dim) -> Val:
        fused = self.fused
        if log_sum_exp := fused.group.results.get(1):
            # Weights are twice the exponential.
            logarithm = fused.operation(Op.LOG, DType.FLOAT32, mass * 0.5)
            position = (*fused.group.loops[:3], 0)
            peak = fused.read(self.peak, column) - self._read(self._scoring.bias_peak, position)
            fused.provide(log_sum_exp, peak + logarithm)
        return mass.equals(0).select(0, boost(self._op.rate) / mass)
