"""Attention for training: PyTorch's scaled_dot_product_attention, and its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from preheat import dims
from preheat.compiler.ir import dropout
from preheat.compiler.ir.attention import Attend, AttendBackward
from preheat.compiler.ir.elementwise import Op
from preheat.compiler.ir.heavy import results
from preheat.compiler.ir.operations import reduce
from preheat.compiler.ir.primitives import Reindex
from preheat.compiler.ir.value import (
    Value,
    apply,
    at,
    axes,
    broadcast,
    constant,
    iota,
    positions,
    view,
    where,
)
from preheat.compiler.ir.views import insert_axes, move_axis, narrow, pad, reshape
from preheat.dims import Dim, Shape
from preheat.dtypes import DType

QUERIES, KEYS = 2, 3
"""Axes of the scores."""
_BAND = 64


class Sight(NamedTuple):
    """What the mask lets each row see of the columns: queries of keys, or keys of queries.

    The ends are formulas that never fall from one row to the next, or data that holds for a band
    of 64 rows. Either way, the first and last rows of a tile speak for all of it.
    """

    first: Value
    stop: Value
    """Nothing is seen beyond these."""
    clear_first: Value
    clear_stop: Value
    """Everything is seen between these."""
    bits: Value
    """With ends from data, the mask in words of 32 bits, and zeros up to a multiple of 128."""


class Scoring(NamedTuple):
    """The operands of `Attend`. Those after `v` are scalars, or broadcast to the scores."""

    q: Value
    k: Value
    v: Value
    bias: Value
    mask: Value
    head_lots: Value
    query_lots: Value
    key_lots: Value
    """See `dropout.lots`."""
    bias_peak: Value
    """For each query, the greatest bias among the keys that it sees, or 0 if it sees none.

    The log-sum-exp is kept relative to this. Added to a bias such as -1e9, it would be rounded
    away, and the weights that the backward pass makes from it would not sum to 1.
    """
    first: Value
    stop: Value
    clear_first: Value
    clear_stop: Value
    bits: Value

    @property
    def sight(self) -> Sight:
        return Sight._make(self[-len(Sight._fields) :])

    @property
    def lots(self) -> tuple[Value, Value, Value]:
        return self.head_lots, self.query_lots, self.key_lots

    @property
    def shape(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])


class Backward(NamedTuple):
    """The operands of `AttendBackward`."""

    grad: Value
    scoring: Scoring
    key_sight: Sight
    log_sum_exp: Value
    mean_pull: Value
    """For each query, the weighted mean of its weights' gradients, without dropout's boost."""

    @classmethod
    def of(cls, value: Value) -> Backward:
        grad, *rest, log_sum_exp, mean_pull = value.inputs
        count = len(Scoring._fields)
        return cls(grad, Scoring(*rest[:count]), Sight(*rest[count:]), log_sum_exp, mean_pull)


def broadcast_position(operand: Value, position: Shape) -> Shape:
    """Where to read one of `Scoring`'s operands, for the score at `position`."""
    return tuple(0 if n == 1 else along for n, along in zip(operand.shape, position, strict=False))


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    *,
    scale: float,
    causal: bool,
    rate: float,
) -> tuple[Value, Value]:
    """The result, and the logarithm of each softmax's sum, less `Scoring.bias_peak`.

    q, k and v are `[batch, heads, length, depth]`, and heads may share keys and values in groups.
    `bias` is added to the scores or, if boolean, says which count. A query that sees nothing gives
    zeros. `seed` is an int64 scalar, which only dropout needs.
    """
    scoring, _ = _scoring(q, k, v, bias, seed if rate else None, causal)
    types = (q.dtype, (*q.shape[:3], v.shape[3])), (q.dtype.arithmetic, q.shape[:3])
    out, log_sum_exp = results(Attend(scale, rate), scoring, *types)
    return out, log_sum_exp


def attend_backward(
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    out: Value,
    log_sum_exp: Value,
    *,
    scale: float,
    causal: bool,
    rate: float,
) -> tuple[Value, Value, Value, Value]:
    """The gradients of q, k, v and, in at least float32, the scores.

    Those of equal length are views of one buffer, laid out as a joint projection's result is.
    """
    scoring, key_sight = _scoring(q, k, v, bias, seed if rate else None, causal)
    mean_pull = apply(Op.COPY, reduce(Op.ADD, grad.widened() * out.widened(), [3]) * (1 - rate))
    by_query = (insert_axes(x, [3]) for x in (log_sum_exp, mean_pull))
    operands = grad.cast(q.dtype), *scoring, *key_sight, *by_query
    depth = dims.maximum(q.shape[3], v.shape[3])

    def gradients(*wanted: Value, of_queries: bool, of_keys: bool) -> tuple[Value, list[Value]]:
        shape = (q.shape[0], wanted[0].shape[2], sum(x.shape[1] for x in wanted), depth)
        op = AttendBackward(scale, rate, of_queries, of_keys)
        types = (q.dtype, shape), (q.dtype.arithmetic, scoring.shape)
        joint, dscores = results(op, operands, *types)
        parts = []
        for n, x in enumerate(wanted):
            start = sum(earlier.shape[1] for earlier in wanted[:n])
            heads = narrow(move_axis(joint, 2, 1), 1, start, x.shape[1])
            parts.append(narrow(heads, 3, 0, x.shape[3]))
        return dscores, parts

    if q.shape[2] == k.shape[2]:
        dscores, (dq, dk, dv) = gradients(q, k, v, of_queries=True, of_keys=True)
    else:
        dscores, (dq,) = gradients(q, of_queries=True, of_keys=False)
        _, (dk, dv) = gradients(k, v, of_queries=False, of_keys=True)
    return dq, dk, dv, dscores


def _scoring(
    q: Value, k: Value, v: Value, bias: Value | None, seed: Value | None, causal: bool
) -> tuple[Scoring, Sight]:
    """With the keys' sight."""
    assert (q.dtype, q.shape[0], q.shape[3]) == (k.dtype, k.shape[0], k.shape[3])
    assert (k.dtype, k.shape[:3]) == (v.dtype, v.shape[:3])
    _, _, queries, keys = shape = (*q.shape[:3], k.shape[2])
    square, by_query, by_key = (1, 1, queries, keys), (1, 1, queries, 1), (1, 1, 1, keys)
    always = constant(True)
    mask = positions(square, KEYS) <= positions(square, QUERIES) if causal else always
    if bias is not None and bias.dtype is DType.BOOL:
        mask, bias = mask & _compact(bias, shape), None
        sights = [_sight(mask, shape, along) for along in (KEYS, QUERIES)]
    else:
        stop = dims.minimum(axes(by_query)[QUERIES] + 1, keys) if causal else keys
        first = axes(by_key)[KEYS] if causal else 0
        ranges = (
            (iota(by_query, 0), iota(by_query, stop)),
            (iota(by_key, first), iota(by_key, queries)),
        )
        sights = [Sight(*ends, *ends, always) for ends in ranges]
    lots = [constant(1, DType.UINT32)] * 3 if seed is None else dropout.lots(shape, seed)
    added, peak = constant(0, q.dtype), constant(0, q.dtype.arithmetic)
    if bias is not None:
        added = _compact(bias, shape)
        peak = _visible_peak(added.cast(peak.dtype), mask)
    return Scoring._make([q, k, v, added, mask, *lots, peak, *sights[0]]), sights[1]


def _visible_peak(bias: Value, mask: Value) -> Value:
    peak = reduce(Op.MAX, where(mask, bias, -math.inf), [KEYS])
    return insert_axes(apply(Op.COPY, where(peak.equals(-math.inf), 0, peak)), [KEYS])


def _compact(x: Value, shape: Shape) -> Value:
    """`x` broadcast to `shape`, but with a length of 1 on the axes along which it only repeats."""
    x = broadcast(x, shape)
    source, index = x, axes(shape)
    while isinstance(source.op, Reindex) and not source.op.valid:
        index, source = at(source.op.index, source.shape, index), source.inputs[0]
    varies = (dims.indices(along) & dims.indices(*index) for along in axes(shape))
    # A view may be in bounds only because one of its axes is empty. That axis has to stay.
    is_inside = all(map(dims.proves_within, index, source.shape))
    compact = [
        n if needed or not (is_inside or dims.proves_at_least(n, 1)) else 1
        for n, needed in zip(shape, varies, strict=True)
    ]
    return view(x, compact, axes(compact))


def _sight(mask: Value, shape: Shape, along: int) -> Sight:
    """Layers that share a mask share this too."""
    mask = broadcast(mask, _put(mask.shape, along, shape[along]))
    bits, across = _packed(mask, along), QUERIES + KEYS - along
    rows = mask.shape[across]
    bands = (*_put(bits.shape, across, dims.ceildiv(rows, _BAND)), 1 if rows == 1 else _BAND)
    *position, within = axes(bands)
    row = dims.minimum(position[across] * _BAND + within, rows - 1)
    words = view(bits, bands, _put(position, across, row))
    empty, full = (reduce(Op.MIN, words.equals(x).cast(DType.INT32), [4]) for x in (0, -1))
    left = positions(full.shape, along).cast(DType.INT32) * 32

    def ends(is_wanted: Value) -> tuple[Value, Value]:
        first = reduce(Op.MIN, where(is_wanted, left, DType.INT32.highest), [along])
        return first, reduce(Op.MAX, where(is_wanted, left + 32, 0), [along])

    def by_row(x: Value) -> Value:
        spread = _put(mask.shape, along, 1)
        band = dims.floordiv(axes(spread)[across], _BAND)
        return view(insert_axes(x, [along]), spread, _put(axes(spread), across, band))

    (first, stop), (clear_first, clear_stop) = ends(empty.equals(0)), ends(full.equals(1))
    is_unbroken = reduce(Op.ADD, full * 32, [along]) >= clear_stop - clear_first
    found = first, stop, clear_first, where(is_unbroken, clear_stop, 0)
    return Sight._make([*map(by_row, found), bits])


def _put(shape: Sequence[Dim], axis: int, entry: Dim) -> Shape:
    return (*shape[:axis], entry, *shape[axis + 1 :])


def _packed(mask: Value, along: int) -> Value:
    length = mask.shape[along]
    words = 4 * dims.ceildiv(length, 128)
    widths = [(0, 32 * words - length if axis == along else 0) for axis in range(mask.rank)]
    split = reshape(pad(mask, widths), (*mask.shape[:along], words, 32, *mask.shape[along + 1 :]))
    bits = split.cast(DType.INT32) << positions(split.shape, along + 1).cast(DType.INT32)
    return reduce(Op.ADD, bits, [along + 1])
