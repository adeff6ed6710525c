"""Floats as integer keys in the same order. Both zeros are 0, and NaN is the least key of all.

So one range of keys can state any comparison, together with its rule for missing values.
"""

from __future__ import annotations

import numpy as np

from preheat.compiler import ir
from preheat.compiler.ir import Op, Value
from preheat.dtypes import Array, DType

_KEY_TYPES = {DType.FLOAT32: DType.INT32, DType.FLOAT64: DType.INT64}


def keys_of(x: Value) -> Value:
    kind = _KEY_TYPES[x.dtype]
    bits = x.bits_as(kind)
    size = bits & kind.highest
    number = ir.where(bits < 0, -size, size)
    return ir.where(ir.apply(Op.IS_NAN, x), kind.lowest, number)


def constant_keys(numbers: Array) -> Array:
    kind = _KEY_TYPES[DType.of(numbers)]
    size = np.abs(numbers).view(kind.numpy)
    return np.where(np.isnan(numbers), kind.lowest, np.where(numbers < 0, -size, size))
