"""The sampler's programs, in the IR. Logits are `[rows, vocabulary]`, and tokens `[rows, 1]`.

A row's `settings` are its top_k, top_p, min_p and temperature, and a uniform draw.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.operators.reductions import largest, position_of, total
from preheat.compiler.frontend.onnx.operators.top_k import sorted_top_k
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType

_GROUP = 32
_DIGIT_BITS = 4
_LEAST_FINITE = float(np.finfo(np.float32).min)
_SITE, _TOP_K_SITE = "the choice of a token", "the search for the best tokens"


def normalize(logits: Value, is_normalized: Value, run: int) -> Sequence[Value]:
    """The log-softmax of the rows that ask for it. The others stay as they are."""
    peak, log_sum = _peak_and_log_sum(logits, run)
    return [ir.where(is_normalized, logits - peak - log_sum, logits)]


def process(logits: Value, places: Value, amounts: Value) -> Sequence[Value]:
    """The logits processors. The first row of `places` and `amounts` penalises, the second adds."""
    flat = ir.reshape(logits, [logits.size])
    (seen, biased), (penalty, bias) = (
        [ir.select(x, 0, n) for n in (0, 1)] for x in (places, amounts)
    )
    old = ir.take(flat, seen, 0, _SITE)
    flat = ir.scatter(flat, ir.where(old < 0, old * penalty, old / penalty), [seen], None, _SITE)
    return [ir.reshape(ir.scatter(flat, bias, [biased], Op.ADD, _SITE), logits.shape)]


def constrain(logits: Value, allowed: Value) -> Sequence[Value]:
    """Bans each token whose bit is not set."""
    row, token = ir.axes(logits.shape)
    words = ir.view(allowed, logits.shape, (row, dims.floordiv(token, 32)))
    bits = words >> ir.iota(logits.shape, dims.mod(token, 32)).cast(DType.INT32)
    return [ir.where((bits & 1) > 0, logits, -math.inf)]


def pool(logits: Value, firsts: Value) -> Sequence[Value]:
    """Bans the tokens before a row's first, if the rest are together likelier than each of them."""
    is_pooled = ir.positions(logits.shape, 1).cast(DType.INT32) >= firsts
    weights = ir.apply(Op.EXP, logits - _row_peak(logits))
    wins = _row_total(ir.where(is_pooled, weights, 0)) > _row_peak(ir.where(is_pooled, 0, weights))
    return [ir.where(is_pooled, logits, ir.where(wins, -math.inf, logits))]


def greedy(logits: Value) -> Sequence[Value]:
    return [_best(logits, 1)[1]]


def top_k(logits: Value, settings: Value, ranks: Value, most: int) -> Sequence[Value]:
    """Top-k and then top-p sampling, among as many candidates as `ranks` is long."""
    count, top_p, min_p, temperature, uniform = _columns(settings)
    best, tokens = _best(logits, dims.minimum(ranks.shape[0], most))
    is_candidate = ir.positions(best.shape, 1).cast(DType.FLOAT32) < count
    weights = ir.where(is_candidate, _weights(best, temperature), 0)
    ahead = ir.scan(Op.ADD, weights, 1) - weights
    weights = ir.where((ahead < top_p * _row_total(weights)) | (top_p >= 1), weights, 0)
    return [_pick(tokens, _draw(weights, min_p, uniform))]


def draw(logits: Value, settings: Value, others: Value) -> Sequence[Value]:
    """Samples from all tokens. Rows that have a top_k keep their token from `others`."""
    count, _, min_p, temperature, uniform = _columns(settings)
    return [ir.where(count > 0, others, _draw(_weights(logits, temperature), min_p, uniform))]


def nucleus(logits: Value, settings: Value, others: Value) -> Sequence[Value]:
    """As `draw`, with top-p filtering."""
    count, top_p, min_p, temperature, uniform = _columns(settings)
    weights = _weights(logits, temperature)
    weights = ir.where(top_p < 1, _nucleus(weights, top_p), weights)
    return [ir.where(count > 0, others, _draw(weights, min_p, uniform))]


def logprobs(
    logits: Value, chosen: Value, is_normalized: Value, ranks: Value, most: int, run: int
) -> Sequence[Value]:
    """The log-probabilities of the chosen tokens and of the best ones, and the best themselves."""
    best, tokens = _best(logits, dims.minimum(ranks.shape[0], most))
    peak, log_sum = (ir.where(is_normalized, 0, x) for x in _peak_and_log_sum(logits, run))
    return _pick(logits, chosen) - peak - log_sum, best - peak - log_sum, tokens


def _peak_and_log_sum(logits: Value, run: int) -> tuple[Value, Value]:
    """Together they are each row's log-sum-exp. Apart, they round less.

    A row of more than two runs is reduced a run at a time, so that a few rows can fill a GPU.
    """
    rows, width = logits.shape
    assert isinstance(width, int)
    if (runs := -(-width // run)) <= 2:
        peak = _row_peak(logits)
        return peak, ir.apply(Op.LOG, _row_total(ir.apply(Op.EXP, logits - peak)))
    parts = ir.reshape(ir.pad(logits, [(0, runs * run - width)], -math.inf), (rows, runs, run))
    peaks = largest(parts, [2]).at_least(_LEAST_FINITE)  # A run may be all banned.
    sums = total(ir.apply(Op.EXP, parts - ir.insert_axes(peaks, [2])), [2])
    peak = _row_peak(peaks)
    return peak, ir.apply(Op.LOG, _row_total(sums * ir.apply(Op.EXP, peaks - peak)))


def _columns(settings: Value) -> list[Value]:
    return [ir.narrow(settings, 1, column, 1) for column in range(5)]


def _best(scores: Value, count: Dim) -> Sequence[Value]:
    """Top-k of each row, sorted, with the positions.

    They lie in the k groups with the highest maxima, so two short searches replace a long one.
    """
    rows, width = scores.shape
    assert isinstance(width, int)
    if (groups := -(-width // _GROUP)) < 2 * dims.interval(count)[1]:
        return sorted_top_k(scores, count, 1, _TOP_K_SITE)
    padded = ir.pad(scores, [(0, groups * _GROUP - width)], -math.inf)
    peaks = largest(ir.reshape(padded, (rows, groups, _GROUP)), [2])
    _, leading = sorted_top_k(peaks, count, 1, _TOP_K_SITE)
    members = ir.insert_axes(leading, [2]) * _GROUP + ir.positions((rows, count, _GROUP), 2)
    members = ir.reshape(members, (rows, count * _GROUP))
    best, places = sorted_top_k(_pick(padded, members), count, 1, _TOP_K_SITE)
    return best, _pick(members, places).at_most(width - 1)


def _weights(logits: Value, temperature: Value) -> Value:
    """The softmax of each row, not normalised: the largest is 1."""
    return ir.apply(Op.EXP, (logits - ir.unreduce(largest(logits, [1]), logits, [1])) / temperature)


def _nucleus(weights: Value, top_p: Value) -> Value:
    """Top-p filtering by radix select: the fewest weights that hold `top_p` of the total.

    Positive floats compare as their bits do, so the least of them is found a digit at a time.
    """
    rows, width = weights.shape
    keys, needed = weights.bits_as(DType.INT32), top_p * _row_total(weights)
    digits = (rows, 2**_DIGIT_BITS)
    spread = (*digits, width)
    least = ir.full((rows, 1), 0, DType.INT32)
    for shift in range(31 - _DIGIT_BITS, -_DIGIT_BITS, -_DIGIT_BITS):
        trials = least | ir.positions(digits, 1).cast(DType.INT32) << max(shift, 0)
        reaches = ir.broadcast(keys, spread, [0, 2]) >= ir.broadcast(trials, spread, [0, 1])
        masses = total(ir.where(reaches, ir.broadcast(weights, spread, [0, 2]), 0), [2])
        least = ir.insert_axes(largest(ir.where(masses >= needed, trials, least), [1]), [1])
    above, tied = (ir.where(test, weights, 0) for test in (keys > least, keys.equals(least)))
    ahead = _row_total(above) + ir.scan(Op.ADD, tied, 1) - tied
    return above + ir.where(ahead < needed, tied, 0)


def _draw(weights: Value, min_p: Value, uniform: Value) -> Value:
    """Inverse CDF sampling. If rounding leaves no running total above the draw, the best wins."""
    weights = ir.where(weights < min_p, 0, weights)  # The best has a weight of 1.
    running = ir.scan(Op.ADD, weights.cast(DType.FLOAT64), 1)
    goal = uniform.cast(DType.FLOAT64) * ir.narrow(running, 1, weights.shape[1] - 1, 1)
    return ir.insert_axes(
        position_of(largest, ir.where((running > goal) & (weights > 0), 2, weights), 1), [1]
    )


def _row_peak(x: Value) -> Value:
    return ir.insert_axes(largest(x, [1]), [1])


def _row_total(x: Value) -> Value:
    return ir.insert_axes(total(x, [1]), [1])


def _pick(x: Value, places: Value) -> Value:
    return ir.gather(x, [ir.positions(places.shape, 0), places], _SITE)
