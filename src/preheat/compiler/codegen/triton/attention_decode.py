"""Flash decoding: a token's queries over one KV split, by one warp and with no shared memory.

Such a kernel is all latency. So with PDL it asks for its first keys and values before the kernels
ahead have ended, and they go to the tensor cores from the registers that they were loaded into.

A block is loaded as eight *lines* with four threads to each, and a thread takes neighbouring
channels. Tensor cores would deal the channels out in another order, but a sum does not mind.
"""

from __future__ import annotations

import contextlib
from typing import Any, Literal, NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention import AttentionProblem, AttentionTemplate, read
from preheat.compiler.codegen.template import Declined, SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton.flash import (
    NEG_INF,
    OnlineSoftmax,
    exponential,
    key_range,
    kv_tile,
)
from preheat.compiler.codegen.triton.fused import WAIT, TritonFused
from preheat.compiler.codegen.triton.kv_cache_update import has_moved
from preheat.compiler.codegen.triton.source import Term, combine
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir.heavy import tile_source
from preheat.dims import Dim, Index, Shape
from preheat.plan import GpuTarget

_LINES = 8
_KEYS, _CHANNELS = 16, 32
"""In one matmul of queries and keys."""
_LATER_KEYS = 32
"""The most in each iteration but the first."""
_MOST_KEYS = 64
"""In any iteration."""
_NARROWEST_PANEL, _WIDEST_PANEL = 16, 64
"""The channels in one load of values."""
_DEEPEST_HEAD, _DEEPEST_BY_RULE = 256, 128
"""Past the second, an iteration has room for so few keys that a pipelined loop may be faster."""
_HELD_ELEMENTS = 4608
"""The elements of K that a warp has registers for, with as many of V."""


@implements(ir.Attention, on=GpuTarget, priority=1)
class WarpDecode(AttentionTemplate[GpuTarget, Tile], TritonTemplate):
    """Its tile's columns are the keys of the first iteration."""

    def can_run(self) -> Literal[True] | Declined:
        op, x = self.attention
        *_, queries, depth = x.q.shape
        if op.kv_splits == 1 or not dims.proves_at_least(_LINES, queries):
            return Declined(f"it takes one KV split of up to {_LINES} queries")
        if x.cu_seqlens_q or op.dropout:
            return Declined("it has no packed sequences or dropout")
        if x.block_table and not dims.proves_at_least(x.k.shape[2], _MOST_KEYS):
            return Declined(f"its pages hold at least {_MOST_KEYS} keys")
        if not x.q.dtype.is_half or not self.uses_tensor_cores(x.q.dtype) or self.target.is_amd:
            return Declined("it needs NVIDIA's 16-bit tensor cores")
        if depth != x.v.shape[-1] or depth not in range(0, _DEEPEST_HEAD + 1, _NARROWEST_PANEL):
            return Declined(f"its heads are multiples of {_NARROWEST_PANEL}, up to {_DEEPEST_HEAD}")
        return True

    @property
    def is_only_choice(self) -> bool:
        """Not with grouped heads, whose splits may be too few for one warp each to fill the bus."""
        is_grouped = self.attention.x.q.shape[-2] != 1
        return bool(self.can_run()) and self._depth <= _DEEPEST_BY_RULE and not is_grouped

    def size_classes(self) -> SizeClasses[Tile]:
        padded = self._depth + -self._depth % _CHANNELS
        keys = min(_HELD_ELEMENTS // padded, _MOST_KEYS) // _KEYS * _KEYS
        return SizeClasses((Tile(_LINES, keys, warps=1),))

    def size_classes_over(self, fallback: SizeClasses[Any]) -> SizeClasses[Any]:
        return self.size_classes() if self._depth <= _DEEPEST_BY_RULE else fallback

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        return _Split(fused, tile).write(has_pdl=self.target.has_pdl)

    @property
    def _depth(self) -> int:
        return int(dims.evaluate(self.group.anchor.shape[-1], {}))


def _panels(depth: int) -> dict[int, int]:
    """The first channel and the width of each load of values. Widths are powers of two."""
    panels: dict[int, int] = {}
    while left := depth - (at := sum(panels.values())):
        panels[at] = min(1 << left.bit_length() - 1, _WIDEST_PANEL)
    return panels


class _Chunk(NamedTuple):
    """`_KEYS` keys and their values, a panel of channels at a time."""

    start: Dim
    """In the split."""
    keys: list[Term]
    values: list[Term]


class _Split:
    def __init__(self, fused: TritonFused, tile: Tile) -> None:
        self._fused, self._source, self._tile = fused, fused.source, tile
        self._problem = AttentionProblem.of(fused.group.anchor)
        self._op, self._x = self._problem
        self._depth = dims.evaluate(self._x.q.shape[3], {})
        self._value_panels = _panels(self._depth)

    def write(self, *, has_pdl: bool) -> Dim:
        fused, source, tile, x = self._fused, self._source, self._tile, self._x
        assert x.last_key
        counts = *x.q.shape[:2], self._op.kv_splits
        is_early = has_pdl and self._can_read_early(x.last_key)
        with source.ahead() if is_early else contextlib.nullcontext():
            *head, split = source.block(*counts)
            self._kv_head = ir.kv_head(x, head)
            ends = read(fused, x.last_key, (*head, 0)), source.formula(ir.key_count(x))
            end = source.let(combine("tl.minimum({} + 1, {})", *ends)).code
            self._first, self._count = key_range(source, self._problem, end, end, split)
            self._declare_axes()
            self._look_up_pages(0, tile.columns)
            if is_early:
                moved = f"{has_moved(fused, x.k)} | {has_moved(fused, x.v)}"
                source.line(f"if {self._may_be_new(head[0])} & (count > 0) | {moved}: {WAIT}")
            chunks = self._load(0, tile.columns)

        self._query = (*head, self._row.expr)
        queries = [self._queries(at, axis) for at, axis in self._channels.items()]
        sink = read(fused, x.sink, self._query) if x.sink else None
        softmax = OnlineSoftmax(source, _LINES, sink, split)
        source.line("sink = row_max")
        self._attend(softmax, queries, chunks, is_first=True)
        keys = min(tile.columns, _LATER_KEYS)
        later = dims.ceildiv(dims.maximum(self._count - tile.columns, 0), keys)
        with source.loop("step", later) as step:
            self._look_up_pages(start := tile.columns + step * keys, keys)
            chunks = self._load(start, keys)
            source.line("keep_order()")  # Or ptxas puts loads off, and waits more than once.
            self._attend(softmax, queries, chunks, is_first=False)
        source.line("row_sum = tl.sum(sums, 1)[:, None] + tl.exp(sink - shift)")
        self._store(softmax, split)
        return dims.product(counts)

    def _can_read_early(self, last_key: ir.Value) -> bool:
        """Rows other than those being added are ready, if the call's inputs say which."""
        x = self._x
        if not all(isinstance(y.op, ir.KVCacheUpdate) for y in (x.k, x.v)):
            return False
        places = x.k.inputs[2]
        is_paged = isinstance(x.k.op, ir.PagedKVCacheUpdate)
        if x.v.inputs[2] is not places or is_paged != bool(x.block_table):
            return False
        if is_paged and not dims.proves_at_least(ir.FEW_ROWS, places.size):
            return False
        in_memory = {read.value for read in self._fused.group.reads}
        sources = [last_key, *([x.block_table] if x.block_table else [])]
        for value in sources:
            if value not in in_memory:
                sources += value.inputs
            elif not isinstance(value.op, ir.Input | ir.Constant):
                return False
        return (tile_source(places) if is_paged else places) in sources

    def _may_be_new(self, sequence: Dim) -> str:
        """Whether the first iteration may read a row that the kernel ahead is adding."""
        fused, x, columns = self._fused, self._x, self._tile.columns
        if x.block_table is None:
            start = fused.element(x.k.inputs[2], (sequence,))
            return f"(first + tl.minimum(count, {columns}) > {start})"
        source, slots = self._source, x.k.inputs[2]
        width, page_size = covering_width(slots.size, 1, ir.FEW_ROWS), source.formula(x.k.shape[2])
        token = source.tile_axis("token", 1, width, 0, slots.size).expr if width > 1 else 0
        slot = fused.element(slots, dims.unflatten(token, slots.shape))
        is_added = " | ".join(f"({page} == {slot} // {page_size})" for page in self._pages)
        if width == 1:
            return f"({is_added})"
        # A spare lane reads as slot 0, which at worst makes a block wait.
        return f"(tl.max(tl.max(({is_added}).to(tl.int32), 1), 0) > 0)"

    def _declare_axes(self) -> None:
        def whole(name: str, dimension: int, width: int) -> Index:
            return self._source.tile_axis(name, dimension, width, 0, width)

        self._row = self._source.tile_axis("row", 0, _LINES, 0, self._x.q.shape[2])
        self._any_row = whole("any_row", 0, _LINES)
        self._down, self._across = whole("down", 0, _KEYS), whole("across", 1, _KEYS)
        channel, self._line = whole("channel", 1, _CHANNELS), whole("line", 0, 4 * _LINES)
        self._channels = dict.fromkeys(range(0, self._depth, _CHANNELS), channel)
        """The first channel and the axis of each load of queries or keys."""
        if rest := self._depth % _CHANNELS:
            # It is masked, since Triton would give a narrower load two threads to a line.
            last = self._source.tile_axis("last", 1, _CHANNELS, 0, rest)
            self._channels[self._depth - rest] = last
        self._words = {
            at: whole(f"word{at}", 1, width // 2) for at, width in self._value_panels.items()
        }

    def _load(self, start: Dim, count: int) -> list[_Chunk]:
        starts = [start + at for at in range(0, count, _KEYS)]
        keys, values = ([load(at) for at in starts] for load in (self._keys, self._values))
        return list(map(_Chunk, starts, keys, values))

    def _look_up_pages(self, start: Dim, count: int) -> None:
        """An iteration's keys lie in two pages at most, so no thread looks up each of its own."""
        fused, source, x = self._fused, self._source, self._x
        if x.block_table is None:
            return
        is_read, entries = source.let(self._is_inside(start, 0)), []
        for key in (start, dims.minimum(start + count, self._count) - 1):
            at = self._kv_head[0], dims.floordiv(self._first + key, x.k.shape[2])
            entries.append(fused.element(x.block_table, at, (is_read,)))
        self._origin, self._pages = start, []
        for entry in entries:
            page, is_page = fused.checked_index(entry, x.k.shape[0], self._op.site)
            checked = combine("tl.where({}, {}, 0)", is_page, source.formula(page))
            self._pages.append(source.let(checked))

    def _row_of(self, key: Dim) -> Shape:
        """Where a key of this iteration is in k and v. It counts from the split's first."""
        source, k = self._source, self._x.k
        if self._x.block_table is None:
            return (*self._kv_head, self._first + key)
        row = dims.mod(self._first + key, k.shape[2])
        has_wrapped = map(source.formula, (row, key - self._origin))
        page = combine("tl.where({} < {}, {}, {})", *has_wrapped, *self._pages[::-1])
        found = source.define(Index(source.fresh("page"), k.shape[0]), source.let(page))
        return found, self._kv_head[1], row

    def _keys(self, start: Dim) -> list[Term]:
        """A line is a key."""
        self._source.bound(self._down, self._is_inside(start, self._down.expr))
        key = self._row_of(start + self._down.expr)
        return [
            kv_tile(self._fused, self._x, self._x.k, (*key, at + axis.expr), (self._down, axis))
            for at, axis in self._channels.items()
        ]

    def _values(self, start: Dim) -> list[Term]:
        """A line is a run of channels, and each thread has it for two pairs of keys."""
        (half, odd, run), tiles = dims.unflatten(self._line.expr, (2, 2, _LINES)), []
        for at, width in self._value_panels.items():
            word = self._words[at]
            pair, within = dims.unflatten(word.expr, (4, width // _LINES))
            key, channel = 8 * half + 2 * pair + odd, at + run * (width // _LINES) + within
            self._source.bound(word, self._is_inside(start, key))
            position = (*self._row_of(start + key), channel)
            tiles.append(kv_tile(self._fused, self._x, self._x.v, position, (self._line, word)))
        return tiles

    def _is_inside(self, start: Dim, key: Dim) -> Term:
        return combine("{} < {}", *map(self._source.formula, (key, self._count - start)))

    def _queries(self, at: int, axis: Index) -> Term:
        """Every line loads them, even if there is only one, since passing them around is slower."""
        source, q = self._source, self._x.q
        spread = source.spread(source.formula(at + axis.expr), [self._any_row])
        channel = source.define(Index(f"channel{at}", self._depth), spread)
        elements = self._fused.element(q, (*self._query, channel))
        if inside := source.mask([axis]):
            elements = combine("tl.where({}, {}, 0.0)", inside, elements)
        block = f"tl.broadcast_to({elements}, {_LINES, _CHANNELS}).to(tl.{q.dtype})"
        return source.let(Term(f"twice(as_dealt({block}))"))

    def _attend(
        self, softmax: OnlineSoftmax, queries: list[Term], chunks: list[_Chunk], *, is_first: bool
    ) -> None:
        """Threads exchange only the maximum. Each keeps its own `sums` until the end."""
        source, axes = self._source, frozenset([self._row, self._across])
        for number, (start, keys, _) in enumerate(chunks):
            for panel, (q, k) in enumerate(zip(queries, keys, strict=True)):
                so_far = "products" if panel else None
                source.line(f"products = tl.dot({q}, tl.trans(as_dealt({k})), {so_far})")
            products = Term(source.fresh("products"), axes | source.formula(start).axes)
            source.line(f"{products} = upper_half(products)")
            is_inside = self._is_inside(start, self._across.expr)
            source.bound(self._across, is_inside)
            position = (*self._query, self._first + start + self._across.expr)
            scores = self._problem.modified(self._fused, products, position)
            source.line(f"scores{number} = tl.where({is_inside}, {scores}, {NEG_INF})")
            source.line(f"most = tl.maximum(scores{number}, {'most' if number else 'row_max'})")
        softmax.advance("tl.max(most, 1)[:, None]")
        source.line("sums = 0.0" if is_first else "sums *= decay")
        for number, (_, _, values) in enumerate(chunks):
            source.line(f"weights = {exponential(f'scores{number}', 'shift')}")
            source.line("sums += weights")
            for (at, width), v in zip(self._value_panels.items(), values, strict=True):
                by_key = f"tl.permute(tl.reshape({v}, (2, 2, 8, 4, {width // 8})), (0, 3, 1, 4, 2))"
                operands = f"twice(weights.to({v}.dtype)), tl.reshape({by_key}, {_KEYS, width})"
                source.line(f"mixed{at} = tl.dot({operands}, {f'mixed{at}' if number else None})")
        for at in self._value_panels:
            earlier = "" if is_first else f" + total{at} * decay"
            source.line(f"total{at} = upper_half(mixed{at}){earlier}")

    def _store(self, softmax: OnlineSoftmax, split: Dim) -> None:
        def put(number: int, block: str, *channels: Dim) -> None:
            if result := self._fused.group.results.get(number):
                term = Term(block, frozenset([self._row, *dims.indices(*channels)]))
                self._fused.put(result, (*self._query, split, *channels), self._source.let(term))

        for at, width in self._value_panels.items():
            out = softmax.normalised(f"total{at}", self._op)
            in_order = f"tl.permute(tl.reshape({out}, {_LINES, width // 8, 8}), (0, 2, 1))"
            channel = self._source.tile_axis(f"result{at}", 1, width, 0, width)
            put(0, f"tl.reshape({in_order}, {_LINES, width})", at + channel.expr)
        for number, statistic in enumerate(softmax.statistics(Term("row_max"), self._op), 1):
            put(number, statistic.code)
