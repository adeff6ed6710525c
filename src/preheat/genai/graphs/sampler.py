"""The sampler, in the IR: logits processing, then greedy search, top-k or top-p, or beam search."""

from __future__ import annotations

import math
from collections.abc import Sequence

from preheat.compiler import ir
from preheat.compiler.frontend.onnx.operators.normalization import log_softmax
from preheat.compiler.frontend.onnx.operators.reductions import largest, position_of, total
from preheat.compiler.frontend.onnx.operators.top_k import sorted_top_k
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType
from preheat.genai.contract import SamplerConfig, TokenFlag

_GROUP = 32
_DIGIT_BITS = 4
_SITE, _TOP_K_SITE = "the choice of a token", "the search for the best tokens"


def sample(
    config: SamplerConfig, logits: Value, mask: Value, settings: Value, numbers: Value
) -> Sequence[Value]:
    """The chosen tokens, [rows, 1]. For beams, the best candidates and their scores, [rows, n].

    Args:
        logits: [rows, beams, vocabulary], like `mask`.
        settings: The repetition penalty, the temperature and top_p.
        numbers: [rows, beams]: each beam's score so far, or else a uniform draw for each row.
    """
    penalty, temperature, top_p = (ir.select(settings, 0, n) for n in range(3))
    if config.has_mask:
        penalised = ir.where(logits < 0, logits * penalty, logits / penalty)
        logits = ir.where((mask & TokenFlag.SEEN.value) > 0, penalised, logits)
        logits = ir.where((mask & TokenFlag.BANNED.value) > 0, -math.inf, logits)
    flat = (logits.shape[0], config.beams * config.vocabulary)
    if config.beams > 1:
        totals = log_softmax(logits, axis=2) + ir.insert_axes(numbers, [2])
        return _best(ir.reshape(totals, flat), config.candidates)[::-1]

    logits = ir.reshape(logits, flat)
    if config.candidates == config.vocabulary:
        weights = _weights(logits, temperature)
        return [_draw(_nucleus(weights, top_p) if config.has_nucleus else weights, numbers)]
    best, tokens = _best(logits, config.candidates)
    if config.candidates == 1:
        return [tokens]
    weights = _weights(best, temperature)
    if config.has_nucleus:
        ahead = ir.scan(Op.ADD, weights, 1) - weights
        weights = ir.where(ahead < top_p * _row_total(weights), weights, 0)
    return [_pick(tokens, _draw(weights, numbers))]


def _best(scores: Value, count: int) -> Sequence[Value]:
    """Top-k of each row, sorted, with the positions.

    They lie in the k groups with the highest maxima, so two short searches replace a long one.
    """
    rows, width = scores.shape
    assert isinstance(width, int)
    if (groups := -(-width // _GROUP)) < 2 * count:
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


def _draw(weights: Value, uniform: Value) -> Value:
    """Inverse CDF sampling. If rounding leaves no running total above the draw, the best wins."""
    running = ir.scan(Op.ADD, weights.cast(DType.FLOAT64), 1)
    goal = uniform.cast(DType.FLOAT64) * ir.narrow(running, 1, weights.shape[1] - 1, 1)
    return ir.insert_axes(
        position_of(largest, ir.where((running > goal) & (weights > 0), 2, weights), 1), [1]
    )


def _row_total(x: Value) -> Value:
    return ir.insert_axes(total(x, [1]), [1])


def _pick(x: Value, places: Value) -> Value:
    return ir.gather(x, [ir.positions(places.shape, 0), places], _SITE)
