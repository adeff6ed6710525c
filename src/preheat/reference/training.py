"""Attention with dropout, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from preheat.dtypes import Array


def threshold(rate: float) -> int:
    """An element is dropped if its 32 random bits are less than this."""
    return min(round(rate * 2**32), 2**32 - 1)


def boost(rate: float) -> float:
    """What the elements that are kept are multiplied by."""
    return 1 / (1 - rate) if rate < 1 else 0.0


class Attention:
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


def side_by_side(gradients: Sequence[Array], depth: int) -> Array:
    """Each `[batch, heads, length, channels]`, in one `[batch, length, all heads, depth]`."""
    padded = [np.pad(x, [(0, 0)] * 3 + [(0, depth - x.shape[3])]) for x in gradients]
    return np.concatenate(padded, 1).swapaxes(1, 2)
