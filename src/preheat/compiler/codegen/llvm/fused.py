"""Fused values on the CPU: each is a vector if it varies with the lane, and otherwise a scalar."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from preheat import dims
from preheat.compiler.codegen.fused import Fused
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.codegen.llvm.builder import KernelBuilder
from preheat.compiler.codegen.llvm.dsl import Val, vector_of
from preheat.compiler.codegen.llvm.pointer import ZEROS_BYTES, Pointer
from preheat.compiler.codegen.template import ErrorFlag
from preheat.compiler.ir import Op, Value
from preheat.compiler.ir.estimate import typical_sizes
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
        self.builder = KernelBuilder(target.lanes, wide_offsets=schedule.wide_offsets)
        self.fn = self.builder.fn
        self.fn.converts_float16 = target.converts_float16
        self._roomy: dict[Pointer, Pointer] = {}
        self.has_masks = target.has_mask_registers
        self._assumed: Sequence[Dim] = ()
        self._pin: Val | int = 0
        self._first_taps: dict[Hashable, int] = {}

    def buffer(self, value: Value) -> Pointer:
        return self.builder.pointer(value, scalars.storage_type(value.dtype))

    @contextmanager
    def overreading(self, values: Iterable[Value], has_room: Val) -> Iterator[None]:
        """A branch on `has_room`, in which loads of `values` may run past a row with no mask."""
        with self.fn.when(has_room):
            here = self.fn.constant(0).pinned()  # Such a load must not rise above the test.
            self._roomy = {base: base + here for base in map(self.buffer, values)}
            yield
            self._roomy = {}

    @contextmanager
    def assuming(self, formulas: Sequence[Dim], holds: Val) -> Iterator[None]:
        """A branch on `holds`, in which `formulas` are non-negative and so need no masks."""
        with self.fn.when(holds):
            # No load may rise above the test.
            self._assumed, self._pin = formulas, self.fn.constant(0).pinned()
            yield
            self._assumed, self._pin = (), 0

    def tests(self, formulas: Iterable[Dim]) -> tuple[Val, ...]:
        return super().tests(x for x in formulas if x not in self._assumed)

    def load(self, value: Value, offset: Dim, conditions: tuple[Val, ...]) -> Val:
        """Elements of a buffer, in their arithmetic type. `offset` is already bound."""
        return self._load(value, offset, conditions)

    def preload(self, read: Read, term: Val) -> None:
        """Give an operand's element, which the template has loaded itself."""
        self._remember((*read, ()), term)

    def read(self, base: Pointer, offset: Dim, conditions: tuple[Val, ...] = ()) -> Val:
        """A scalar load, a vector load or a gather, as `offset` varies from lane to lane."""
        start, scattered = self._split(offset)
        stride = self._stride(scattered)
        if isinstance(stride, int) and 0 <= stride <= _WIDEST_SHUFFLE:
            return self._read_near(base, start, stride, conditions)
        builder = self.builder
        uniform = [condition for condition in conditions if condition.type.lanes == 1]
        if len(uniform) == len(conditions) and (picks := self._pattern(scattered)):
            low = min(picks)
            near = self._or_zeros(base, start + low, uniform).load(max(picks) - low + 1)
            near = near.resized(builder.lanes)
            return near.shuffle(near, [pick - low for pick in picks]).resized(builder.lanes)
        if stride is not None and self._unmasked_lanes and not conditions:
            return vector_of([x.load() for x in self._places(base, start, stride)], builder.lanes)
        wanted = (*conditions, builder.mask) if builder.mask else conditions
        mask = self.all_of(wanted).spread(builder.lanes) if wanted else None
        pointer, offsets = builder.address(base, start), builder.formula(scattered)
        is_invariant = max(offsets.depth, mask.depth if mask else 0) < pointer.address.depth
        if stride is None and is_invariant and self.has_masks and pointer.can_permute(offsets):
            is_dense = self._is_nearly_dense(scattered)
            return pointer.gather_invariant(offsets, mask, is_usually_near=is_dense)
        return pointer.gather(offsets, mask)

    def _is_nearly_dense(self, scattered: Dim) -> bool:
        """Whether a formula puts the first lanes side by side, as in a tile or a reflected pad."""
        lane, indices = self.builder.lane, dims.indices(scattered)
        if any(self.builder.varies_by_lane(index.expr) for index in indices - {lane}):
            return False
        start = typical_sizes(scattered) | {index.name: 0 for index in indices}
        a, b = (dims.evaluate(scattered, start | {lane.name: n}) for n in (0, 2))
        return bool(abs(a - b) <= 2)

    def _pattern(self, scattered: Dim) -> list[int]:
        """Each live lane's offset, if they are constants within one vector, as when upsampling."""
        lane, live = self.builder.lane, self.builder.live_lanes
        if not isinstance(live, int) or live == 1 or dims.variables(scattered) != {lane}:
            return []
        picks = [int(dims.evaluate(scattered, {lane.name: n})) for n in range(live)]
        return picks if max(picks) - min(picks) < self.builder.lanes else []

    def _read_near(
        self, base: Pointer, start: Dim, stride: int, conditions: tuple[Val, ...]
    ) -> Val:
        builder = self.builder
        uniform = [condition for condition in conditions if condition.type.lanes == 1]
        by_lane = [condition for condition in conditions if condition.type.lanes > 1]
        if stride == 1 and self._unmasked_lanes and not by_lane:
            pointer = self._or_zeros(base, start, uniform)
            return pointer.load(self._unmasked_lanes).resized(builder.lanes)
        if builder.mask and (by_lane or stride):
            by_lane.append(builder.mask)
        mask = self.all_of(by_lane) if by_lane else None
        if stride == 0:
            whole = self._or_zeros(base, start, [*uniform, mask.any()] if mask else uniform).load()
        elif roomy := self._roomy.get(base):
            whole = self._or_zeros(roomy, start, uniform).load_every(stride, builder.lanes, None)
        else:
            return self._or_zeros(base, start, uniform).load_every(stride, builder.lanes, mask)
        return mask.select(whole, 0) if mask else whole

    def write(self, base: Pointer, offset: Dim, value: Val) -> None:
        builder = self.builder
        start, scattered = self._split(offset)
        pointer, stride = builder.address(base, start), self._stride(scattered)
        if stride == 0:
            pointer.store(value.lane(0))
        elif stride == 1 and isinstance(builder.live_lanes, int):
            pointer.store(value.spread(builder.lanes).resized(builder.live_lanes))
        elif stride == 1:
            pointer.store(value.spread(builder.lanes), builder.mask)
        elif self.has_masks and isinstance(stride, int) and 1 < stride <= _WIDEST_SHUFFLE:
            pointer.store_every(stride, value.spread(builder.lanes), builder.mask)
        elif stride is not None and self._unmasked_lanes:
            for lane, place in enumerate(self._places(base, start, stride)):
                place.store(value.lane(lane))
        else:
            pointer.scatter(builder.formula(scattered), value.spread(builder.lanes), builder.mask)

    def number(self, number: Scalar, dtype: DType) -> Val:
        return self.fn.constant(number, dtype.arithmetic)

    def operation(self, op: Op, dtype: DType, *operands: Val) -> Val:
        return scalars.operation(op, *operands)

    def _concatenated(self, parts: Sequence[Read], axis: int, conditions: tuple[Val, ...]) -> Val:
        """A concat with a branch for each part, since most vectors lie within just one."""
        builder, (first, position) = self.builder, parts[0]
        if not any(builder.varies_by_lane(self.bound(along)) for along in position):
            return super()._concatenated(parts, axis, conditions)
        result = self.fn.variable(self.number(0, first.dtype).spread(builder.lanes))
        for part, moved in parts:
            ends = moved[axis], part.shape[axis] - 1 - moved[axis]
            inside = self.all_of(map(self._test_vector, ends))
            with self.fn.when(inside.any()):
                term = self.element(part, moved, (*conditions, inside.pinned()))
                result.set(inside.select(term, result.get()))
        return result.get()

    def _test_vector(self, formula: Dim) -> Val:
        """Like `test`, but a scalar where the answer can change only between two vectors."""
        whole = dims.floordiv(self.bound(formula), self.builder.lanes)
        return self.test(formula if self.builder.varies_by_lane(whole) else whole)

    @property
    def _unmasked_lanes(self) -> int:
        """How many lanes are on the axis, if that is known and a mask would be slow. Else 0."""
        live = self.builder.live_lanes
        return live if isinstance(live, int) and not self.has_masks else 0

    def _places(self, base: Pointer, start: Dim, stride: Dim) -> list[Pointer]:
        """A pointer for each lane. LLVM would work them out in a vector, and take that apart."""
        first = self.builder.address(base, start)
        return [self.builder.address(first, lane * stride) for lane in range(self._unmasked_lanes)]

    def _or_zeros(self, base: Pointer, offset: Dim, conditions: Sequence[Val]) -> Pointer:
        """A pointer to `offset`, or to a block of zeros where a condition is false.

        That is much cheaper than a masked load. Small offsets are added after the choice, so that
        inner loops and the taps of a window's row share one.
        """
        builder, room = self.builder, ZEROS_BYTES // 4 // base.dtype.itemsize
        if not conditions:
            return builder.address(base, offset)
        valid, parts = self.all_of(conditions), (dims.polynomial([x]) for x in dims.terms(offset))
        outer, depths = offset, {part: builder.formula(part).depth for part in parts}
        for part in sorted(depths, key=depths.__getitem__, reverse=True):
            low, high = dims.interval(offset - outer + part)
            if depths[part] > valid.depth and 0 <= low <= high < room:
                outer -= part
        constant = dims.constant_term(outer)
        step = constant - self._first_taps.setdefault((base, outer - constant, valid), constant)
        chosen = outer - step if 0 <= step < room else outer
        # Rows that lie a free size apart share all but their last addition, which spares registers.
        fixed = dims.polynomial(x for x in dims.terms(chosen) if all(a.is_size for a in x[0]))
        row = builder.address(builder.address(base, chosen - fixed), fixed)
        return builder.address(row.or_zeros(valid), offset - chosen)

    def _stride(self, scattered: Dim) -> Dim | None:
        """The distance from lane to lane, if it is constant."""
        stride, irregular = dims.split_linear(scattered, self.builder.lane)
        return stride if irregular == 0 and not self.builder.varies_by_lane(stride) else None

    def _split(self, offset: Dim) -> tuple[Dim, Dim]:
        """The part of `offset` that all lanes share, and the rest."""
        varies = self.builder.varies_by_lane
        scattered = dims.polynomial(
            (monomial, factor)
            for monomial, factor in dims.terms(offset)
            if any(varies(atom.expr) for atom in monomial)
        )
        return offset - scattered, scattered

    def _cast(self, term: Val, source: DType, to: DType) -> Val:
        return scalars.cast(term, to)

    def _integer(self, formula: Dim) -> Val:
        return self.builder.formula(formula, DType.INT64)

    def _is_nonnegative(self, formula: Dim) -> Val:
        # With the constant on the right, the tests of neighbouring taps share the rest.
        constant = dims.constant_term(formula)
        return self.builder.formula(formula - constant) >= -constant

    def _as_index(self, term: Val, extent: Dim) -> Dim:
        return self.builder.index(term, extent)

    def _load(self, value: Value, offset: Dim, conditions: tuple[Val, ...]) -> Val:
        stored = self.read(self.buffer(value) + self._pin, offset, conditions)
        return scalars.from_storage(stored, value.dtype)

    def _store(self, value: Value, offset: Dim, term: Val, conditions: tuple[Val, ...]) -> None:
        with self.fn.when(self.all_of(conditions)) if conditions else nullcontext():
            self.write(self.buffer(value), offset, scalars.to_storage(term, value.dtype))

    def _report(self, flag: ErrorFlag, conditions: tuple[Val, ...]) -> None:
        mask = self.builder.mask
        with self.fn.when(self.all_of([*conditions, *([mask] if mask else [])]).any()):
            self.builder.pointer(flag, DType.INT32).store(self.fn.constant(1, DType.INT32))

    def _remember(self, key: Hashable, term: Val) -> None:
        self.fn.remember(key, term)

    def _recall(self, key: Hashable) -> Val | None:
        return self.fn.recall(key)
