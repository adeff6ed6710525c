"""The attention primitives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from preheat import dims
from preheat.compiler.ir.dropout import boost, threshold
from preheat.compiler.ir.elementwise import DEFINITIONS, Op
from preheat.compiler.ir.heavy import Heavy, anywhere, same_axes
from preheat.compiler.ir.value import Value
from preheat.dims import Shape
from preheat.dtypes import Array, DType


@dataclass(frozen=True)
class ScoreStep:
    """One elementwise operation on attention scores."""

    op: Op
    arity: int
    position: int
    """Which operand the scores are. The others are the next of the attention's extra operands."""


@dataclass(frozen=True)
class Attention(Heavy):
    """`softmax(steps(q @ k.T)) @ v`. Operands: q, k, v, then extras shaped like the scores."""

    steps: tuple[ScoreStep, ...]
    nan_to_zero: bool
    """A row whose softmax is NaN, because all of it is masked, gives zeros."""

    takes_epilogue = True
    tile_operands = (0, 1, 2)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        q, k, v, *extras = operands
        scores, pending = q @ k.swapaxes(-1, -2), iter(extras)
        for step in self.steps:
            given = [scores if i == step.position else next(pending) for i in range(step.arity)]
            scores = DEFINITIONS[step.op](*given)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(-1, keepdims=True)
        if self.nan_to_zero:
            weights[np.isnan(weights)] = 0
        return np.asarray(weights @ v)

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        _, k, _, *extras = value.inputs
        *batch, row, column = position
        key, inner = dims.index("key", k.shape[-2]), dims.index("inner", k.shape[-1])
        of_qkv = [(*batch, row, inner), (*batch, key, inner), (*batch, key, column)]
        return [*of_qkv, *((*batch, row, key) for _ in extras)]

    def sliceable_axes(self, value: Value) -> list[Mapping[int, int]]:
        rows, groups = same_axes(range(value.rank - 1)), same_axes(range(value.rank - 2))
        return [rows, groups, groups, *(rows for _ in value.inputs[3:])]


@dataclass(frozen=True)
class CachedAttention(Heavy):
    """Attention in which data says how far each query sees. No key beyond that is read.

    Operands: q, k, v, the last key of each query, a bias on the scores, and for each query the
    score of one more key, whose value is zero. A query that sees nothing gives zeros.
    """

    SPARE_CHANNELS: ClassVar[int] = 4

    scale: float
    cap: float
    """Unless it is 0, a scaled score becomes `cap * tanh(score / cap)`."""
    window: int
    """Unless it is 0, how many keys a query sees at most."""
    parts: int = 1
    """With more, a head's queries all end at one key, and those that they see are split. Each
    part has a result of its own, whose spare channels hold the logarithm of its softmax's sum."""

    tile_operands = (1, 2)  # Queries are read once, and so may be computed on the way.

    @property
    def takes_epilogue(self) -> bool:
        return self.parts == 1

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        q, k, v, last, bias, sinks = operands
        scores = q @ k.swapaxes(-1, -2) * self.scale
        scores = (self.cap * np.tanh(scores / self.cap) if self.cap else scores) + bias
        results = []
        for part in range(self.parts):
            seen = _visible(last, k.shape[-2], self.window, self.parts, part)
            mixed, mass = _attend(scores, v, seen, sinks - np.inf if part else sinks)
            results.append(np.concatenate([mixed, *[mass] * self.SPARE_CHANNELS], -1))
        return mixed if self.parts == 1 else np.stack(results, -2)

    def reads(self, value: Value, position: Shape) -> list[Shape]:
        return [(*position[:2], *anywhere(x.shape[2:]))[: x.rank] for x in value.inputs]

    def sliceable_axes(self, value: Value) -> list[Mapping[int, int]]:
        return [same_axes(range(x.rank)[:2]) for x in value.inputs]


@dataclass(frozen=True)
class Attend(Heavy):
    """Attention for training, with dropout at `rate`. `training.Scoring` names the operands.

    Results: the output, and the log-sum-exp of each query.
    """

    scale: float
    rate: float

    result_count = 2
    takes_epilogue = True
    tile_operands = (0, 1, 2)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        return list(_TrainingReference(operands, self.scale, self.rate).forward())


@dataclass(frozen=True)
class AttendBackward(Heavy):
    """Gradients of an `Attend`, side by side in `[batch, length, heads, depth]`, and the scores'.

    The heads are q's, then k's, then v's, as far as they are wanted. Channels that one of them
    lacks are never read. `training.Backward` names the operands.
    """

    scale: float
    rate: float
    of_queries: bool
    of_keys: bool

    result_count = 2
    tile_operands = (0, 1, 2, 3)

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        grad, *scoring, log_sum_exp, mean_pull = operands
        reference = _TrainingReference(scoring, self.scale, self.rate)
        dq, dk, dv, dscores = reference.backward(grad, log_sum_exp, mean_pull)
        wanted = [dq] * self.of_queries + [dk, dv] * self.of_keys
        return [_side_by_side(wanted, shape[3]), dscores]


def attention(
    q: Value,
    k: Value,
    v: Value,
    steps: Sequence[ScoreStep],
    extras: Sequence[Value],
    *,
    nan_to_zero: bool,
) -> Value:
    assert k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1])
    assert all(extra.shape == (*q.shape[:-1], k.shape[-2]) for extra in extras)
    op = Attention(tuple(steps), nan_to_zero)
    return Value(op, (q, k, v, *extras), v.dtype, (*q.shape[:-1], v.shape[-1]))


def cached_attention(
    op: CachedAttention, q: Value, k: Value, v: Value, last: Value, bias: Value, sinks: Value
) -> Value:
    *rows, depth = q.shape
    assert k.shape == v.shape == (*rows[:-1], k.shape[-2], depth)
    assert (last.dtype, last.shape, sinks.shape) == (DType.INT32, tuple(rows), tuple(rows))
    assert bias.shape == (*rows, k.shape[-2])
    operands = q, k, v, last, bias, sinks
    if op.parts > 1:
        return Value(op, operands, DType.FLOAT32, (*rows, op.parts, depth + op.SPARE_CHANNELS))
    return Value(op, operands, q.dtype, q.shape)


def _visible(last: Array, keys: int, window: int, parts: int = 1, part: int = 0) -> Array:
    """Which of the keys each query sees."""
    stop = np.minimum(last[..., None].astype(np.int64) + 1, keys)
    first = np.maximum(stop - window, 0) if window else 0 * stop
    span = -((first - stop) // parts)
    first, key = first + part * span, np.arange(keys)
    return np.asarray((first <= key) & (key < np.minimum(first + span, stop)))


def _attend(scores: Array, v: Array, seen: Array, sinks: Array) -> tuple[Array, Array]:
    """The mixed values, and the logarithm of the softmax's denominator. Nothing gives zeros."""
    scores = np.where(seen, scores, -np.inf)
    peak = np.maximum(scores.max(-1, initial=-np.inf), sinks)[..., None]
    shift = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - shift)
    mass = weights.sum(-1, keepdims=True) + np.exp(sinks[..., None] - shift)
    mixed = weights @ np.where(np.expand_dims(seen.any(-2), -1), v, 0)
    return np.where(mass == 0, 0, mixed / mass), shift + np.log(mass)


class _TrainingReference:
    """Takes the operands of an `Attend`, and ignores those that only sum up the mask."""

    def __init__(self, operands: Sequence[Array], scale: float, rate: float) -> None:
        self._q, k, v, bias, mask, head_lots, query_lots, key_lots, bias_peak, *_ = operands
        self._scale, self._groups = scale, k.shape[1]
        self._k, self._v = (x.repeat(self._q.shape[1] // self._groups, 1) for x in (k, v))
        scores = self._q @ self._k.swapaxes(2, 3) * scale + bias
        self._scores = np.where(mask, scores - bias_peak, -np.inf)
        kept = head_lots * query_lots * key_lots >= threshold(rate)
        self._boost, self._dropout = boost(rate), (kept * boost(rate)).astype(k.dtype)

    def forward(self) -> tuple[Array, Array]:
        """The result, and the logarithm of each softmax's sum, less the peak of its bias."""
        logarithm = np.logaddexp.reduce(self._scores, 3, np.float64, initial=-np.inf)
        weights = self._weights(logarithm[..., None]).astype(self._v.dtype)
        return (weights * self._dropout) @ self._v, logarithm.astype(self._v.dtype)

    def backward(self, grad: Array, logarithm: Array, mean_pull: Array) -> list[Array]:
        """The gradients of q, k, v and the scores."""
        weights = self._weights(logarithm)
        pull = grad @ self._v.swapaxes(2, 3)
        dscores = weights * (pull * self._dropout - mean_pull * self._boost)
        dk = self._by_group(dscores.swapaxes(2, 3) @ self._q * self._scale)
        dv = self._by_group((weights * self._dropout).swapaxes(2, 3) @ grad)
        return [dscores @ self._k * self._scale, dk, dv, dscores]

    def _weights(self, logarithm: Array) -> Array:
        return np.asarray(np.exp(self._scores - np.where(logarithm == -np.inf, 0, logarithm)))

    def _by_group(self, x: Array) -> Array:
        batch, heads, *rest = x.shape
        return np.asarray(x.reshape(batch, self._groups, heads // self._groups, *rest).sum(2))


def _side_by_side(gradients: Sequence[Array], depth: int) -> Array:
    """Each `[batch, heads, length, channels]`, in one `[batch, length, all heads, depth]`."""
    padded = [np.pad(x, [(0, 0)] * 3 + [(0, depth - x.shape[3])]) for x in gradients]
    return np.concatenate(padded, 1).swapaxes(1, 2)
