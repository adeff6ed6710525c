"""From logits to tokens, on the device: penalties, then a greedy choice, a draw or beams."""

from __future__ import annotations

import math
from collections.abc import Sequence

from preheat.compiler import ir
from preheat.compiler.frontend.onnx import Model
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.model import Node
from preheat.compiler.frontend.onnx.node_builder import UNCHECKED
from preheat.compiler.frontend.onnx.operators.normalization import log_softmax
from preheat.compiler.frontend.onnx.operators.reductions import arg_max, largest, total
from preheat.compiler.frontend.onnx.operators.top_k import top_k
from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType
from preheat.genai.contract import Mark, SamplerConfig
from preheat.plan import Declaration, Interface, Metadata

_GROUP = 32
_DIGIT_BITS = 4
_SITE = "the choice of a token"


def selection_model(selection: SamplerConfig) -> Model:
    """Its rows are the prompts of a batch, each with all of its beams."""
    scores = ("rows", selection.beams, selection.vocabulary)
    inputs = (
        Declaration("logits", DType.FLOAT32, scores),
        Declaration("marks", DType.UINT8, scores),
        Declaration("settings", DType.FLOAT32, (3,)),
        Declaration("numbers", DType.FLOAT32, scores[:2]),
    )
    outputs = [Declaration("chosen", DType.INT64, None)]
    if selection.beams > 1:
        outputs.append(Declaration("scores", DType.FLOAT32, None))

    def lowering(context: Context, *operands: Value) -> Sequence[Value]:
        return _select(context, selection, *operands)

    reads, writes = (tuple(x.name for x in side) for side in (inputs, outputs))
    node = Node("", "Select", "select", reads, writes, {}, UNCHECKED, Lowering(lowering, (), None))
    interface = Interface(inputs, (), tuple(outputs), Metadata("preheat", "", "", "", "", 0, {}))
    return Model(interface, {}, (node,), writes)


def _select(
    context: Context,
    selection: SamplerConfig,
    logits: Value,
    marks: Value,
    settings: Value,
    numbers: Value,
) -> Sequence[Value]:
    """`numbers` has each beam's score so far, or else a uniform draw for each row."""
    penalty, temperature, top_p = (ir.select(settings, 0, n) for n in range(3))
    if selection.is_marked:
        penalised = ir.where(logits < 0, logits * penalty, logits / penalty)
        logits = ir.where((marks & Mark.SEEN.value) > 0, penalised, logits)
        logits = ir.where((marks & Mark.BARRED.value) > 0, -math.inf, logits)
    flat = (logits.shape[0], selection.beams * selection.vocabulary)
    if selection.beams > 1:
        totals = log_softmax(logits, axis=2) + ir.insert_axes(numbers, [2])
        return _best(context, ir.reshape(totals, flat), selection.candidates)[::-1]

    logits = ir.reshape(logits, flat)
    if selection.candidates == selection.vocabulary:
        weights = _weights(logits, temperature)
        return [
            _draw(context, _nucleus(weights, top_p) if selection.has_nucleus else weights, numbers)
        ]
    best, tokens = _best(context, logits, selection.candidates)
    if selection.candidates == 1:
        return [tokens]
    weights = _weights(best, temperature)
    if selection.has_nucleus:
        ahead = ir.scan(Op.ADD, weights, 1) - weights
        weights = ir.where(ahead < top_p * _row_total(weights), weights, 0)
    return [_pick(tokens, _draw(context, weights, numbers))]


def _best(context: Context, scores: Value, count: int) -> Sequence[Value]:
    """The highest scores of each row in order, and their positions.

    They can only lie in the groups with the highest peaks, so two short searches do for a long one.
    """
    rows, width = scores.shape
    assert isinstance(width, int)
    if (groups := -(-width // _GROUP)) < 2 * count:
        return top_k(context, scores, count)
    padded = ir.pad(scores, [(0, groups * _GROUP - width)], -math.inf)
    peaks = largest(ir.reshape(padded, (rows, groups, _GROUP)), [2])
    _, leading = top_k(context, peaks, count)
    members = ir.insert_axes(leading, [2]) * _GROUP + ir.positions((rows, count, _GROUP), 2)
    members = ir.reshape(members, (rows, count * _GROUP))
    best, places = top_k(context, _pick(padded, members), count)
    return best, _pick(members, places).at_most(width - 1)


def _weights(logits: Value, temperature: Value) -> Value:
    """In proportion to the probabilities. The largest is 1."""
    return ir.apply(Op.EXP, (logits - ir.unreduce(largest(logits, [1]), logits, [1])) / temperature)


def _nucleus(weights: Value, top_p: Value) -> Value:
    """Only the fewest weights that hold `top_p` of the total, found with no sort.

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


def _draw(context: Context, weights: Value, uniform: Value) -> Value:
    """The first position whose running total passes the draw, or if rounding hides it, the best."""
    running = ir.scan(Op.ADD, weights.cast(DType.FLOAT64), 1)
    goal = uniform.cast(DType.FLOAT64) * ir.narrow(running, 1, weights.shape[1] - 1, 1)
    return arg_max(context, ir.where((running > goal) & (weights > 0), 2, weights), axis=1)


def _row_total(x: Value) -> Value:
    return ir.insert_axes(total(x, [1]), [1])


def _pick(x: Value, places: Value) -> Value:
    return ir.gather(x, [ir.positions(places.shape, 0), places], _SITE)
