"""Between real numbers and the integer codes that stand for them."""

from __future__ import annotations

import numpy as np

from preheat.dtypes import Array, DType


def quantize(x: Array, scale: Array, zero: Array, dtype: DType) -> Array:
    codes = np.rint(x / scale) + zero
    return np.asarray(np.fmin(np.fmax(codes, dtype.lowest), dtype.highest)).astype(dtype.numpy)


def dequantize(codes: Array, scale: Array, zero: Array) -> Array:
    return np.asarray((codes.astype(np.int32) - zero).astype(scale.dtype) * scale)
