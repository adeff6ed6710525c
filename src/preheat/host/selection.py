"""Operators with data-dependent output shapes, such as NonZero, Compress and Unique."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from preheat.dtypes import Array, DType
from preheat.host.registry import defines, require, scalar


@defines("NonZero", fixed_axes=[0])
def nonzero(x: Array) -> Array:
    """As in ONNX Runtime, a scalar counts as a vector."""
    return np.array(np.atleast_1d(x.astype(bool, copy=False)).nonzero(), np.int64)


@defines("Compress", library_checks=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    extent = x.size if axis is None else x.shape[normalize_axis_index(axis, x.ndim)]
    return x.compress(condition.ravel()[:extent], axis)


@defines("Unique", several=True, library_checks=True)
def unique(
    x: Array,
    *,
    axis: int | None = None,
    sorted: int = 1,  # noqa: A002 - attributes keep their ONNX names
) -> tuple[Array, ...]:
    keys = x
    if axis is not None and x.dtype.hasobject:  # NumPy compares slices only if they hold numbers.
        keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    elif x.dtype.name == "bfloat16":
        keys = x.astype(np.float32)
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis)
    if not sorted:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse.ravel(), counts


@defines("Range", library_checks=True)
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """Range, for floats that are known only at run time. Other ranges are compiled."""
    first, stop, step = (float(scalar(x, "a bound or step")) for x in (start, limit, delta))
    require(step and math.isfinite((stop - first) / step), "its length is not finite")
    count = max(math.ceil((stop - first) / step), 0)
    wide = DType.of(start).arithmetic.numpy
    return np.asarray(np.arange(count, dtype=wide) * delta.item() + start.item(), start.dtype)
