"""Blocked attention: the softmax is kept up to date as the keys go by.

Vectors run along the queries. A softmax then needs no sum across lanes, and keys and values are
read one scalar at a time, where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention_scores import adjust_scores
from preheat.compiler.codegen.llvm import functions
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.microkernel import (
    FLOATS_IN_A_LINE,
    Sums,
    most_rows,
    most_vectors,
)
from preheat.compiler.codegen.llvm.template import LlvmTemplate, Tile, Work
from preheat.compiler.codegen.template import SizeClasses, implements, reachable
from preheat.dims import Dim, Shape
from preheat.dtypes import DType
from preheat.plan import CpuTarget

_KEYS_IN_A_BLOCK = 48


@implements(ir.Attention, on=CpuTarget)
class Attention(LlvmTemplate[Tile]):
    @property
    def kind(self) -> str:
        return "attention"

    @property
    def problem(self) -> str:
        q, k, *_ = self.group.anchor.inputs
        heads = dims.product(q.shape[:-2])
        return f"{heads} heads of {q.shape[-1]}, {q.shape[-2]} queries, {k.shape[-2]} keys"

    def size_classes(self) -> SizeClasses[Tile]:
        # The widest tile is the fastest, once the spare lanes of the last one stop mattering.
        lanes, tiles = self.target.lanes, self.candidates()
        limits = {tiles[0]: lanes, tiles[1]: 32 * lanes, tiles[-1]: math.inf}
        return reachable(self.group.anchor.shape[-2], [(n, tile) for tile, n in limits.items()])

    def candidates(self) -> Sequence[Tile]:
        widths = range(1, most_vectors(self.target) + 1)
        return [Tile(most_rows(vectors, self.target), vectors) for vectors in widths]

    def write(self, tile: Tile, fused: LlvmFused) -> Work:
        return self.write_blocks(QueryBlock, tile, fused)

    def write_blocks(self, kind: type[QueryBlock], tile: Tile, fused: LlvmFused) -> Work:
        frame = fused.frame
        q, k, v, *_ = self.group.anchor.inputs
        counts = dims.product(q.shape[:-2]), dims.ceildiv(q.shape[-2], tile.vectors * frame.lanes)
        with frame.tasks(*counts) as (head, queries):
            fused.bind(self.group.loops[:-2], head)
            task = kind.start(tile, fused, queries)
            start, end = task.keys()
            with fused.fn.loop(start, end, _KEYS_IN_A_BLOCK) as first:
                stop = (first + _KEYS_IN_A_BLOCK).at_most(end)
                task.score(first, stop)
                task.weigh(first, stop)
                task.mix(first, stop)
            task.finish()
        per_key = tile.vectors * (q.shape[-1] + v.shape[-1] + 32)
        return Work(dims.product(counts), dims.product(counts) * k.shape[-2] * per_key)


@dataclass(frozen=True)
class QueryBlock:
    """One head, and one block of queries. Every table has a column for each of those."""

    tile: Tile
    fused: LlvmFused
    block: Dim
    queries: Pointer
    totals: Pointer
    mass: Pointer
    decay: Pointer
    peak: Pointer
    scores: Pointer

    @classmethod
    def start(cls, tile: Tile, fused: LlvmFused, block: Dim) -> QueryBlock:
        frame, (q, _, v, *_) = fused.frame, fused.group.anchor.inputs
        width = tile.vectors * frame.lanes

        def table(rows: Dim, fill: float) -> Pointer:
            count = dims.evaluate(rows, {})
            pointer = frame.scratch(count * width)
            with fused.fn.loop(0, count * width, width) as at:
                (pointer + at).store(fused.number(fill, DType.FLOAT32).spread(width))
            return pointer

        task = cls(
            tile,
            fused,
            block,
            queries=table(q.shape[-1], 0),
            totals=table(dims.ceildiv(v.shape[-1], tile.rows) * tile.rows, 0),
            mass=table(1, 0),
            decay=table(1, 0),
            peak=table(1, -math.inf),
            scores=frame.scratch((_KEYS_IN_A_BLOCK + tile.rows) * width),
        )
        for query in frame.vectors(q.shape[-2], block * tile.vectors, tile.vectors):
            with frame.loop(q.shape[-1]) as channel:
                element = fused.element(q, (*fused.group.loops[:-2], query, channel))
                fused.write(task.queries, channel * width + query - block * width, element)
        return task

    @property
    def width(self) -> int:
        return self.tile.vectors * self.fused.frame.lanes

    def keys(self) -> tuple[Val, Val]:
        """The first to visit, and the one to stop at."""
        count = self.fused.group.anchor.inputs[1].shape[-2]
        return self.fused.fn.constant(0), self.fused.frame.formula(count)

    def covering(self, seen: Callable[[Dim], tuple[Val, Val]]) -> tuple[Val, Val]:
        """The keys to visit, given those that each query sees."""
        frame, fn, (q, k, *_) = self.fused.frame, self.fused.fn, self.fused.group.anchor.inputs
        first, stop = fn.variable(frame.formula(k.shape[-2])), fn.variable(fn.constant(0))
        start = frame.formula(self.block * self.width)
        with frame.loop(q.shape[-2], start, start + self.width) as query:
            own_first, own_stop = (bound.to(DType.INT64) for bound in seen(query))
            first.set(first.get().at_most(own_first))
            stop.set(stop.get().at_least(own_stop))
        return first.get(), stop.get().at_most(frame.formula(k.shape[-2]))

    def adjusted(self, products: Val, position: Shape) -> Val:
        return adjust_scores(self.fused, products, position)

    def score(self, first: Val, stop: Val) -> None:
        fused, frame, k = self.fused, self.fused.frame, self.fused.group.anchor.inputs[1]
        with fused.fn.loop(first, stop, self.tile.rows) as key:
            keys = [(key + spare).at_most(stop - 1) for spare in range(self.tile.rows)]
            rows = [(*fused.group.loops[:-2], frame.index(at, k.shape[-2])) for at in keys]
            self._prefetch(k, key + self.tile.rows)
            self._prefetch(fused.group.anchor.inputs[2], key)
            sums = Sums(frame, self.tile)
            with frame.loop(k.shape[-1]) as channel:
                column = [fused.element(k, (*row, channel)) for row in rows]
                sums.add_outer_product(column, frame.address(self.queries, channel * self.width))
            sums.store(self.scores + (key - first) * self.width)

    def _prefetch(self, operand: ir.Value, first: Val) -> None:
        """A head's rows are short and far apart, which hardware does not foresee."""
        fused, frame, (keys, channels) = self.fused, self.fused.frame, operand.shape[-2:]
        with frame.loop(keys, first, first + self.tile.rows) as key:
            for channel in range(0, dims.evaluate(channels, {}), FLOATS_IN_A_LINE):
                stored, offset, _ = fused.locate(operand, (*fused.group.loops[:-2], key, channel))
                frame.address(fused.buffer(stored), fused.bound(offset)).prefetch(cache_level=1)

    def weigh(self, first: Val, stop: Val) -> None:
        """Turn the scores into weights, relative to the highest score so far."""
        fused, frame, fn = self.fused, self.fused.frame, self.fused.fn
        q, k, *_ = fused.group.anchor.inputs
        for query in frame.vectors(q.shape[-2], self.block * self.tile.vectors, self.tile.vectors):
            column = query - frame.lane.expr - self.block * self.width
            scores, peak, mass, decay = (
                frame.address(table, column)
                for table in (self.scores, self.peak, self.mass, self.decay)
            )
            old_peak = peak.load(frame.lanes)
            highest = fn.variable(old_peak)
            with frame.loop(k.shape[-2], first, stop) as key:
                cell = scores + (frame.formula(key) - first) * self.width
                position = (*fused.group.loops[:-2], query, key)
                score = self.adjusted(cell.load(frame.lanes), position)
                cell.store(score)
                highest.set(highest.get().at_least(score))
            new_peak = highest.get()
            shift = new_peak.equals(-math.inf).select(0, new_peak)
            factor = functions.exp(old_peak - shift)
            total = fn.variable(mass.load(frame.lanes) * factor)
            with fn.loop(0, (stop - first) * self.width, self.width) as at:
                weight = functions.twice_exp_of_negative((scores + at).load(frame.lanes) - shift)
                (scores + at).store(weight)
                total.set(total.get() + weight)
            peak.store(new_peak)
            mass.store(total.get())
            decay.store(factor)

    def mix(self, first: Val, stop: Val) -> None:
        fused, frame, v = self.fused, self.fused.frame, self.fused.group.anchor.inputs[2]
        height, (keys, channels) = self.tile.rows, v.shape[-2:]
        decays = [(self.decay + at).load(frame.lanes) for at in range(0, self.width, frame.lanes)]
        with frame.loop(dims.ceildiv(channels, height)) as group:
            picks = [dims.minimum(group * height + spare, channels - 1) for spare in range(height)]
            totals = frame.address(self.totals, group * height * self.width)
            sums = Sums(frame, self.tile)
            sums.load(totals, lambda total, vector: total * decays[vector])
            with frame.loop(keys, first, stop) as key:
                column = [fused.element(v, (*fused.group.loops[:-2], key, pick)) for pick in picks]
                sums.add_outer_product(
                    column, self.scores + (frame.formula(key) - first) * self.width
                )
            sums.store(totals)

    def finish(self) -> None:
        fused, frame, anchor = self.fused, self.fused.frame, self.fused.group.anchor
        first = frame.formula(self.block * self.width)
        with frame.loop(anchor.shape[-2], first, first + self.width) as query:
            fused.bind(fused.group.loops[-2:-1], query)
            column = query - self.block * self.width
            scale = self.normaliser(fused.read(self.mass, column), column)
            for channel in frame.vectors(anchor.shape[-1]):
                fused.bind(fused.group.loops[-1:], channel)
                total = fused.read(self.totals, channel * self.width + column)
                if out := fused.group.results.get(0):
                    fused.provide(out, total * scale)
                fused.finish()

    def normaliser(self, mass: Val, column: Dim) -> Val:
        """A row with nothing to attend to has a mass of 0, and so gives NaN, as softmax does."""
        fused, anchor = self.fused, self.fused.group.anchor
        assert isinstance(anchor.op, ir.Attention)
        counts = mass if anchor.op.nan_to_zero else fused.frame.formula(anchor.inputs[1].shape[-2])
        scale = (counts > 0).select(1 / mass, 0)
        if anchor.op.nan_to_zero:
            with fused.fn.when(~mass.equals(mass)):
                self._mix_with_zeros(column)
        return scale

    def _mix_with_zeros(self, column: Dim) -> None:
        """For a row whose NaN weights become zeros: NaN only where a value is not finite."""
        fused, frame, v = self.fused, self.fused.frame, self.fused.group.anchor.inputs[2]
        with frame.loop(v.shape[-1]) as channel:
            total = fused.fn.variable(fused.number(0, DType.FLOAT32))
            with frame.loop(v.shape[-2]) as key:
                value = fused.element(v, (*fused.group.loops[:-2], key, channel))
                total.set(total.get() + value * 0)
            fused.write(self.totals, channel * self.width + column, total.get())
