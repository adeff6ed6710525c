"""Fused values in Triton: each is a block, whose shape follows from its tile axes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from preheat import dims
from preheat.compiler.codegen.fused import Fused
from preheat.compiler.codegen.template import ErrorFlag
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.ir import Op, Value
from preheat.compiler.ir.heavy import tile_operands
from preheat.compiler.schedule.group import Group, Read
from preheat.compiler.schedule.schedule import Schedule
from preheat.compiler.schedule.tf32 import Rounding
from preheat.dims import Dim, Index, Shape
from preheat.dtypes import DType, Scalar
from preheat.plan import GpuTarget

WAIT, _RELEASE = "tl.extra.cuda.gdc_wait()", "tl.extra.cuda.gdc_launch_dependents()"
_ROUND_TO_TF32 = {Rounding.PLAIN: "round_to_tf32({})", Rounding.REVERSIBLE: "carry_to_tf32({}, 1)"}


class TritonFused(Fused[Term]):
    def __init__(self, schedule: Schedule, group: Group, target: GpuTarget, source: Source) -> None:
        super().__init__(schedule, group)
        self.source = source
        self._epoch = 0
        if target.has_pdl:
            self._synchronize_for_pdl()

    def _synchronize_for_pdl(self) -> None:
        """Programmatic dependent launch: waits for the kernels ahead, and lets the next start.

        In a run of concurrent kernels, only the first waits before its work.
        """
        source, run = self.source, self.schedule.concurrent_with.get(self.group, [self.group])
        # The blocks of a kernel that starts beside a large one pile up on the SMs that end first.
        is_light = self.schedule.has_few_rows and not tile_operands(self.group.anchor)
        # Releasing a kernel that has to wait is slower, unless it has weights to fetch.
        if self.schedule.streams_weights or (is_light and len(run) == 1):
            source.line(_RELEASE)
        if self.group is run[0]:
            source.line(WAIT)
        else:
            # The run's first kernel has waited. This one must only not end before those ahead.
            source.closing.append(f"if tl.program_id(0) == tl.num_programs(0) - 1: {WAIT}")
        if self.group is not run[-1] or (is_light and len(run) > 1):
            source.line(_RELEASE)

    def tile(self, operand: Value, position: Shape, axes: Iterable[Index]) -> Term:
        """A block for tensor cores: in its storage type, and zero wherever it overhangs."""
        stored, offset, valid = self.locate(operand, position)
        float8 = scalars.FLOAT8_TYPES.get(stored.dtype)
        return self._load_block(stored, self.bound(offset), self.tests(valid), axes, float8)

    def load_ahead(self, reads: Iterable[Read]) -> None:
        """Prefetch into registers. Nothing waits until the elements are asked for."""
        for value, position in reads:
            if self.is_inside(value, position):
                offset = self.bound(self.schedule.layout.offset(value, position))
                self._load_block(value, offset, (), ())

    def forget_elements(self) -> None:
        """Call this before binding the loops to other tile axes."""
        self._epoch += 1

    def number(self, number: Scalar, dtype: DType) -> Term:
        return self.source.let(Term(scalars.filled(number, dtype)))

    def operation(self, op: Op, dtype: DType, *operands: Term) -> Term:
        return self._apply(scalars.operation(op, dtype), *operands)

    def _cast(self, term: Term, source: DType, to: DType) -> Term:
        return term if source is to else self._apply(scalars.conversion(source, to), term)

    def _integer(self, formula: Dim) -> Term:
        if isinstance(formula, int):
            return self.number(formula, DType.INT64)
        return self.source.formula(formula, in_int64=True)

    def _is_nonnegative(self, formula: Dim) -> Term:
        # Triton sees that a mask is constant across a vector only in the forms x >= n and x < n.
        moving = dims.polynomial(t for t in dims.terms(formula) if not all(a.is_size for a in t[0]))
        fixed = formula - moving
        if moving != 0 and all(factor < 0 for _, factor in dims.terms(moving)):
            return self._apply("{} < {}", *map(self.source.formula, (-moving, fixed + 1)))
        return self._apply("{} >= {}", *map(self.source.formula, (moving, -fixed)))

    def _as_index(self, term: Term, extent: Dim) -> Dim:
        narrowed = self._apply(f"{{}}.to(tl.{self.source.index_type})", term)
        return self.source.define(Index(self.source.fresh("pick"), extent), narrowed)

    def _load(self, value: Value, offset: Dim, conditions: tuple[Term, ...]) -> Term:
        block = self._load_block(value, offset, conditions, ())
        if self.schedule.rounded_to_tf32.get(value) is Rounding.REVERSIBLE:
            return self._apply("carry_to_tf32({}, -1)", block)
        return self._apply(scalars.after_load(value.dtype), block)

    def _store(self, value: Value, offset: Dim, term: Term, conditions: tuple[Term, ...]) -> None:
        if rounding := self.schedule.rounded_to_tf32.get(value):
            term = self._apply(_ROUND_TO_TF32[rounding], term)
        stored = self._apply(scalars.before_store(value.dtype), term)
        self._store_block(self.source.pointer(value, value.dtype), offset, stored, conditions)

    def _report(self, flag: ErrorFlag, conditions: tuple[Term, ...]) -> None:
        self._store_block(self.source.pointer(flag, DType.INT32), 0, Term("1"), conditions)

    def _remember(self, key: Hashable, term: Term) -> object:
        return self.source.remember((self._epoch, key), term)

    def _recall(self, key: Hashable) -> Term | None:
        return self.source.recall((self._epoch, key))

    def _load_block(
        self,
        value: Value,
        offset: Dim,
        conditions: tuple[Term, ...],
        axes: Iterable[Index],
        float8: str | None = None,
    ) -> Term:
        pointer = self.source.pointer(value, value.dtype)
        if float8:  # A cast of the block would keep it from going straight to shared memory.
            pointer = self.source.let(Term(f"{pointer}.to(tl.pointer_type({float8}))")).code
        address, mask = self._address(pointer, offset, axes, conditions)
        if mask is None:
            return self._apply("tl.load({})", address)
        return self._apply(
            "tl.load({}, {}, 0.0)" if float8 else "tl.load({}, {}, 0)", address, mask
        )

    def _store_block(
        self, pointer: str, offset: Dim, term: Term, conditions: tuple[Term, ...]
    ) -> None:
        address, mask = self._address(pointer, offset, term.axes, conditions)
        operands = [address, term, *([mask] if mask else [])]
        statement = combine(f"tl.store({', '.join(['{}'] * len(operands))})", *operands)
        self.source.line(statement.code, statement.axes)

    def _address(
        self, pointer: str, offset: Dim, axes: Iterable[Index], conditions: tuple[Term, ...]
    ) -> tuple[Term, Term | None]:
        term = self.source.formula(offset)
        wanted = term.axes.union(axes, *(condition.axes for condition in conditions))
        address = combine(f"{pointer} + {{}}", self.source.spread(term, wanted))
        return address, self.source.mask(wanted, conditions)

    def _apply(self, template: str, *operands: Term) -> Term:
        return self.source.let(combine(template, *operands))
