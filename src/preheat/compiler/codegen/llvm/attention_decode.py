"""Attention for decoding, which mostly waits for the KV cache. Vectors run along the channels.

Queries that see the same keys share a task, and take each block while it is in L1. They are the
heads of a GQA group, or sequences whose pages are the same, as beams' are in cross-attention.

The memory is kept busy throughout: a block's values are prefetched while its keys are scored, and
the next block's keys while its values are added.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention import AttentionProblem, read
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.compiler.codegen.llvm.flash import Keys, Rows, Task
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim, Shape
from preheat.dtypes import DType

_MOST_HEADS = 4
"""A larger group takes several tasks, so that a batch of one still has work for many cores."""
_MOST_SEQUENCES = 16
_PACE_BITS = 16
"""The fraction bits of the rows to prefetch at each step, which spare that loop a division."""


def queries_in_a_task(x: ir.AttentionOperands[Value]) -> int:
    queries = x.q.shape[-2]
    if not (isinstance(queries, int) and queries and ir.has_one_key_range(x)):
        return 1
    return math.ceil(queries / math.ceil(queries / _MOST_HEADS))


def decode(fused: LlvmFused, problem: AttentionProblem, rows: Rows) -> None:
    x = problem.x
    if not (x.block_table and ir.has_one_key_range(x) and x.q.shape[2] == 1 != x.q.shape[0]):
        _Decoding(fused, problem, rows).write()
        return
    sequences = _run_length(fused, x, rows.head)
    with fused.fn.when(sequences > 0):
        _Decoding(fused, problem, rows, sequences).write()


class _Query(NamedTuple):
    """One of a task's queries, and its state in scratch."""

    number: Val
    """Within the task."""
    position: Dim
    channels: Pointer
    scores: Pointer
    totals: Pointer
    row_max: Pointer
    row_sum: Pointer


@dataclass
class _Decoding(Task):
    KEYS_IN_A_BLOCK = 64

    sequences: Val | None = None
    """It serves so many, from that of `rows` on. If this is absent, it serves one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        builder, fused, lanes = self.builder, self.fused, self.builder.lanes
        depth, value_depth = (dims.evaluate(x.shape[-1], {}) for x in (self.x.q, self.x.v))
        self._value_starts, self._width = range(0, value_depth, lanes), queries_in_a_task(self.x)
        self._stride = (max(self.KEYS_IN_A_BLOCK, depth, value_depth) // lanes + 1) * lanes
        self._has_whole_vectors = self.x.block_table and not dims.content(self.x.k.shape[2]) % lanes
        """Whether each aligned vector of keys lies within a page."""
        most = _MOST_SEQUENCES if self.sequences else self._width
        self._tables = [builder.scratch(most * self._stride) for _ in range(4)]
        zeros = fused.number(0, DType.FLOAT32).spread(lanes)
        with self._each_query() as query:
            (query.channels + depth).store(zeros)
            for channel in builder.vectors(depth):
                element = fused.element(self.x.q, (*self.rows.head, query.position, channel))
                fused.write(query.channels, channel, element)
            for at in self._value_starts:
                (query.totals + at).store(zeros)
            row_max, row_sum = self.initial(query.position)
            query.row_max.store(row_max)
            query.row_sum.store(row_sum)

    @contextmanager
    def _each_query(self) -> Iterator[_Query]:
        """Meanwhile `rows` has the query's own sequence."""

        def state(number: Val, position: Dim) -> _Query:
            channels, scores, totals, softmax = (x + number * self._stride for x in self._tables)
            return _Query(number, position, channels, scores, totals, softmax, softmax + 1)

        builder, rows, q = self.builder, self.rows, self.x.q
        if self.sequences:
            first = builder.formula(rows.sequence)
            with builder.loop(q.shape[0], first, first + self.sequences) as sequence:
                self.rows = rows._replace(head=(sequence, rows.head[1]), sequence=sequence)
                yield state(builder.formula(sequence) - first, 0)
            self.rows = rows
        elif self._width > 1:
            with builder.loop(q.shape[-2], rows.first, rows.stop) as query:
                yield state(builder.formula(query) - rows.first, query)
        else:
            yield state(self.fn.constant(0), rows.number)

    def key_range(self) -> tuple[Val, Val]:
        if self.op.is_dense:
            return self.fn.constant(0), self.builder.formula(self.keys)
        first, stop = self.visible(self.rows.number if self._width == 1 else 0)
        return first.to(DType.INT64), stop.to(DType.INT64)

    def take(self, keys: Keys) -> None:
        lanes = self.builder.lanes
        base = keys.first & -lanes if self._has_whole_vectors else keys.first
        count = keys.stop - base
        with self.fn.loop(0, count, lanes) as at:
            self._score(keys, base + at, at)
        with self._each_query() as query:
            old_max = query.row_max.load()
            highest = self.fn.variable(old_max.spread(lanes))
            with self.fn.loop(0, count, lanes) as at:
                highest.set(highest.get().at_least((query.scores + at).load(lanes)))
            new_max = scalars.fold_lanes(Op.MAX, highest.get())
            sums, decay = self.weigh(query.scores, count, lanes, old_max, new_max)
            query.row_max.store(new_max)
            query.row_sum.store(query.row_sum.load() * decay + scalars.fold_lanes(Op.ADD, sums))
            self._add_values(keys, query, query.scores + (keys.first - base), decay)

    def _score(self, keys: Keys, first: Val, at: Val) -> None:
        """Each query's scores for a vector of keys, which go to `at` in its table."""
        builder, lanes, (q, k, v, *_) = self.builder, self.builder.lanes, self.x
        each = self.fn.ramp(Type(DType.INT32, lanes)) + first.to(DType.INT32)
        clamped = each.at_least(keys.first.to(DType.INT32)).at_most(keys.stop.to(DType.INT32) - 1)
        key = builder.index(clamped, self.keys)
        with self._each_query() as query:
            # Narrow keys are widened once, outside this loop. Hoisting float32 would only spill it.
            rows = self._key_rows(keys, first.pinned() if k.dtype is DType.FLOAT32 else first)
            starts = range(0, dims.evaluate(q.shape[-1], {}), lanes)
            channels, products = [(query.channels + at).load(lanes) for at in starts], []
            # Only its share of the rows that a query prefetches are new.
            lag = ((query.number + 1) * ((lanes - 1) / self._queries + 1) - lanes).at_most(0)
            ahead = builder.index((keys.row(first) + lag).at_least(0), v.shape[-2])
            for lane, row in enumerate(rows):
                self.prefetch(v, (*keys.page, ahead + lane))
                total, *rest = map(Val.__mul__, channels, self._vectors(k, row))
                products.append(sum(rest, total))
            position = (*self.rows.head, query.position, key)
            scores = self.problem.modified(self.fused, _sum_of_each(products), position)
            (query.scores + at).store(each.equals(clamped).select(scores, -math.inf))

    @property
    def _queries(self) -> Val:
        return self.sequences or self.fn.constant(self._width)

    def _key_rows(self, keys: Keys, first: Val) -> list[Shape]:
        """A vector of keys. Spare lanes repeat the last, unless its page has room for them."""
        lanes = range(self.builder.lanes)
        if self._has_whole_vectors:
            *page, row = self.kv_row(keys, first)
            return [(*page, row + lane) for lane in lanes]
        return [self.kv_row(keys, (first + lane).at_most(keys.stop - 1)) for lane in lanes]

    def _add_values(self, keys: Keys, query: _Query, weights: Pointer, decay: Val) -> None:
        builder, count = self.builder, keys.stop - keys.first
        cells = [query.totals + at for at in self._value_starts]
        totals = [self.fn.variable(x.load(builder.lanes) * decay) for x in cells]
        # Memory past the last key may be untouched, and slow to prefetch.
        last = self.key_range()[1] - 1
        upcoming = keys.stop.at_most(last)
        *page, row = self._row_of_later_key(keys, upcoming)
        pace = ((1 << _PACE_BITS) - 1) / self._queries + 1
        with self.fn.loop(0, count) as at:
            fetched = ((query.number * count + at) * pace >> _PACE_BITS).at_most(last - upcoming)
            self.prefetch(self.x.k, (*page, row + builder.index(fetched, self.KEYS_IN_A_BLOCK)))
            weight = (weights + at).load()
            vectors = self._vectors(self.x.v, self.kv_row(keys, keys.first + at))
            for total, vector in zip(totals, vectors, strict=True):
                total.set(total.get() + vector * weight)
        for cell, total in zip(cells, totals, strict=True):
            cell.store(total.get())

    def _row_of_later_key(self, keys: Keys, key: Val) -> Shape:
        """Its page is not checked, so it is only for prefetching."""
        builder, x = self.builder, self.x
        if x.block_table is None:
            return self.kv_row(keys, key)
        number, row = dims.unflatten(
            builder.index(key, self.keys), (x.block_table.shape[1], x.k.shape[2])
        )
        entry = self.fused.element(x.block_table, (self.rows.sequence, number))
        return builder.index(entry.to(DType.INT64), x.k.shape[0]), keys.page[1], row

    def _vectors(self, operand: Value, row: Shape) -> Iterator[Val]:
        """A key or a value, with zeros after its last channel."""
        depth = dims.evaluate(operand.shape[-1], {})
        for start in range(0, depth, self.builder.lanes):
            channel = start + self.builder.lane.expr
            inside = self.fused.tests([depth - 1 - channel])
            vector = self.kv_element(operand, (*row, channel), inside)
            yield inside[0].select(vector, 0) if inside else vector

    def finish(self) -> None:
        with self._each_query() as query:
            row_sum = query.row_sum.load()
            factor = self.begin_row(query.position, query.row_max.load(), row_sum)
            self.zero_nan_weights(row_sum, query.totals)
            for channel in self.channels():
                self.provide(self.fused.read(query.totals, channel) * factor)


def _run_length(fused: LlvmFused, x: ir.AttentionOperands[Value], head: Shape) -> Val:
    """The length of the run of sequences with equal keys that starts here, or 0 within a run."""
    builder, fn, table, last_key = fused.builder, fused.fn, x.block_table, x.last_key
    assert table
    assert last_key
    sequences, own = table.shape[0], builder.formula(head[0])

    def is_alike(other: Val) -> Val:
        pair = head[0], builder.index(other, sequences)
        last, other_last = (read(fused, last_key, (n, head[1], 0)) for n in pair)
        found = fn.variable(last.equals(other_last))
        pages = last.to(DType.INT64) / builder.formula(x.k.shape[2]) + 1
        with builder.loop(table.shape[1], 0, found.get().select(pages, 0)) as number:
            page, other_page = (fused.element(table, (n, number)) for n in pair)
            found.set(found.get() & page.equals(other_page))
        return found.get()

    place, count = own % _MOST_SEQUENCES, fn.variable(fn.constant(0))
    with fn.when(place.equals(0) | ~is_alike((own - 1).at_least(0))):
        count.set(fn.constant(1))
        stop = (own - place + _MOST_SEQUENCES).at_most(builder.formula(sequences))
        with fn.loop(own + 1, stop) as other, fn.when((own + count.get()).equals(other)):
            count.set(count.get() + is_alike(other).to(DType.INT64))
    return count.get()


def _sum_of_each(vectors: list[Val]) -> Val:
    """As many vectors as there are lanes give one, by halving each and joining them in pairs."""
    lanes = width = len(vectors)
    while width > 1:
        width //= 2
        lower = [lane for lane in range(2 * lanes) if not lane & width]
        upper = [lane + width for lane in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, lower) + a.shuffle(b, upper) for a, b in pairs]
    return vectors[0]
