"""Flash attention: the softmax is kept up to date as the keys go by, a tile at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, reachable
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.dims import Dim, Index

# The peak is subtracted before the change to base 2: a mask of -3.4e38 would overflow otherwise.
_UPDATE = """\
new_peak = tl.maximum(peak, tl.max({scores}, 1)[:, None])
shift = tl.where(new_peak == float('-inf'), 0.0, new_peak)
weights = tl.exp2(subtract({scores}, shift) * {log2e})
decay = tl.exp2((peak - shift) * {log2e})
mass = mass * decay + tl.sum(weights, 1)[:, None]
total = tl.dot(weights.to({values}.dtype), {values}, total * decay, '{precision}')
peak = new_peak"""


class Attention(TritonTemplate):
    """A tile's rows are queries and its columns are keys."""

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def problem(self) -> str:
        q, k, *_ = self.group.anchor.inputs
        heads = dims.product(q.shape[:-2])
        return f"{heads} heads of {q.shape[-1]}, {q.shape[-2]} queries, {k.shape[-2]} keys"

    def size_classes(self) -> SizeClasses[Tile]:
        q = self.group.anchor.inputs[0]
        if not self._has_tensor_cores:
            return SizeClasses((self._fitted(Tile(16, 32, stages=2)),))
        # Short tiles are for when tall ones would leave most of the device idle.
        few, many = self._fitted(Tile(16, 64, stages=2)), self._fitted(Tile(64, 128))
        ladder = [(32 * self.target.processors, few), (math.inf, many)]
        return reachable(dims.product(q.shape[:-1]), ladder)

    def candidates(self) -> Sequence[Tile]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Tile]:
        tallest = covering_width(self.group.anchor.shape[-2], 16, 128)
        if self._has_tensor_cores:
            heights, widths = [(16, 2), (16, 4), (32, 4), (64, 4), (128, 8)], [32, 64, 128]
        else:
            heights, widths = [(16, 4), (32, 4), (32, 8)], [16, 32]
        tiles = (
            self._fitted(Tile(rows, columns, warps=warps, stages=stages))
            for (rows, warps), columns, stages in itertools.product(heights, widths, (1, 2))
            if rows <= tallest
        )
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    @property
    def _has_tensor_cores(self) -> bool:
        return self.uses_tensor_cores(self.group.anchor.inputs[0].dtype)

    def _fitted(self, tile: Tile) -> Tile:
        """Shrink `tile` until its operands fit in shared memory."""
        q, k, v, *extras = self.group.anchor.inputs
        key_width, value_width = (covering_width(x.shape[-1], 16, 256) for x in (k, v))
        tile = replace(tile, columns=covering_width(k.shape[-2], 16, tile.columns))
        masks = sum(x.dtype.itemsize for x in extras if ir.uniform(x) is None)
        while tile.columns > 16 or tile.rows > 16:
            streamed = (tile.stages + 1) * tile.columns * (key_width + value_width)
            held = tile.rows * (key_width + value_width + tile.columns)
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

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor = fused.source, self.group.anchor
        assert isinstance(anchor.op, ir.Attention)
        q, k, v, *_ = anchor.inputs
        *batch, query, channel = self.group.loops
        queries, keys = q.shape[-2], k.shape[-2]
        key_width, value_width = (covering_width(x.shape[-1], 16, 256) for x in (k, v))

        counts = dims.product(q.shape[:-2]), dims.ceildiv(queries, tile.rows)
        head, query_tile = source.block(*counts)
        row = source.lane("row", 0, tile.rows, query_tile, queries)
        inner = source.lane("inner", 1, key_width, 0, k.shape[-1])
        outer = source.lane("outer", 1, value_width, 0, v.shape[-1])
        fused.bind(batch, head)
        fused.bind([query], row.expr)
        fused.bind([channel], outer.expr)

        q_tile = fused.tile(q, (*batch, query, inner.expr), (row, inner))
        source.line(f"peak = tl.full(({tile.rows}, 1), float('-inf'), tl.float32)")
        source.line(f"mass = tl.zeros(({tile.rows}, 1), tl.float32)")
        source.line(f"total = tl.zeros(({tile.rows}, {value_width}), tl.float32)")
        with source.loop("step", dims.ceildiv(keys, tile.columns)) as step:
            down = source.lane("down", 0, tile.columns, step, keys)
            across = source.lane("across", 1, tile.columns, step, keys)
            k_tile = fused.tile(k, (*batch, down.expr, inner.expr), (down, inner))
            v_tile = fused.tile(v, (*batch, down.expr, channel), (down, outer))
            product = f"tl.dot({q_tile}, tl.trans({k_tile}), None, '{self.dot_precision}')"
            scores = source.let(Term(product, frozenset([row, across])))
            scores = fused.adjust_scores(scores, (*batch, query, across.expr))
            if inside := source.mask([across]):
                scores = source.let(combine("tl.where({}, {}, float('-inf'))", inside, scores))
            update = _UPDATE.format(
                scores=scores, values=v_tile, log2e=math.log2(math.e), precision=self.dot_precision
            )
            for line in update.splitlines():
                source.line(line)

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
