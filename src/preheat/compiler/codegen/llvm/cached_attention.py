"""Attention over a cache. Only the keys that some query sees are read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.attention_scores import cached_scores
from preheat.compiler.codegen.llvm import functions, scalars
from preheat.compiler.codegen.llvm.attention import Attention, QueryBlock
from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import Tile, Work
from preheat.compiler.codegen.template import SizeClasses, implements, reachable
from preheat.compiler.ir import Op
from preheat.dims import Dim, Shape
from preheat.dtypes import DType
from preheat.plan import CpuTarget

_ONE_QUERY = Tile(1, 1)
_KEYS_IN_A_BLOCK = 64


@implements(ir.CachedAttention, on=CpuTarget)
class CachedAttention(Attention):
    """With many queries, vectors run along those. With few, they run along the channels."""

    def size_classes(self) -> SizeClasses[Tile]:
        lanes, (_, _, two_vectors, *wider) = self.target.lanes, self.candidates()
        ladder = [
            (lanes, _ONE_QUERY),
            (32 * lanes, two_vectors),
            (math.inf, [two_vectors, *wider][-1]),
        ]
        return reachable(self.group.anchor.shape[-2], ladder)

    def candidates(self) -> Sequence[Tile]:
        return [_ONE_QUERY, *super().candidates()]

    def write(self, tile: Tile, fused: LlvmFused) -> Work:
        if tile != _ONE_QUERY:
            return self.write_blocks(_Queries, tile, fused)
        *rows, depth = self.group.anchor.shape
        with fused.frame.tasks(*rows) as row:
            _Query(fused, row).attend()
        keys = self.group.anchor.inputs[1].shape[2]
        return Work(dims.product(rows), dims.product(rows) * keys * dims.ceildiv(depth, 4))


def _seen(fused: LlvmFused, row: Shape) -> tuple[Val, Val]:
    """The first key that a query sees, and the one after its last."""
    anchor = fused.group.anchor
    assert isinstance(anchor.op, ir.CachedAttention)
    keys = fused.frame.formula(anchor.inputs[1].shape[2]).to(DType.INT32)
    stop = fused.element(anchor.inputs[3], row).at_most(keys - 1).at_least(-1) + 1
    return (stop - anchor.op.window).at_least(0) if anchor.op.window else stop.like(0), stop


def _sink(fused: LlvmFused, row: Shape) -> tuple[Val, Val]:
    """The peak and the mass before any key. Weights are twice the exponential."""
    sink = fused.element(fused.group.anchor.inputs[5], row)
    return sink, sink.equals(-math.inf).select(0, sink.like(2))


class _Queries(QueryBlock):
    def keys(self) -> tuple[Val, Val]:
        def begin(query: Dim) -> tuple[Val, Val]:
            fused = self.fused
            row, column = (*fused.group.loops[:2], query), query - self.block * self.width
            for table, initial in zip((self.peak, self.mass), _sink(fused, row), strict=True):
                fused.write(table, column, initial)
            return _seen(fused, row)

        return self.covering(begin)

    def adjusted(self, products: Val, position: Shape) -> Val:
        first, stop = _seen(self.fused, position[:3])
        key = self.fused.frame.formula(position[3]).to(DType.INT32)
        scores = cached_scores(self.fused, products, position)
        return ((first <= key) & (key < stop)).select(scores, -math.inf)

    def normaliser(self, mass: Val, column: Dim) -> Val:
        return mass.equals(0).select(0, 1 / mass)


class _Query:
    """One query, which stays in registers with its totals while blocks of keys go by."""

    def __init__(self, fused: LlvmFused, row: Shape) -> None:
        self._fused, self._frame, self._fn, self._row = fused, fused.frame, fused.fn, row
        q, self._k, self._v, *_ = fused.group.anchor.inputs
        self._depth, self._lanes = dims.evaluate(q.shape[-1], {}), fused.frame.lanes
        self._scores = fused.frame.scratch(_KEYS_IN_A_BLOCK)
        self._channels = fused.frame.scratch(self._depth + self._lanes)
        zeros = fused.number(0, DType.FLOAT32).spread(self._lanes)
        (self._channels + self._depth).store(zeros)
        for channel in fused.frame.vectors(self._depth):
            fused.write(self._channels, channel, fused.element(q, (*row, channel)))
        self._totals = [fused.fn.variable(zeros) for _ in range(0, self._depth, self._lanes)]
        self._peak, self._mass = map(fused.fn.variable, _sink(fused, row))

    def attend(self) -> None:
        first, end = (bound.to(DType.INT64) for bound in _seen(self._fused, self._row))
        with self._fn.loop(first, end, _KEYS_IN_A_BLOCK) as start:
            stop = (start + _KEYS_IN_A_BLOCK).at_most(end)
            self._weigh(stop - start, self._score(start, stop))
            self._mix(start, stop)
        self._finish()

    def _vectors(self, operand: ir.Value, key: Dim) -> Iterator[Val]:
        """A key or a value, with zeros after its last channel."""
        for start in range(0, self._depth, self._lanes):
            channel = start + self._frame.lane.expr
            inside = self._fused.tests([self._depth - 1 - channel])
            vector = self._fused.element(operand, (*self._row[:2], key, channel), inside)
            yield inside[0].select(vector, 0) if inside else vector

    def _prefetch(self, operand: ir.Value, key: Dim) -> None:
        """Since the last token, the weights have pushed the cache out to memory."""
        for channel in range(0, self._depth, 64 // operand.dtype.itemsize):
            stored, offset, _ = self._fused.locate(operand, (*self._row[:2], key, channel))
            self._frame.address(self._fused.buffer(stored), offset).prefetch(cache_level=1)

    def _score(self, start: Val, stop: Val) -> Val:
        """Fill the table of scores, and return the highest."""
        frame, lanes, keys = self._frame, self._lanes, self._k.shape[2]
        highest = self._fn.variable(self._peak.get().spread(lanes))
        query = [(self._channels + at).load(lanes) for at in range(0, self._depth, lanes)]
        with self._fn.loop(start, stop, lanes) as first:
            products = []
            for spare in range(lanes):
                key = frame.index((first + spare).at_most(stop - 1), keys)
                self._prefetch(self._k, key + 2 * lanes)
                self._prefetch(self._v, key)
                total, *rest = map(Val.__mul__, query, self._vectors(self._k, key))
                products.append(sum(rest, total))
            each = self._fn.ramp(Type(DType.INT32, lanes)) + first.to(DType.INT32)
            last = (stop - 1).to(DType.INT32)
            position = (*self._row, frame.index(each.at_most(last), keys))
            scores = cached_scores(self._fused, _sum_of_each(products), position)
            scores = (each <= last).select(scores, -math.inf)
            (self._scores + (first - start)).store(scores)
            highest.set(highest.get().at_least(scores))
        return scalars.fold_lanes(Op.MAX, highest.get())

    def _weigh(self, count: Val, peak: Val) -> None:
        shift = peak.equals(-math.inf).select(0, peak)
        decay = functions.exp(self._peak.get() - shift)
        mass = self._fn.variable(peak.like(0).spread(self._lanes))
        with self._fn.loop(0, count, self._lanes) as at:
            weights = functions.twice_exp_of_negative((self._scores + at).load(self._lanes) - shift)
            (self._scores + at).store(weights)
            mass.set(mass.get() + weights)
        self._peak.set(peak)
        self._mass.set(self._mass.get() * decay + scalars.fold_lanes(Op.ADD, mass.get()))
        for total in self._totals:
            total.set(total.get() * decay)

    def _mix(self, start: Val, stop: Val) -> None:
        with self._frame.loop(self._v.shape[2], start, stop) as key:
            weight = (self._scores + (self._frame.formula(key) - start)).load()
            for total, vector in zip(self._totals, self._vectors(self._v, key), strict=True):
                total.set(total.get() + vector * weight)

    def _finish(self) -> None:
        fused, mass = self._fused, self._mass.get()
        for number, total in enumerate(self._totals):
            mixed = total.get() * mass.equals(0).select(0, 1 / mass)
            (self._channels + number * self._lanes).store(mixed)
        for channel in self._frame.vectors(self._depth):
            for loop, position in zip(fused.group.loops, (*self._row, channel), strict=True):
                fused.bind([loop], position)
            fused.provide(fused.group.anchor, fused.read(self._channels, channel))
            fused.finish()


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
