"""Fused values on the CPU: each is a vector if it varies with the lane, and otherwise a scalar."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

from preheat import dims
from preheat.compiler.codegen.fused import Fused
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.frame import Frame
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.template import Fault
from preheat.compiler.ir import Op, Value
from preheat.compiler.schedule.group import Group, Read
from preheat.compiler.schedule.schedule import Schedule
from preheat.dims import Dim
from preheat.dtypes import DType, Scalar
from preheat.plan import CpuTarget

_WIDEST_SHUFFLE = 4
"""Up to this stride, loading everything and picking lanes is faster than a gather."""


class LlvmFused(Fused[Val]):
    def __init__(self, schedule: Schedule, group: Group, target: CpuTarget) -> None:
        super().__init__(schedule, group)
        self.frame = Frame(target.lanes, wide_offsets=schedule.wide_offsets)
        self.fn = self.frame.fn

    def buffer(self, value: Value) -> Pointer:
        return self.frame.pointer(value, scalars.storage_type(value.dtype))

    def read(self, base: Pointer, offset: Dim, conditions: tuple[Val, ...] = ()) -> Val:
        """A scalar, a whole vector or a gather, as `offset` requires."""
        frame = self.frame
        start, scattered = self._split(offset)
        pointer = frame.address(base, start)
        uniform = [condition for condition in conditions if condition.type.lanes == 1]
        by_lane = [condition for condition in conditions if condition.type.lanes > 1]
        if frame.mask and (by_lane or scattered != 0):
            by_lane.append(frame.mask)
        mask = self.all_of(by_lane) if by_lane else None
        stride, irregular = dims.split_linear(scattered, frame.lane)
        if irregular != 0 or not isinstance(stride, int) or not 0 <= stride <= _WIDEST_SHUFFLE:
            wanted = self.all_of([*uniform, *by_lane]) if uniform or by_lane else None
            return pointer.gather(frame.formula(scattered), wanted and wanted.spread(frame.lanes))
        if mask and scattered == 0:
            uniform.append(mask.any())
        # Choosing between two pointers is much cheaper than a masked load.
        pointer = pointer.or_zeros(self.all_of(uniform)) if uniform else pointer
        if stride > 1:
            return pointer.load_every(stride, frame.lanes, mask)
        if stride == 1:
            return pointer.load(frame.lanes, mask)
        return mask.select(pointer.load(), 0) if mask else pointer.load()

    def write(self, base: Pointer, offset: Dim, value: Val) -> None:
        frame = self.frame
        start, scattered = self._split(offset)
        pointer = frame.address(base, start)
        if scattered == 0:
            pointer.store(value.lane(0))
        elif scattered == frame.lane.expr:
            pointer.store(value.spread(frame.lanes), frame.mask)
        else:
            pointer.scatter(frame.formula(scattered), value.spread(frame.lanes), frame.mask)

    def number(self, number: Scalar, dtype: DType) -> Val:
        return self.fn.constant(number, dtype.arithmetic)

    def operation(self, op: Op, dtype: DType, *operands: Val) -> Val:
        return scalars.operation(op, *operands)

    def _concatenated(self, parts: Sequence[Read], axis: int, conditions: tuple[Val, ...]) -> Val:
        """Most vectors lie within one part, and jump over the work of the others."""
        frame, (first, position) = self.frame, parts[0]
        if not any(frame.varies_by_lane(self.bound(along)) for along in position):
            return super()._concatenated(parts, axis, conditions)
        result = self.fn.variable(self.number(0, first.dtype).spread(frame.lanes))
        for part, moved in parts:
            ends = moved[axis], part.shape[axis] - 1 - moved[axis]
            inside = self.all_of(map(self._test_vector, ends))
            with self.fn.when(inside.any()):
                term = self.element(part, moved, (*conditions, inside.pinned()))
                result.set(inside.select(term, result.get()))
        return result.get()

    def _test_vector(self, formula: Dim) -> Val:
        """Like `test`, but a scalar where the answer can change only between two vectors."""
        whole = dims.floordiv(self.bound(formula), self.frame.lanes)
        return self.test(formula if self.frame.varies_by_lane(whole) else whole)

    def _split(self, offset: Dim) -> tuple[Dim, Dim]:
        """The part of `offset` that all lanes share, and the rest."""
        varies = self.frame.varies_by_lane
        scattered = dims.polynomial(t for t in dims.terms(offset) if varies(dims.polynomial([t])))
        return offset - scattered, scattered

    def _cast(self, term: Val, source: DType, to: DType) -> Val:
        return scalars.cast(term, to)

    def _integer(self, formula: Dim) -> Val:
        return self.frame.formula(formula, DType.INT64)

    def _is_nonnegative(self, formula: Dim) -> Val:
        return self.frame.formula(formula) >= 0

    def _as_index(self, term: Val, extent: Dim) -> Dim:
        return self.frame.index(term, extent)

    def _load(self, value: Value, offset: Dim, conditions: tuple[Val, ...]) -> Val:
        return scalars.from_storage(self.read(self.buffer(value), offset, conditions), value.dtype)

    def _store(self, value: Value, offset: Dim, term: Val, conditions: tuple[Val, ...]) -> None:
        with self.fn.when(self.all_of(conditions)) if conditions else nullcontext():
            self.write(self.buffer(value), offset, scalars.to_storage(term, value.dtype))

    def _report(self, fault: Fault, conditions: tuple[Val, ...]) -> None:
        mask = self.frame.mask
        with self.fn.when(self.all_of([*conditions, *([mask] if mask else [])]).any()):
            self.frame.pointer(fault, DType.INT32).store(self.fn.constant(1, DType.INT32))

    def _remember(self, key: Hashable, term: Val) -> None:
        self.fn.remember(key, term)

    def _recall(self, key: Hashable) -> Val | None:
        return self.fn.recall(key)
