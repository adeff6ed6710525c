"""Operators that prepare features."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_choice,
    check_exact_rank,
    check_length,
    check_rank,
)
from preheat.compiler.frontend.onnx.operators.gathering import below, checked
from preheat.compiler.frontend.onnx.operators.reductions import l1_norm, l2_norm, largest
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dtypes import Array, DType, Scalar

_DIRECT_KEYS = 2**14
"""Whole numbers below this, such as categories and leaves' ids, index a table."""


@lowers("ai.onnx.ml.Scaler")
def scaler(
    context: Context, x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Value:
    real = x if x.dtype.is_float else x.cast(DType.FLOAT32)
    shift, factor = (_by_feature(context, numbers, real) for numbers in (offset, scale))
    return ((real - shift) * factor).cast(DType.FLOAT32)


@lowers("ai.onnx.ml.Normalizer")
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    norms = {"MAX": largest, "L1": l1_norm, "L2": l2_norm}
    check_choice("norm", norm, *norms)
    check_exact_rank("its input", x, 1, 2)
    x, axes = x.cast(DType.FLOAT32), [x.rank - 1]
    size = norms[norm](x, axes)
    return x / ir.unreduce(ir.where(size.equals(0), 1, size), x, axes)


@lowers("ai.onnx.ml.Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ((x if x.dtype.is_float else x.cast(DType.FLOAT64)) > threshold).cast(x.dtype)


@lowers("ai.onnx.ml.Imputer")
def imputer(
    context: Context,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    imputed = imputed_value_floats if x.dtype.is_float else imputed_value_int64s
    check(imputed, f"it has no values to impute for {x.dtype}")
    missing = _matches(x, replaced_value_float if x.dtype.is_float else replaced_value_int64)
    return ir.where(missing, _by_feature(context, imputed, x), x)


@lowers("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(context: Context, x: Value, features: Value) -> Value:
    check_rank(x, 1)
    rows = ir.insert_axes(x, [0]) if x.rank == 1 else x
    picks = checked(ir.reshape(features, [features.size]))
    return ir.take(rows, picks, rows.rank - 1, str(context.origin))


@lowers("ai.onnx.ml.FeatureVectorizer")
def join_features(context: Context, *parts: Value, inputdimensions: Sequence[int] = ()) -> Value:
    """Each input is cut or padded to the width that is declared for it."""
    check_length("inputdimensions", inputdimensions, len(parts))
    check(min(inputdimensions) >= 0, "inputdimensions is negative")
    rows = list(map(as_rows, parts))
    fitted = []
    for x, width in zip(rows, inputdimensions, strict=True):
        padded = ir.pad(x, [(0, width - x.shape[1])])
        fitted.append(context.conform(padded, (rows[0].shape[0], width), "an input"))
    return ir.concat(fitted, 1)


@lowers("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    context: Context, x: Value, *, cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Value:
    check(cats_int64s, "it has no categories")
    count = len(cats_int64s)
    keys = np.array(cats_int64s, np.int64)
    chosen = _look_up(context, x.cast(DType.INT64), keys, np.arange(count), count)
    chosen = chosen if zeros else below(context, chosen, count)
    return ir.insert_axes(chosen, [x.rank]).equals(ir.positions([count], 0)).cast(DType.FLOAT32)


@lowers("ai.onnx.ml.LabelEncoder", since=2)
def label_encoder(
    context: Context,
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_tensor: Array | None = None,
) -> Value:
    keys = _only("keys", keys_floats, keys_int64s, keys_tensor)
    values = _only("values", values_floats, values_int64s, values_tensor)
    check_length("its list of values", values, len(keys))
    check(DType.of(keys) is x.dtype, f"its keys are {keys.dtype}, but its input is {x.dtype}")
    default = default_float if DType.of(values).is_float else default_int64
    if default_tensor is not None:
        check_length("default_tensor", default_tensor.reshape(-1), 1)
        default = default_tensor.item()
    return _look_up(context, x, keys, values, default)


def as_rows(x: Value) -> Value:
    """In float32, with a row for each example. A vector is one example."""
    check_rank(x, 1)
    shape = (1, x.size) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:]))
    return ir.reshape(x.cast(DType.FLOAT32), shape)


def _look_up(context: Context, x: Value, keys: Array, values: Array, default: Scalar) -> Value:
    """Maps keys to values by a table or a binary search. The last duplicate wins; NaN matches."""

    def entry(table: Array, place: Value) -> Value:
        return ir.take(ir.constant(table), place, 0, str(context.origin))

    if x.dtype.is_integer and keys.size and 0 <= keys.min() <= keys.max() < _DIRECT_KEYS:
        # The length is rounded up, so that similar tables share a kernel.
        table = np.full(1 << int(keys.max() + 1).bit_length(), default, values.dtype)
        distinct, latest = np.unique(keys[::-1], return_index=True)
        table[distinct] = values[::-1][latest]
        wide, beyond = x.cast(DType.INT64), len(table) - 1
        return entry(table, ir.where(wide < 0, beyond, wide.at_most(beyond)))
    result = ir.full(x.shape, default, DType.of(values))
    for value in values[np.isnan(keys)][-1:]:
        result = ir.where(_matches(x, math.nan), value.item(), result)
    order = np.argsort(keys, kind="stable")[: np.count_nonzero(~np.isnan(keys))]
    if not order.size:
        return result
    keys, place, remaining = keys[order], ir.full(x.shape, 0, DType.INT64), order.size
    while half := remaining // 2:
        place = ir.where(entry(keys, place + half) <= x, place + half, place)
        remaining -= half
    return ir.where(entry(keys, place).equals(x), entry(values[order], place), result)


def _only(
    name: str, floats: Sequence[float] | None, integers: Sequence[int] | None, tensor: Array | None
) -> Array:
    forms = (floats, np.float32), (integers, np.int64), (tensor, None)
    given = [np.array(data, dtype).reshape(-1) for data, dtype in forms if data is not None]
    check(len(given) == 1, f"it needs exactly one list of {name}")
    return given[0]


def _matches(x: Value, number: Scalar) -> Value:
    return ir.apply(Op.IS_NAN, x) if math.isnan(number) else x.equals(number)


def _by_feature(context: Context, numbers: Sequence[float], x: Value) -> Value:
    table = ir.constant(numbers, x.dtype)
    return context.broadcast_to(context.scalar(table) if len(numbers) == 1 else table, x.shape)
