"""Writes the code for everything that is fused into a kernel.

A template owns its tiling and its main loop. It reaches values and memory through `Fused`, so it
never learns what was fused around it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.source import Source, Term, combine
from preheat.compiler.ir import Op, Value
from preheat.compiler.schedule.group import Group, concat_parts, extent, reduction_input
from preheat.compiler.schedule.schedule import Schedule
from preheat.dims import Dim, Index, Shape
from preheat.dtypes import DType
from preheat.plan import Target

Conditions: TypeAlias = tuple[Term, ...]
"""Where one is false, the element is not wanted, and its position may be out of range."""


@dataclass(frozen=True)
class Fault:
    """A pointer parameter that is not a value's buffer."""

    site: str


class Fused:
    def __init__(self, schedule: Schedule, group: Group, target: Target) -> None:
        self.source = Source(wide_offsets=schedule.wide_offsets)
        self.schedule = schedule
        self.group = group
        self.target = target
        self.computed: set[Value] = set()
        self._in_memory = {read.value for read in group.reads}
        self._binding: dict[dims.Atom, Dim] = {}
        if target.overlaps_launches:
            self.source.line("tl.extra.cuda.gdc_wait()")

    def release_next_kernel(self) -> None:
        """Let the next kernel get ready. It still waits for this one before it touches memory."""
        if self.target.overlaps_launches:
            self.source.line("tl.extra.cuda.gdc_launch_dependents()")

    def bind(self, loops: Sequence[Dim], flat: Dim) -> None:
        """Say that `loops`, outermost first, are the digits of the index `flat`."""
        digits = dims.unflatten(flat, [extent(loop) for loop in loops])
        pairs = zip(map(dims.as_atom, loops), digits, strict=True)
        self._binding |= {atom: digit for atom, digit in pairs if atom}

    def provide(self, member: Value, term: Term) -> None:
        """Give the element of a member that the template has computed itself."""
        self.computed.add(member)
        self.source.remember(member, term)

    def tile(self, operand: Value, position: Shape, lanes: Iterable[Index]) -> Term:
        """A block for tensor cores: in its storage type, and zero wherever it overhangs."""
        conditions: Conditions = ()
        if operand not in self._in_memory:
            assert isinstance(operand.op, ir.Reindex)
            self.computed.add(operand)
            conditions = self._tests(ir.at(operand.op.valid, operand.shape, position))
            operand, position = operand.inputs[0], ir.at(operand.op.index, operand.shape, position)
        return self._load(operand, position, conditions, lanes)

    def element(self, value: Value, position: Shape, conditions: Conditions = ()) -> Term:
        if value in self.group.members:
            # Fusion has shown that members are read only at their own position.
            key: object = value
            position, conditions = self.group.members[value], ()
        else:
            key = (value, position, conditions)
        if (term := self.source.recall(key)) is None:
            if value in self._in_memory:
                loaded = self._load(value, position, conditions)
                term = self._apply(scalars.after_load(value.dtype), loaded)
            else:
                self.computed.add(value)
                term = self._compute(value, position, conditions)
            self.source.remember(key, term)
        return term

    def store(self, members: Iterable[Value]) -> None:
        # All loads come first, since Triton may not move one above a store.
        for value, term in [(x, self.element(x, self.group.members[x])) for x in members]:
            if value in self.schedule.rounded_to_tf32:
                term = self._apply("round_to_tf32({})", term)
            stored = self._apply(scalars.before_store(value.dtype), term)
            offset = self._formula(self.schedule.layout.offset(value, self.group.members[value]))
            pointer = self.source.pointer(value, scalars.element_type(value.dtype))
            self._store(pointer, offset, stored, ())

    def evaluate_members(self) -> None:
        """Work through the members in order, which keeps the recursion shallow."""
        for member, position in self.group.members.items():
            self.element(member, position)

    def _compute(self, value: Value, position: Shape, conditions: Conditions) -> Term:
        match value.op:
            case ir.Constant():
                number = ir.uniform(value)
                assert number is not None
                return self._number(number, value.dtype)
            case ir.Iota(formula):
                return self._integer(ir.at([formula], value.shape, position)[0], value.dtype)
            case ir.Sizes(entries):
                offset = dims.flatten(position, value.shape)
                parts = [self._integer(entry, value.dtype) for entry in entries]
                return self._select([n - offset for n in range(len(entries))], parts)
            case ir.Elementwise(op):
                operands = [self.element(operand, position, conditions) for operand in value.inputs]
                if op is Op.CAST:
                    return self._apply(scalars.conversion(value.dtype), *operands)
                return self._apply(scalars.operation(op, value.inputs[-1].dtype), *operands)
            case ir.Reindex(index, valid, fill):
                inside = self._tests(ir.at(valid, value.shape, position))
                moved = ir.at(index, value.shape, position)
                term = self.element(value.inputs[0], moved, (*conditions, *inside))
                if not inside or (fill == 0 and value.inputs[0] in self._in_memory):
                    return term
                mask = self.source.mask((), inside)
                assert mask is not None
                return self._apply(
                    "tl.where({}, {}, {})", mask, term, self._number(fill, value.dtype)
                )
            case ir.Concat(axis):
                parts, ends = [], []
                for part, moved in concat_parts(value, position):
                    ends.append(part.shape[axis] - 1 - moved[axis])
                    inside = self._tests([moved[axis], ends[-1]])
                    parts.append(self.element(part, moved, (*conditions, *inside)))
                return self._select(ends, parts)
            case ir.Gather(site):
                return self._gather(value, site, position, conditions)
            case ir.Reduce(op, axes):
                (operand,) = value.inputs
                taps = itertools.product(
                    *(range(dims.evaluate(operand.shape[a], {})) for a in axes)
                )
                total, *rest = (
                    self.element(operand, reduction_input(value, position, t)) for t in taps
                )
                for term in rest:
                    total = self._apply(scalars.operation(op, value.dtype), total, term)
                return total
        raise AssertionError(f"{value} cannot be fused")

    def _gather(self, value: Value, site: str, position: Shape, conditions: Conditions) -> Term:
        source, *coordinates = value.inputs
        picked: list[Dim] = []
        checks: list[Term] = []
        for along, length in zip(coordinates, source.shape, strict=True):
            if isinstance(along.op, ir.Iota) and dims.proves_within(along.op.formula, length):
                picked += ir.at([along.op.formula], value.shape, position)
                continue
            given, limit = self.element(along, position, conditions), self._formula(length)
            wrapped = self._apply("tl.where({0} < 0, {0} + {1}, {0})", given, limit)
            checks.append(self._apply("({0} >= 0) & ({0} < {1})", wrapped, limit))
            outside = self._apply("~{}", checks[-1])
            flag = self.source.pointer(Fault(site), "i32")
            self._store(flag, Term("0"), Term("1"), (*conditions, outside))
            narrowed = self._apply(f"{{}}.to(tl.{self.source.index_type})", wrapped)
            picked.append(self.source.define(Index(self.source.fresh("pick"), length), narrowed))
        return self.element(source, tuple(picked), (*conditions, *checks))

    def _load(
        self, value: Value, position: Shape, conditions: Conditions, lanes: Iterable[Index] = ()
    ) -> Term:
        offset = self._formula(self.schedule.layout.offset(value, position))
        pointer = self.source.pointer(value, scalars.element_type(value.dtype))
        address, mask = self._address(pointer, offset, lanes, conditions)
        if mask is None:
            return self._apply("tl.load({})", address)
        return self._apply("tl.load({}, {}, 0)", address, mask)

    def _store(self, pointer: str, offset: Term, term: Term, conditions: Conditions) -> None:
        address, mask = self._address(pointer, offset, term.lanes, conditions)
        operands = [address, term, *([mask] if mask else [])]
        statement = combine(f"tl.store({', '.join(['{}'] * len(operands))})", *operands)
        self.source.line(statement.code, statement.lanes)

    def _address(
        self, pointer: str, offset: Term, lanes: Iterable[Index], conditions: Conditions
    ) -> tuple[Term, Term | None]:
        wanted = offset.lanes.union(lanes, *(condition.lanes for condition in conditions))
        offset = self.source.spread(offset, wanted)
        return combine(f"{pointer} + {{}}", offset), self.source.mask(wanted, conditions)

    def _tests(self, formulas: Iterable[Dim]) -> Conditions:
        """The conditions that each of `formulas` is non-negative, less those that always are."""
        unproven = (formula for formula in formulas if not dims.is_nonnegative(formula))
        return tuple(map(self._test, unproven))

    def _test(self, formula: Dim) -> Term:
        bound = dims.substitute(formula, self._binding)
        if isinstance(bound, int):
            return self._number(bound >= 0, DType.BOOL)
        # Triton sees that a mask is constant across a vector only in the forms x >= n and x < n.
        moving = dims.polynomial(t for t in dims.terms(bound) if not all(a.is_size for a in t[0]))
        fixed = bound - moving
        if moving != 0 and all(factor < 0 for _, factor in dims.terms(moving)):
            return self._apply("{} < {}", *map(self.source.formula, (-moving, fixed + 1)))
        return self._apply("{} >= {}", *map(self.source.formula, (moving, -fixed)))

    def _select(self, formulas: Sequence[Dim], parts: Sequence[Term]) -> Term:
        """The first of `parts` whose formula is non-negative, or else the last."""
        chosen = parts[-1]
        for formula, part in zip(formulas[-2::-1], parts[-2::-1], strict=True):
            chosen = self._apply("tl.where({}, {}, {})", self._test(formula), part, chosen)
        return chosen

    def _integer(self, formula: Dim, dtype: DType) -> Term:
        term = self.source.formula(dims.substitute(formula, self._binding), in_int64=True)
        if term.code.lstrip("-").isdigit():
            return self._number(int(term.code), dtype)
        return term if dtype is DType.INT64 else self._apply(scalars.conversion(dtype), term)

    def _number(self, number: float, dtype: DType) -> Term:
        return self.source.let(Term(scalars.filled(number, dtype)))

    def _formula(self, formula: Dim) -> Term:
        return self.source.formula(dims.substitute(formula, self._binding))

    def _apply(self, template: str, *operands: Term) -> Term:
        return self.source.let(combine(template, *operands))
