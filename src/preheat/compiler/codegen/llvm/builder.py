"""Builds one CPU kernel: its parameters, scratch memory, loops and index arithmetic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, reduce
from typing import TypeAlias

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Function, Type, Val
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.dims import Dim, Index
from preheat.dtypes import DType
from preheat.plan import IntegerType, Kernel, PointerType

_INDEX = DType.INT64
_Monomial: TypeAlias = tuple[dims.Atom, ...]


class KernelBuilder:
    """A kernel is `void(arguments, first, stop, scratch, done)`. It runs tasks `first` to `stop`.

    `arguments` points to its pointers and then its sizes. `scratch` belongs to the calling thread,
    which has already run `done` of the launch's tasks. Unless that is 0, it is as they left it.
    """

    def __init__(self, lanes: int, *, wide_offsets: bool) -> None:
        self.fn = Function()
        self.first_task = Val(self.fn, Type(_INDEX), "%first")
        self.stop_task = Val(self.fn, Type(_INDEX), "%stop")
        self.tasks_done = Val(self.fn, Type(_INDEX), "%done")
        self.pointers: dict[Hashable, Pointer] = {}
        self.sizes: dict[Dim, Val] = {}
        self.int32_formulas: set[Dim] = set()
        self.mask: Val | None = None
        """In the last vector of an axis, the lanes that are on it."""
        self.live_lanes: Dim
        """How many lanes are on the axis."""
        self._narrow = _INDEX if wide_offsets else DType.INT32
        self._variables: dict[Index, Val] = {}
        self._vectors: set[Index] = set()
        """The variables that differ from lane to lane."""
        self._set_lanes(lanes)
        self._scratch_floats = 0
        # A term is written where its innermost index is, so it lasts as long as that does.
        self._term = cache(self._write_term)

    def pointer(self, key: Hashable, dtype: DType) -> Pointer:
        if key not in self.pointers:
            slot = Pointer.named(self.fn, "%arguments", _INDEX) + len(self.pointers)
            self.pointers[key] = slot.pointer(dtype)
        return self.pointers[key]

    def scratch(self, floats: int) -> Pointer:
        start = self._scratch_floats
        self._scratch_floats += floats + -floats % 16
        return Pointer.named(self.fn, "%scratch", DType.FLOAT32, changes=True) + start

    def scratch_of(self, dtype: DType, count: int) -> Pointer:
        return replace(self.scratch(-(-count * dtype.itemsize // 4)), dtype=dtype)

    def last_prepared(self) -> Pointer:
        """A number that says what a thread's scratch holds. At each launch it starts as -1.

        A thread takes its tasks in several calls, which can so share what they all need.
        """
        tag = self.scratch_of(_INDEX, 1)
        with self.fn.when(self.tasks_done.equals(0)):
            tag.store(self.fn.constant(-1))
        return tag

    def kernel(self, name: str) -> Kernel:
        # Sizes follow the pointers, whose number is known only now.
        header = f"@{name}(ptr %arguments, i64 %first, i64 %stop, ptr %scratch, i64 %done) nounwind"
        sizes = f"{{\n%sizes = getelementptr i64, ptr %arguments, i64 {len(self.pointers)}"
        source = self.fn.text(header).replace("nounwind {", f"nounwind {sizes}", 1)
        pointer, size = PointerType(DType.UINT8), IntegerType(64)  # LLVM's pointers are opaque.
        parameters = (pointer,) * len(self.pointers) + (size,) * len(self.sizes)
        return Kernel(name, source, parameters, scratch_bytes=4 * self._scratch_floats)

    # Indices

    def index(self, position: Val, extent: Dim) -> Dim:
        """Let formulas refer to `position`, which is below `extent`."""
        if extent == 1:
            return 0
        index = Index(f"n{len(self._variables)}", extent)
        self._define(index, position)
        return index.expr

    @contextmanager
    def loop(self, extent: Dim, start: Val | int = 0, stop: Val | None = None) -> Iterator[Dim]:
        """Run from `start` up to `stop` or `extent`, whichever comes first."""
        end = self.formula(extent)
        with self.fn.loop(start, end if stop is None else stop.at_most(end)) as position:
            yield self.index(position, extent)

    def iterations(self, extent: Dim, start: Val, stop: Val) -> Iterator[Dim]:
        """`loop`, in the form that `vectors` has."""
        with self.loop(extent, start, stop) as position:
            yield position

    @contextmanager
    def tasks(self, *counts: Dim) -> Iterator[tuple[Dim, ...]]:
        """Run this call's tasks, each as a position in a grid of `counts`."""
        with self.fn.loop(self.first_task, self.stop_task) as task:
            yield dims.unflatten(self.index(task, dims.product(counts)), counts)

    @contextmanager
    def shares(self, *counts: Dim, parts: int) -> Iterator[tuple[tuple[Dim, ...], Val, Val]]:
        """Like `tasks`, but a position is `parts` tasks, and adjacent ones run as one.

        Yields the position, this call's first part of it, and the part to stop at.
        """
        with self.fn.loop(self.first_task / parts, (self.stop_task + (parts - 1)) / parts) as unit:
            first, stop = (
                (task - unit * parts).at_least(0).at_most(parts)
                for task in (self.first_task, self.stop_task)
            )
            yield dims.unflatten(self.index(unit, dims.product(counts)), counts), first, stop

    @contextmanager
    def widened(self, registers: int) -> Iterator[None]:
        """Interleave: let each vector span several registers.

        LLVM splits it into independent chains of instructions, which hide each other's latency and
        share their address arithmetic.
        """
        with self.with_lanes(self.lanes * registers):
            yield

    @contextmanager
    def with_lanes(self, lanes: int) -> Iterator[None]:
        usual = self.lanes
        self._set_lanes(lanes)
        yield
        self._set_lanes(usual)

    def _set_lanes(self, lanes: int) -> None:
        self.lanes, self.live_lanes, self.lane = lanes, lanes, Index("lane", lanes)
        self._define(self.lane, self.fn.ramp(Type(self._narrow, lanes)))

    def _define(self, index: Index, position: Val) -> None:
        if position.type.lanes > 1:
            position = position.to(self._narrow)
            self._vectors.add(index)
        self._variables[index] = position

    def vectors(self, extent: Dim, first: Dim = 0, count: int | None = None) -> Iterator[Dim]:
        """Vectorise an axis, or `count` vectors of it from `first`, with a masked remainder.

        It yields a position twice: in a loop over whole vectors, and then for the last, partial
        one.
        """
        whole, left_over = dims.floordiv(extent, self.lanes), dims.mod(extent, self.lanes)
        start = self.formula(first)
        stop = None if count is None else start + count
        if whole != 0:
            with self.loop(whole, start, stop) as vector:
                yield vector * self.lanes + self.lane.expr
        if left_over != 0:
            last, spare = self.formula(whole), self.formula(left_over)
            wanted = spare > 0 if stop is None else (spare > 0) & (start <= last) & (last < stop)
            with self.fn.when(wanted):
                self.mask = self._variables[self.lane] < spare.pinned().to(self._narrow)
                self.live_lanes = left_over
                yield whole * self.lanes + self.lane.expr
                self.mask, self.live_lanes = None, self.lanes

    def varies_by_lane(self, formula: Dim) -> bool:
        return not self._vectors.isdisjoint(dims.variables(formula))

    # Formulas

    def formula(self, formula: Dim, dtype: DType | None = None) -> Val:
        """Evaluate a formula: a scalar in int64, and a vector in the kernel's index width."""
        dtype = dtype or (self._narrow if self.varies_by_lane(formula) else _INDEX)
        if dtype is DType.INT32:
            self.int32_formulas.add(formula)
        parts = self._parts(dims.terms(formula), dtype)
        return reduce(Val.__add__, parts) if parts else self.fn.constant(0, dtype)

    def address(self, base: Pointer, offset: Dim) -> Pointer:
        """`base + offset`, added so that each loop adds only its own terms, and a constant last."""
        terms = dict(dims.terms(offset))
        constant = terms.pop((), 0)
        return reduce(Pointer.__add__, self._parts(terms.items(), _INDEX), base) + constant

    def _parts(self, terms: Iterable[tuple[_Monomial, int]], dtype: DType) -> list[Val]:
        """Accumulators of terms, one for each scope that some depend on, outermost first."""
        by_depth: dict[int, list[Val]] = defaultdict(list)
        write = self._term if Type(dtype, self.lanes).can_be_hoisted else self._write_term
        for monomial, factor in terms:
            term = write(monomial, factor, dtype)
            by_depth[term.depth].append(term)
        return [reduce(Val.__add__, by_depth[depth]) for depth in sorted(by_depth)]

    def _write_term(self, monomial: _Monomial, factor: int, dtype: DType) -> Val:
        factors = [self._atom(atom).to(dtype) for atom in monomial]
        if factor != 1 or not factors:
            factors.append(self.fn.constant(factor, dtype))
        return reduce(Val.__mul__, sorted(factors, key=lambda value: value.depth))

    def _atom(self, atom: dims.Atom) -> Val:
        if atom.is_size:
            if atom.expr not in self.sizes:
                slot = Pointer.named(self.fn, "%sizes", _INDEX) + len(self.sizes)
                self.sizes[atom.expr] = slot.load()
            return self.sizes[atom.expr]
        if isinstance(atom, Index):
            return self._variables[atom]
        assert isinstance(atom, dims.Compound)
        left, right = (self.formula(side, self._narrow) for side in (atom.left, atom.right))
        if atom.operator in ("min", "max"):
            return left.at_most(right) if atom.operator == "min" else left.at_least(right)
        if not isinstance(atom.right, int):
            # An empty axis has no positions, but its code may be hoisted.
            right = right.at_least(1)
        if left.type.lanes > 1 and left.dtype is DType.INT32 and not isinstance(atom.right, int):
            # LLVM would divide one lane at a time. Float64 is exact for these.
            ratio = left.to(DType.FLOAT64) / right.to(DType.FLOAT64)
            quotient = ratio.intrinsic("floor").to(DType.INT32)
            return quotient if atom.operator == "//" else left - quotient * right
        if dims.is_nonnegative(atom.left):
            return left.instruction("udiv" if atom.operator == "//" else "urem", right)
        # The divisor is positive. `/` would pin the result to a scope that its term may outlive.
        borrow = (left.instruction("srem", right) < 0).to(left.dtype)
        quotient = left.instruction("sdiv", right) - borrow
        return quotient if atom.operator == "//" else left - quotient * right
