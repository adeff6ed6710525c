"""A decoder's cache of keys and values, and attention over it."""

from __future__ import annotations

import numpy as np

from preheat.dtypes import Array
from preheat.reference.indexing import OutOfRange


def append(past: Array, new: Array, starts: Array, length: int) -> Array:
    present = np.zeros((*past.shape[:2], length, past.shape[3]), past.dtype)
    present[:, :, : past.shape[2]] = past
    for row, start in enumerate(starts.tolist()):
        if not 0 <= start <= length - new.shape[2]:
            raise OutOfRange(f"{new.shape[2]} rows from {start} on do not fit in {length}")
        present[row, :, start : start + new.shape[2]] = new[row]
    return present


def visible(last: Array, keys: int, window: int, parts: int = 1, part: int = 0) -> Array:
    """Which of the keys each query sees."""
    stop = np.minimum(last[..., None].astype(np.int64) + 1, keys)
    first = np.maximum(stop - window, 0) if window else 0 * stop
    span = -((first - stop) // parts)
    first, key = first + part * span, np.arange(keys)
    return np.asarray((first <= key) & (key < np.minimum(first + span, stop)))


def attend(scores: Array, v: Array, seen: Array, sinks: Array) -> tuple[Array, Array]:
    """The mixed values, and the logarithm of the softmax's denominator. Nothing gives zeros."""
    scores = np.where(seen, scores, -np.inf)
    peak = np.maximum(scores.max(-1, initial=-np.inf), sinks)[..., None]
    shift = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - shift)
    mass = weights.sum(-1, keepdims=True) + np.exp(sinks[..., None] - shift)
    mixed = weights @ np.where(np.expand_dims(seen.any(-2), -1), v, 0)
    return np.where(mass == 0, 0, mixed / mass), shift + np.log(mass)
