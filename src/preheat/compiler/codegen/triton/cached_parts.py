"""A few queries over one part of a cache, by one warp and with no shared memory.

Such a kernel is all latency. So its first keys and values are asked for before the kernels ahead
have ended, and go to the tensor cores from the registers that they were loaded into.

A block is loaded as eight *lines* with four threads to each, and a thread takes neighbouring
channels. Tensor cores would deal the channels out in another order, but a sum does not mind.
"""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention_scores import cached_scores
from preheat.compiler.codegen.triton.fused import WAIT, TritonFused
from preheat.compiler.codegen.triton.kv_cache_update import has_moved
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.ir import Value
from preheat.dims import Dim, Index

LINES = 8
_KEYS, _CHANNELS = 16, 32
"""In one product of queries and keys."""
_LATER_KEYS = 32
"""In each step but the first."""
_DEEPEST_HEAD = 128
_HELD_ELEMENTS = 48 * 96
"""Of keys, and as many of values: what a warp has registers for."""
_LOG2_E = math.log2(math.e)


class _Turn(NamedTuple):
    """`_KEYS` keys and their values, a panel of channels at a time."""

    start: Dim
    """In the part."""
    keys: list[Term]
    values: list[Term]


def tile_for(attention: Value) -> Tile | None:
    """Its columns are the keys of the first step."""
    q = attention.inputs[0]
    depth = dims.evaluate(q.shape[3], {})
    if depth % _CHANNELS or depth > _DEEPEST_HEAD or not dims.proves_at_least(LINES, q.shape[2]):
        return None
    return Tile(LINES, min(_HELD_ELEMENTS // depth // _KEYS, 4) * _KEYS, warps=1)


def visited(
    source: Source, attention: Value, soonest: str, latest: str, part: Dim
) -> tuple[Dim, Dim]:
    """The first key that a block visits, and how many, from the range of its queries' ends."""
    op, keys = attention.op, attention.inputs[1].shape[2]
    assert isinstance(op, ir.CachedAttention)
    source.line(f"stop = tl.maximum({latest}, 0)")
    source.line(
        f"first = tl.maximum({soonest} - {op.window}, 0)" if op.window else "first = 0 * stop"
    )
    if op.parts > 1:
        source.line(f"span = (stop - first + {op.parts - 1}) // {op.parts}")
        source.line(f"first += {source.formula(part)}.to(first.dtype) * span")
        source.line("stop = tl.minimum(stop, first + span)")
    source.line("count = tl.maximum(stop - first, 0)")
    first, count = (
        source.define(Index(name, keys + 1), Term(f"{name}.to(tl.{source.index_type})"))
        for name in ("first", "count")
    )
    return first, count


class Part:
    def __init__(self, fused: TritonFused, tile: Tile) -> None:
        self._fused, self._source, self._tile = fused, fused.source, tile
        self._anchor = fused.group.anchor
        assert isinstance(self._anchor.op, ir.CachedAttention)
        self._op = self._anchor.op
        self._depth = depth = dims.evaluate(self._anchor.inputs[0].shape[3], {})
        self._panels = {at: min(depth - at, 64) for at in range(0, depth, 64)}
        """The first channel and the width of each load of values."""

    def write(self, *, overlaps: bool) -> Dim:
        fused, source, tile = self._fused, self._source, self._tile
        q, k, v, last, _, sinks = self._anchor.inputs
        counts = *q.shape[:2], self._op.parts
        is_early = overlaps and self._can_read_early()
        with source.ahead() if is_early else contextlib.nullcontext():
            *self._head, part = source.block(*counts)
            ends = fused.element(last, (*self._head, 0)), source.formula(k.shape[2])
            end = source.let(combine("tl.minimum({} + 1, {})", *ends)).code
            self._first, self._count = visited(source, self._anchor, end, end, part)
            self._declare_axes()
            if is_early:
                start = fused.element(k.inputs[2], (self._head[0],))
                is_new = f"(first + tl.minimum(count, {tile.columns}) > {start}) & (count > 0)"
                source.line(f"if {is_new} | {has_moved(fused, k)} | {has_moved(fused, v)}: {WAIT}")
            turns = self._load(0, tile.columns)

        self._query = (*self._head, self._row.expr)
        queries = [self._queries(at) for at in range(0, self._depth, _CHANNELS)]
        sink = f"tl.broadcast_to({fused.element(sinks, self._query)}, ({LINES}, 1))"
        source.line(f"peak = tl.where({source.formula(part)} == 0, {sink}, float('-inf'))")
        source.line("sink = peak")
        self._attend(queries, turns, is_first=True)
        later = dims.ceildiv(dims.maximum(self._count - tile.columns, 0), _LATER_KEYS)
        with source.loop("step", later) as step:
            turns = self._load(tile.columns + step * _LATER_KEYS, _LATER_KEYS)
            self._attend(queries, turns, is_first=False)
        self._store(part)
        return dims.product(counts)

    def _can_read_early(self) -> bool:
        """Rows before those that are being added are ready, if the call's inputs say which."""
        _, k, v, last, *_ = self._anchor.inputs
        in_memory, sources = {read.value for read in self._fused.group.reads}, [last]
        for value in sources:
            if value not in in_memory:
                sources += value.inputs
            elif not isinstance(value.op, ir.Input | ir.Constant):
                return False
        return all(
            isinstance(x.op, ir.KVCacheUpdate)
            and x.inputs[2] is k.inputs[2]
            and x.inputs[2] in sources
            for x in (k, v)
        )

    def _declare_axes(self) -> None:
        source = self._source

        def whole(name: str, axis: int, width: int) -> Index:
            return source.tile_axis(name, axis, width, 0, width)

        self._row = source.tile_axis("row", 0, LINES, 0, self._anchor.shape[2])
        self._down, self._across = whole("down", 0, _KEYS), whole("across", 1, _KEYS)
        self._channel, self._line = whole("channel", 1, _CHANNELS), whole("line", 0, 4 * LINES)
        self._words = {at: whole(f"word{at}", 1, width // 2) for at, width in self._panels.items()}

    def _load(self, start: Dim, count: int) -> list[_Turn]:
        starts = [start + at for at in range(0, count, _KEYS)]
        keys, values = ([load(at) for at in starts] for load in (self._keys, self._values))
        return list(map(_Turn, starts, keys, values))

    def _keys(self, start: Dim) -> list[Term]:
        """A line is a key."""
        k, axes = self._anchor.inputs[1], (self._down, self._channel)
        self._source.bound(self._down, self._is_inside(start, self._down.expr))
        key = (*self._head, self._first + start + self._down.expr)
        return [
            self._fused.tile(k, (*key, at + self._channel.expr), axes)
            for at in range(0, self._depth, _CHANNELS)
        ]

    def _values(self, start: Dim) -> list[Term]:
        """A line is a run of channels, and each thread has it for two pairs of keys."""
        (half, odd, run), tiles = dims.unflatten(self._line.expr, (2, 2, LINES)), []
        for at, width in self._panels.items():
            word = self._words[at]
            pair, within = dims.unflatten(word.expr, (4, width // LINES))
            key, channel = 8 * half + 2 * pair + odd, at + run * (width // LINES) + within
            self._source.bound(word, self._is_inside(start, key))
            position = (*self._head, self._first + start + key, channel)
            tiles.append(self._fused.tile(self._anchor.inputs[2], position, (self._line, word)))
        return tiles

    def _is_inside(self, start: Dim, key: Dim) -> Term:
        return combine("{} < {}", *map(self._source.formula, (key, self._count - start)))

    def _queries(self, at: int) -> Term:
        """Every line loads them, even if there is only one, since passing them around is slower."""
        source, q = self._source, self._anchor.inputs[0]
        spread = Term(f"{at} + channel + 0 * row", frozenset([self._channel]))
        channel = source.define(Index(f"channel{at}", self._depth), source.let(spread))
        elements = self._fused.element(q, (*self._query, channel))
        block = f"tl.broadcast_to({elements}, {LINES, _CHANNELS}).to(tl.{q.dtype})"
        return source.let(Term(f"twice(as_dealt({block}))"))

    def _attend(self, queries: list[Term], turns: list[_Turn], *, is_first: bool) -> None:
        source, axes = self._source, frozenset([self._row, self._across])
        for number, (start, keys, _) in enumerate(turns):
            for panel, (q, k) in enumerate(zip(queries, keys, strict=True)):
                so_far = "products" if panel else None
                source.line(f"products = tl.dot({q}, tl.trans(as_dealt({k})), {so_far})")
            products = Term(source.fresh("products"), axes | source.formula(start).axes)
            source.line(f"{products} = upper_half(products)")
            is_inside = self._is_inside(start, self._across.expr)
            source.bound(self._across, is_inside)
            position = (*self._query, self._first + start + self._across.expr)
            scores = cached_scores(self._fused, products, position)
            source.line(f"scores{number} = tl.where({is_inside}, {scores}, float('-inf'))")
            source.line(f"most = tl.maximum(scores{number}, {'most' if number else 'peak'})")
        source.line("most_in_row = tl.max(most, 1)[:, None]")
        source.line("shift = tl.where(most_in_row == float('-inf'), 0.0, most_in_row)")
        source.line(f"decay = tl.exp2((peak - shift) * {_LOG2_E})")
        source.line("peak = most_in_row")
        source.line("mass = 0.0" if is_first else "mass *= decay")
        for number, (_, _, values) in enumerate(turns):
            source.line(f"weights = tl.exp2((scores{number} - shift) * {_LOG2_E})")
            source.line("mass += weights")
            for (at, width), v in zip(self._panels.items(), values, strict=True):
                by_key = f"tl.permute(tl.reshape({v}, (2, 2, 8, 4, {width // 8})), (0, 3, 1, 4, 2))"
                operands = f"twice(weights.to({v}.dtype)), tl.reshape({by_key}, {_KEYS, width})"
                source.line(f"mixed{at} = tl.dot({operands}, {f'mixed{at}' if number else None})")
        for at in self._panels:
            earlier = "" if is_first else f" + total{at} * decay"
            source.line(f"total{at} = upper_half(mixed{at}){earlier}")

    def _store(self, part: Dim) -> None:
        fused, source, op = self._fused, self._source, self._op

        def put(axis: Index, at: Dim, block: str) -> None:
            result = source.let(Term(block, frozenset([self._row, axis])))
            fused.put(self._anchor, (*self._query, part, at + axis.expr), result)

        source.line("mass = tl.sum(mass, 1)[:, None] + tl.exp(sink - shift)")
        for at, width in self._panels.items():
            mean = f"total{at} * tl.where(mass == 0, 0.0, 1 / mass)"
            in_order = f"tl.permute(tl.reshape({mean}, {LINES, width // 8, 8}), (0, 2, 1))"
            axis = source.tile_axis(f"result{at}", 1, width, 0, width)
            put(axis, at, f"tl.reshape({in_order}, {LINES, width})")
        spare = source.tile_axis("spare", 1, op.SPARE_CHANNELS, 0, op.SPARE_CHANNELS)
        put(spare, self._depth, "peak + tl.log(mass)")
