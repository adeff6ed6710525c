"""Data movement on tensors of strings. Rarer operators run in kernels, on dictionary codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from preheat.dtypes import Array
from preheat.host.registry import OperandError, defines, each, require, vector


@defines("preheat.Encode", several=True)
def encode(*tensors: Array) -> tuple[Array, ...]:
    """Dictionary encoding: a table of strings, then each tensor as indices. "" is at 0."""
    table = {"": 0}
    codes = [each(lambda word: table.setdefault(word, len(table)), x, np.int64) for x in tensors]
    return np.array(list(table), object), *codes


@defines("Identity", shares=True, fixed_axes=None)
def identity(x: Any) -> Any:
    return x


@defines("Shape", fixed_axes=[0])
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@defines("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@defines("Reshape", shares=True, library_checks=True)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    extents = vector(shape, "the shape")
    if 0 in extents and not allowzero:
        extents = [extent or x.shape[axis] for axis, extent in enumerate(extents)]
    if extents and min(extents) < -1:
        raise OperandError(f"it asks for the length {min(extents)}")
    return x.reshape(extents)


@defines("Flatten", shares=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@defines("Squeeze", shares=True, library_checks=True)
def squeeze(x: Array, given: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    return x.squeeze(tuple(axes if given is None else given.ravel()) or None)


@defines("Unsqueeze", shares=True, library_checks=True)
def unsqueeze(x: Array, given: Array | None = None, *, axes: Sequence[int] = ()) -> Array:
    return np.expand_dims(x, tuple(axes if given is None else given.ravel()))


@defines("Transpose", shares=True, library_checks=True)
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


@defines("Concat", library_checks=True)
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@defines("Slice", shares=True, library_checks=True)
def strided_slice(
    x: Array,
    *bounds: Array | None,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] | None = None,
) -> Array:
    given: list[Any] = [None if x is None else vector(x, "a bound, axis or step") for x in bounds]
    given = [*(given or [starts, ends, axes]), None, None]
    along = normalize_axis_tuple(range(len(given[0])) if given[2] is None else given[2], x.ndim)
    steps = given[3] or [1] * len(along)
    index: Any = [slice(None)] * x.ndim
    for axis, start, end, step in zip(along, given[0], given[1], steps, strict=True):
        # Python would start a backward slice before the first element.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


@defines("Gather", library_checks=True)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    picked = x.take(indices, axis)
    return picked if type(picked) is np.ndarray else np.array(picked, x.dtype)


@defines("ai.onnx.ml.ArrayFeatureExtractor", library_checks=True)
def extract_features(x: Array, features: Array) -> Array:
    picks = features.ravel()
    # This picks the labels of many classifiers. `argmin` is far quicker to call than `min`.
    if picks.size and picks[picks.argmin()] < 0:
        raise OperandError("an index is negative")
    return (x[None] if x.ndim == 1 else x).take(picks, -1)


@defines("Equal", library_checks=True)
def equal(a: Array, b: Array) -> Array:
    return np.asarray(np.equal(a, b))


@defines("Where", library_checks=True)
def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)
