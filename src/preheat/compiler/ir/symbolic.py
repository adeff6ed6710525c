"""Symbolic shape propagation: runs the IR on small integer tensors whose entries are sizes.

So the arithmetic that exporters do on shapes leaves no kernel behind.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from preheat import dims
from preheat.compiler.ir import oracle
from preheat.compiler.ir import primitives as prim
from preheat.compiler.ir.elementwise import Op
from preheat.compiler.ir.value import Value, at
from preheat.dims import Condition, Dim
from preheat.dtypes import Array, DType

Decide: TypeAlias = Callable[[Condition], bool | None]
MOST_ENTRIES = 64
LONGEST_FORMULA = 10_000
"""Each node can double one, so that a few dozen would fill the memory."""


def is_small(value: Value) -> bool:
    return isinstance(value.size, int) and value.is_static and value.size <= MOST_ENTRIES


def entries(value: Value, decide: Decide = Condition.decide) -> list[Dim] | None:
    """The elements of `value` in row-major order, if sizes alone determine them."""
    return Evaluator(decide).entries(value)


class Evaluator:
    """Evaluates small tensors as NumPy arrays of sizes. `decide` settles their comparisons."""

    def __init__(self, decide: Decide) -> None:
        self._decide = decide
        self._arrays: dict[Value, Array | None] = {}

    def entries(self, value: Value) -> list[Any] | None:
        found = self._array(value)
        return None if found is None else list(found.flat)

    def _array(self, value: Value) -> Array | None:
        if value not in self._arrays:
            self._arrays[value] = self._evaluate(value) if self._covers(value) else None
        return self._arrays[value]

    def _covers(self, value: Value) -> bool:
        return is_small(value) and value.dtype in (DType.INT64, DType.INT32, DType.BOOL)

    def _evaluate(self, value: Value) -> Array | None:
        operands = []
        for operand in value.inputs:
            if (array := self._array(operand)) is None:
                return None
            operands.append(array)
        positions = itertools.product(*(range(dims.evaluate(n, {})) for n in value.shape))
        found: Sequence[object]
        match value.op:
            case prim.Constant(data):
                found = [(float if value.dtype.is_float else int)(x) for x in data.flat]
            case prim.Sizes(sizes):
                found = sizes
            case prim.Iota(formula):
                found = [at([formula], value.shape, position)[0] for position in positions]
            case prim.Elementwise():
                columns = zip(*(array.flat for array in operands), strict=True)
                found = [self._apply(value, column) for column in columns]
            case prim.Reduce(op, axes):
                found = self._reduce(op, value.dtype, operands[0], axes)
            case prim.Reindex(index, valid) if not _mentions_sizes([*index, *valid]):
                found = list(oracle.evaluate(value, operands, {}).flat)
            case prim.Concat():
                found = list(oracle.evaluate(value, operands, {}).flat)
            case prim.Gather() if not _mentions_sizes([n for x in operands[1:] for n in x.flat]):
                coordinates = [along.astype(np.int64) for along in operands[1:]]
                found = list(oracle.evaluate(value, [operands[0], *coordinates], {}).flat)
            case _:
                return None
        if any(entry is None for entry in found):
            return None
        return np.array(found, object).reshape([dims.evaluate(n, {}) for n in value.shape])

    def _reduce(self, op: Op, dtype: DType, x: Array, axes: tuple[int, ...]) -> Sequence[object]:
        if op not in (Op.ADD, Op.MUL):
            return [None]
        return list(np.array((np.sum if op is Op.ADD else np.prod)(x, axes), object).flat)

    def _apply(self, value: Value, operands: Sequence[Any]) -> object:
        assert isinstance(value.op, prim.Elementwise)
        dtype = value.dtype
        result = self._exact(value.op.op, dtype, operands)
        wraps = isinstance(result, int) and not dtype.lowest <= result <= dtype.highest
        is_unwieldy = isinstance(result, dims.Expr) and len(result.key) > LONGEST_FORMULA
        return None if wraps or is_unwieldy else result

    def _exact(self, op: Op, dtype: DType, operands: Sequence[Dim]) -> Dim | None:
        match op, operands:
            case Op.CAST, [a]:
                return self._truth(~dims.equal(a, 0)) if dtype is DType.BOOL else a
            case Op.NEG, [a]:
                return -a
            case Op.NOT, [a] if dtype is DType.BOOL:
                return 1 - a
            case Op.ADD, [a, b]:
                return a + b
            case Op.SUB, [a, b]:
                return a - b
            case Op.MUL, [a, b]:
                return a * b
            case Op.MIN, [a, b]:
                return dims.minimum(a, b)
            case Op.MAX, [a, b]:
                return dims.maximum(a, b)
            case Op.AND | Op.OR, [a, b] if dtype is DType.BOOL:
                return a * b if op is Op.AND else a + b - a * b
            case Op.DIV | Op.REM, [a, b]:
                if self._decide(dims.at_least(a, 0)) and self._decide(dims.at_least(b, 1)):
                    return dims.floordiv(a, b) if op is Op.DIV else dims.mod(a, b)
            case Op.EQUAL, [a, b]:
                return self._truth(dims.equal(a, b))
            case Op.LESS | Op.LESS_EQUAL, [a, b]:
                return self._truth(dims.at_least(b, a + int(op is Op.LESS)))
            case Op.WHERE, [condition, a, b]:
                return a if condition else b
        return None

    def _truth(self, condition: Condition) -> Dim | None:
        answer = self._decide(condition)
        return None if answer is None else int(answer)


def _mentions_sizes(formulas: Sequence[Dim]) -> bool:
    return any(isinstance(v, dims.Symbol) for formula in formulas for v in dims.variables(formula))
