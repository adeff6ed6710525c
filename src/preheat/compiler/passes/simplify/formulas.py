"""What the rules ask about a value's formulas."""

from __future__ import annotations

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import DType


def variables_of(value: Value) -> set[dims.Symbol | dims.Index]:
    match value.op:
        case ir.Reindex(index, valid):
            return {v for formula in (*index, *valid) for v in dims.variables(formula)}
        case ir.Iota(formula):
            return set(dims.variables(formula))
    return set()


def needs_a_position(value: Value, extent: Dim) -> bool:
    """Whether a view that repeats along an axis may be in bounds only because that axis is empty.

    Then it cannot be read just once, in place of `extent` times.
    """
    if not isinstance(value.op, ir.Reindex) or dims.proves_at_least(extent, 1):
        return False
    for formula, room in zip(value.op.index, value.inputs[0].shape, strict=True):
        is_tied = dims.variables(extent) & (dims.variables(formula) | dims.variables(room))
        if (is_tied or not dims.indices(formula)) and not dims.proves_within(formula, room):
            return True
    return False


def as_formula(value: Value) -> Dim | None:
    """An int64 tensor as a formula of the position, if it is one."""
    if value.dtype is not DType.INT64:
        return None
    if isinstance(value.op, ir.Iota):
        return value.op.formula
    index = ir.axes(value.shape)
    if isinstance(value.op, ir.Reindex) and not value.op.valid:
        index, value = value.op.index, value.inputs[0]
    if isinstance(value.op, ir.Sizes) and value.size == 1:
        return value.op.entries[0]
    if isinstance(value.op, ir.Constant) and value.size != 0:
        numbers = value.op.data.reshape(-1)
        step = int(numbers[1]) - int(numbers[0]) if numbers.size > 1 else 0
        small = -(2**31) < numbers.min() <= numbers.max() < 2**31
        if small and (np.diff(numbers) == step).all():
            return int(numbers[0]) + step * dims.flatten(index, value.shape)
    return None
