"""Matrix products, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from preheat.dtypes import Array


def matmul(a: Array, b: Array) -> Array:
    """`[*groups, *rows, K]` times `[*groups, K, N]`."""
    groups = b.shape[:-2]
    rows = a.shape[len(groups) : -1]
    flat = a.reshape(*groups, int(np.prod(rows)), a.shape[-1])
    return np.asarray(flat @ b).reshape(*groups, *rows, b.shape[-1])


def conv(
    x: Array,
    weights: Array,
    out_size: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Array:
    """Unpadded cross-correlation of `[N, C, *size]` with `[M, C / groups, *window]`."""
    batch, (filters, depth, *window) = len(x), weights.shape
    pixels = int(np.prod(out_size))
    by_group = weights.reshape(groups, filters // groups, depth, *window)
    total = np.zeros((batch, groups, filters // groups, pixels), x.dtype)
    for tap in np.ndindex(*window):
        picks: list[Any] = [
            slice(at * dilation, at * dilation + (size - 1) * stride + 1, stride)
            for at, dilation, size, stride in zip(tap, dilations, out_size, strides, strict=True)
        ]
        patch = x[(..., *picks)].reshape(batch, groups, depth, pixels)
        factors = np.ascontiguousarray(by_group[(..., *tap)])
        total += factors * patch if depth == 1 else factors @ patch
    return total.reshape(batch, filters, *out_size)


def attention(
    q: Array, k: Array, v: Array, adjust: Callable[[Array], Array], nan_to_zero: bool
) -> Array:
    scores = adjust(q @ k.swapaxes(-1, -2))
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    if nan_to_zero:
        weights[np.isnan(weights)] = 0
    return np.asarray(weights @ v)
