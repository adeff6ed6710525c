"""Flash attention over a cache. A block visits only the keys that its queries see."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention_scores import cached_scores
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements, reachable
from preheat.compiler.codegen.triton import cached_parts
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.dims import Dim
from preheat.plan import GpuTarget

_UPDATE = f"""\
new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
shift = tl.where(new_peak == float('-inf'), 0.0, new_peak)
weights = tl.exp2((scores - shift) * {math.log2(math.e)})
decay = tl.exp2((peak - shift) * {math.log2(math.e)})
mass = mass * decay + tl.sum(weights, 1)[:, None]
peak = new_peak"""


@implements(ir.CachedAttention, on=GpuTarget)
class CachedAttention(TritonTemplate):
    """A tile's rows are queries, of all the heads that share keys. Its columns are keys."""

    version = 3

    @property
    def kind(self) -> str:
        return "attention"

    @property
    def problem(self) -> str:
        batch, heads, queries, depth = self.group.anchor.inputs[0].shape
        parts = f" in {self._op.parts} parts" if self._op.parts > 1 else ""
        return f"{batch * heads} caches of depth {depth}{parts}, {queries} queries each"

    @property
    def _op(self) -> ir.CachedAttention:
        assert isinstance(self.group.anchor.op, ir.CachedAttention)
        return self.group.anchor.op

    @property
    def _panels(self) -> list[int]:
        """Powers of two that between them cover a head. Two spare a head of 96 its padding."""
        depth = dims.evaluate(self.group.anchor.inputs[0].shape[-1], {})
        whole = covering_width(depth, 16, 512)
        rest = covering_width(depth - whole // 2, 16, 512)
        return [whole // 2, rest] if whole // 2 + rest < whole else [whole]

    @cached_property
    def _one_warp(self) -> Tile | None:
        """The tile for a token's few queries, if a warp can take a part from its registers."""
        dtype = self.group.anchor.inputs[0].dtype
        is_half = dtype.itemsize == 2 and self.uses_tensor_cores(dtype) and not self.target.is_amd
        return cached_parts.tile_for(self.group.anchor) if is_half and self._op.parts > 1 else None

    def size_classes(self) -> SizeClasses[Tile]:
        q = self.group.anchor.inputs[0]
        if self._one_warp:
            return SizeClasses((self._one_warp,))
        if not self.uses_tensor_cores(q.dtype):
            return SizeClasses((self._fitted(Tile(16, 32, stages=2)),))
        few, many = Tile(16, 64, warps=2, stages=2), Tile(64, 64, stages=3)
        if self._op.parts == 1:  # With all of a cache to go through, a deeper pipeline pays.
            few = Tile(16, 32, warps=2, stages=3)
        return reachable(q.shape[2], [(32, self._fitted(few)), (math.inf, self._fitted(many))])

    def candidates(self) -> Sequence[Tile]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Tile]:
        q = self.group.anchor.inputs[0]
        if self._one_warp:  # It gains among other kernels, and a search would time it alone.
            return [self._one_warp]
        heights, widths = [(16, 2), (16, 4), (64, 4), (128, 8)], [32, 64, 128]
        if not self.uses_tensor_cores(q.dtype):
            heights, widths = [(16, 4), (32, 8)], [16, 32]
        tiles = (
            self._fitted(Tile(rows, columns, warps=warps, stages=stages))
            for (rows, warps), columns, stages in itertools.product(heights, widths, (1, 2, 3))
            if rows <= covering_width(q.shape[2], 16, 128)
        )
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    def _fitted(self, tile: Tile) -> Tile:
        """Shrink `tile` until its operands fit in shared memory."""
        q, *_, bias, _ = self.group.anchor.inputs
        itemsize = q.dtype.itemsize if self.uses_tensor_cores(q.dtype) else 4
        while True:
            streamed = 2 * sum(self._panels) + (tile.rows if ir.uniform(bias) is None else 0)
            held = tile.rows * (sum(self._panels) + tile.columns)
            if (
                tile.stages * tile.columns * streamed + held
            ) * itemsize <= self.target.shared_bytes:
                return tile
            if tile.stages > 2:
                tile = replace(tile, stages=2)
            elif tile.columns > 16:
                tile = replace(tile, columns=tile.columns // 2)
            elif tile.rows > 16:
                tile = replace(tile, rows=tile.rows // 2)
            else:
                return replace(tile, stages=1, rows=16 if self.uses_tensor_cores(q.dtype) else 8)

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        if tile == self._one_warp:
            return cached_parts.Part(fused, tile).write(overlaps=self.target.has_pdl)
        source, anchor, op = fused.source, self.group.anchor, self._op
        q, k, v, last, _, sinks = anchor.inputs
        (batch, heads, queries, depth), keys = q.shape, k.shape[2]
        counts = dims.ceildiv(queries, tile.rows), batch, heads, op.parts
        from_the_end, *head, part = source.block(*counts)
        # Later queries see more keys, so their blocks start first.
        row = source.tile_axis("row", 0, tile.rows, counts[0] - 1 - from_the_end, queries)
        panels = [
            source.tile_axis(f"channel{number}", 1, width, number * self._panels[0] // width, depth)
            for number, width in enumerate(self._panels)
        ]
        down = source.tile_axis("down", 0, tile.columns, 0, tile.columns)
        across = source.tile_axis("across", 1, tile.columns, 0, tile.columns)
        query = (*head, row.expr)

        def for_each_row(term: Term, columns: int = 1) -> Term:
            shape = (tile.rows, columns)
            return source.let(Term(f"tl.broadcast_to({term}, {shape})", term.axes | {row}))

        end = combine("tl.minimum({} + 1, {})", fused.element(last, query), source.formula(keys))
        ends = for_each_row(source.let(end))
        is_query = source.mask([row]) or "True"
        soonest = f"-tl.max(tl.max(-tl.where({is_query}, {ends}, stop), 1), 0)"
        latest = f"tl.max(tl.max(tl.where({is_query}, {ends}, 0), 1), 0)"
        first, count = cached_parts.visited(source, anchor, soonest, latest, part)
        q_tiles = []
        for channel, width in zip(panels, self._panels, strict=True):
            elements = fused.element(q, (*query, channel.expr))
            if inside := source.mask([channel]):
                elements = source.let(combine("tl.where({}, {}, 0.0)", inside, elements))
            elements = for_each_row(elements, width)
            q_tiles.append(source.let(combine(f"{{}}.to(tl.{q.dtype})", elements)))
            source.line(f"total_{channel.name} = tl.zeros(({tile.rows}, {width}), tl.float32)")

        sink = for_each_row(fused.element(sinks, query))
        source.line(f"peak = tl.where({source.formula(part)} == 0, {sink}, float('-inf'))")
        source.line("mass = tl.where(peak == float('-inf'), 0.0, 1.0)")
        with source.loop("step", dims.ceildiv(count, tile.columns)) as step:
            start, left_over = first + step * tile.columns, count - step * tile.columns
            for axis in (down, across):
                source.bound(axis, combine("{} < {}", *map(source.formula, (axis.expr, left_over))))
            k_tiles, v_tiles = (
                [fused.tile(x, (*head, start + down.expr, c.expr), (down, c)) for c in panels]
                for x in (k, v)
            )
            products = "None"
            for q_tile, k_tile in zip(q_tiles, k_tiles, strict=True):
                turned = combine("tl.trans({})", k_tile)
                products = self.multiply_add(q_tile, turned, products, q.dtype)
            scores = source.let(Term(products, k_tiles[0].axes - {down, *panels} | {row, across}))
            scores = cached_scores(fused, scores, (*query, start + across.expr))
            key = source.formula(start + across.expr)
            seen = f"{source.mask([across])}" if op.parts > 1 else f"({key} < {ends})"
            seen += f" & ({key} >= {ends} - {op.window})" if op.window else ""
            source.line(f"scores = tl.where({seen}, {scores}, float('-inf'))")
            for line in _UPDATE.splitlines():
                source.line(line)
            weights = Term(f"weights.to(tl.{v.dtype})")
            for channel, v_tile in zip(panels, v_tiles, strict=True):
                total = f"total_{channel.name}"
                mixed = self.multiply_add(weights, v_tile, f"{total} * decay", v.dtype)
                source.line(f"{total} = {mixed}")

        for channel in panels:
            mean = f"total_{channel.name} * tl.where(mass == 0, 0.0, 1 / mass)"
            result = source.let(Term(mean, frozenset([row, channel])))
            if op.parts > 1:
                fused.put(anchor, (*query, part, channel.expr), result)
                continue
            for loop, place in zip(self.group.loops, (*query, channel.expr), strict=True):
                fused.bind([loop], place)
            fused.provide(anchor, result)
            fused.finish()
            source.forget(channel)
        if op.parts > 1:
            spare = source.tile_axis("spare", 1, op.SPARE_CHANNELS, 0, op.SPARE_CHANNELS)
            logarithm = Term("peak + tl.log(mass)", frozenset([row]))
            fused.put(anchor, (*query, part, depth + spare.expr), source.let(logarithm))
        return dims.product(counts)
