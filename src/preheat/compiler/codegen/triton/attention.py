"""Flash attention: the softmax is kept up to date as the keys go by, a tile at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention_scores import adjust_scores
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements, reachable
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.dims import Dim, Index
from preheat.plan import GpuTarget

LOG2_E = math.log2(math.e)


def head_width(x: ir.Value) -> int:
    return covering_width(x.shape[-1], 16, 256)


class FlashTemplate(TritonTemplate):
    """A block holds a tile's rows, which are usually queries, and the columns go by."""

    TALL: ClassVar[Tile] = Tile(64, 128)
    """The tile for when there is work enough."""
    HELD: ClassVar[int] = 1
    """How many times over shared memory has to hold the rows."""

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        """q, k and v, then whatever is read for every score."""
        return self.group.anchor.inputs

    @property
    def problem(self) -> str:
        q, k, *_ = self.operands
        heads = dims.product(q.shape[:-2])
        return f"{heads} heads of {q.shape[-1]}, {q.shape[-2]} queries, {k.shape[-2]} keys"

    def size_classes(self) -> SizeClasses[Tile]:
        q = self.operands[0]
        if not self._has_tensor_cores:
            return SizeClasses((self._fitted(Tile(16, 32, stages=2)),))
        # Short tiles are for when tall ones would leave most of the device idle.
        few, many = self._fitted(Tile(16, 128, stages=2)), self._fitted(self.TALL)
        ladder = [(32 * self.target.processors, few), (math.inf, many)]
        return reachable(dims.product(q.shape[:-1]), ladder)

    def candidates(self) -> Sequence[Tile]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Tile]:
        tallest = covering_width(self.operands[0].shape[-2], 16, 128)
        if self._has_tensor_cores:
            heights, widths = [(16, 2), (16, 4), (32, 4), (64, 4), (128, 8)], [32, 64, 128]
        else:
            heights, widths = [(16, 4), (32, 4), (32, 8)], [16, 32]
        depths = sorted({2, self.TALL.stages})
        tiles = (
            self._fitted(Tile(rows, columns, warps=warps, stages=stages))
            for (rows, warps), columns, stages in itertools.product(heights, widths, depths)
            if rows <= tallest
        )
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    @property
    def _has_tensor_cores(self) -> bool:
        return self.uses_tensor_cores(self.operands[0].dtype)

    def _fitted(self, tile: Tile) -> Tile:
        """Shrink `tile` until its operands fit in shared memory."""
        q, k, v, *extras = self.operands
        key_width, value_width = head_width(k), head_width(v)
        tile = replace(tile, columns=covering_width(k.shape[-2], 16, tile.columns))
        masks = sum(x.dtype.itemsize for x in extras if ir.uniform(x) is None)
        while tile.columns > 16 or tile.rows > 16:
            streamed = (tile.stages + 1) * tile.columns * (key_width + value_width)
            held = self.HELD * tile.rows * (key_width + value_width + tile.columns)
            staged = tile.stages * tile.rows * tile.columns * masks
            if (streamed + held) * q.dtype.itemsize + staged <= self.target.shared_bytes:
                break
            if tile.columns >= tile.rows:
                tile = replace(tile, columns=tile.columns // 2)
            else:
                tile = replace(tile, rows=tile.rows // 2)
        # The widest float32 heads on the smallest cards, whose scalar products take any height.
        least = 16 * (2 * key_width + value_width + 16) * q.dtype.itemsize
        return replace(tile, rows=8) if least > self.target.shared_bytes else tile

    def start_softmax(self, source: Source, tile: Tile, value_width: int) -> None:
        source.line(f"peak = tl.full(({tile.rows}, 1), float('-inf'), tl.float32)")
        source.line(f"mass = tl.zeros(({tile.rows}, 1), tl.float32)")
        source.line(f"total = tl.zeros(({tile.rows}, {value_width}), tl.float32)")

    def update_softmax(self, source: Source, highest: str, weights: str) -> None:
        """`weights` may mention `shift`. What was summed before is to be multiplied by `decay`."""
        source.line(f"new_peak = tl.maximum(peak, {highest})")
        source.line("shift = tl.where(new_peak == float('-inf'), 0.0, new_peak)")
        source.line(f"weights = {weights}")
        source.line(f"decay = tl.exp2((peak - shift) * {LOG2_E})")
        source.line("mass = mass * decay + tl.sum(weights, 1)[:, None]")
        source.line("peak = new_peak")


@implements(ir.Attention, on=GpuTarget)
class Attention(FlashTemplate):
    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor = fused.source, self.group.anchor
        assert isinstance(anchor.op, ir.Attention)
        q, k, v, *_ = anchor.inputs
        *batch, query, channel = self.group.loops
        queries, keys = q.shape[-2], k.shape[-2]
        key_width, value_width = head_width(k), head_width(v)

        counts = dims.product(q.shape[:-2]), dims.ceildiv(queries, tile.rows)
        head, query_tile = source.block(*counts)
        row = source.tile_axis("row", 0, tile.rows, query_tile, queries)
        inner = source.tile_axis("inner", 1, key_width, 0, k.shape[-1])
        outer = source.tile_axis("outer", 1, value_width, 0, v.shape[-1])
        fused.bind(batch, head)
        fused.bind([query], row.expr)
        fused.bind([channel], outer.expr)

        q_tile = fused.tile(q, (*batch, query, inner.expr), (row, inner))
        self.start_softmax(source, tile, value_width)
        with source.loop("step", dims.ceildiv(keys, tile.columns)) as step:
            down = source.tile_axis("down", 0, tile.columns, step, keys)
            across = source.tile_axis("across", 1, tile.columns, step, keys)
            k_tile = fused.tile(k, (*batch, down.expr, inner.expr), (down, inner))
            v_tile = fused.tile(v, (*batch, down.expr, channel), (down, outer))
            product = f"tl.dot({q_tile}, tl.trans({k_tile}), None, '{self.dot_precision}')"
            scores = source.let(Term(product, frozenset([row, across])))
            scores = adjust_scores(fused, scores, (*batch, query, across.expr))
            if inside := source.mask([across]):
                scores = source.let(combine("tl.where({}, {}, float('-inf'))", inside, scores))
            # The shift comes before the change to base 2, or a mask of -3.4e38 would overflow.
            weights = f"tl.exp2(subtract({scores}, shift) * {LOG2_E})"
            self.update_softmax(source, f"tl.max({scores}, 1)[:, None]", weights)
            operands = f"weights.to({v_tile}.dtype), {v_tile}, total * decay"
            source.line(f"total = tl.dot({operands}, '{self.dot_precision}')")

        # A row with nothing to attend to has a mass of 0, and so gives NaN, as softmax does.
        result = "total * (1 / mass)"
        if anchor.op.nan_to_zero:
            unweighted = self._times_zero(fused, outer, value_width)
            result = f"tl.where(mass > 0, {result}, tl.where(mass == 0, total, {unweighted}))"
        elif not dims.proves_at_least(keys, 1):
            result = f"tl.where({source.formula(keys)} > 0, {result}, 0.0)"
        fused.provide(anchor, source.let(Term(result, frozenset([row, outer]))))
        fused.finish()
        return dims.product(counts)

    def _times_zero(self, fused: TritonFused, outer: Index, width: int) -> str:
        """The result for a row whose NaN weights become zeros: NaN where a value is not finite.

        Such rows are rare, so they pay for a second pass and the main loop pays nothing.
        """
        source, v = fused.source, self.group.anchor.inputs[2]
        *batch, _, channel = self.group.loops
        source.line(f"unweighted = tl.zeros((1, {width}), tl.float32)")
        spoiled = "tl.sum(tl.sum((mass != mass).to(tl.int32), 1), 0) > 0"
        with source.loop("key", v.shape[-2], needed=spoiled) as key:
            row = fused.tile(v, (*batch, key, channel), [outer])
            source.line(f"unweighted += {row}.to(tl.float32) * 0")
        return "unweighted"
