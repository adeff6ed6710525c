"""Integer polynomials over sizes and loop indices, in one canonical form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

Dim: TypeAlias = "int | Expr"
"""A size or an index. A constant is always a plain `int`."""

Shape: TypeAlias = "tuple[Dim, ...]"
Real: TypeAlias = "float | Expr | FloatExpr"
"""An operand of floating-point arithmetic on sizes."""

Monomial: TypeAlias = "tuple[Atom, ...]"
Operator: TypeAlias = Literal["//", "%", "min", "max"]

_OVERFLOW = 1 << 62


class _Keyed:
    """Equality is structural: `a != b` does not mean that the two values differ."""

    key: str

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Atom(_Keyed):
    """An indivisible factor of a polynomial, such as a symbol, an index or a compound."""

    variables: frozenset[Symbol | Index]

    @cached_property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    @cached_property
    def is_size(self) -> bool:
        """Whether it depends on symbols alone, and on no index."""
        return not any(isinstance(variable, Index) for variable in self.variables)


class Symbol(Atom):
    """A symbolic size, such as an input axis's length. The compiler knows only its bounds."""

    def __init__(self, name: str, low: int = 0, high: int | None = None) -> None:
        self.name, self.low, self.high = name, low, high
        self.key = f"{name}[{low}:{high}]"
        self.variables = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Index(Atom):
    """A position along an axis: `0 <= index < extent`."""

    def __init__(self, name: str, extent: Dim) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name}<{key_of(extent)}>"
        self.variables = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Compound(Atom):
    """A floor division, remainder, minimum or maximum that does not simplify."""

    def __init__(self, operator: Operator, left: Dim, right: Dim) -> None:
        self.operator, self.left, self.right = operator, left, right
        self.key = f"{operator}({key_of(left)},{key_of(right)})"
        self.variables = variables(left) | variables(right)

    def __repr__(self) -> str:
        if self.operator in ("min", "max"):
            return f"{self.operator}({self.left}, {self.right})"
        left, right = (
            f"{side}" if isinstance(side, int) or as_atom(side) else f"({side})"
            for side in (self.left, self.right)
        )
        return f"({left} {self.operator} {right})"


class Opaque(Atom):
    """A size that is kept whole: a kernel takes it as one argument, whatever its formula is.

    That keeps a long sum short, and lets kernels that differ in a constant have one source.
    Proofs know only its interval.
    """

    def __init__(self, size: Dim) -> None:
        self.size = size
        self.key = f"opaque({key_of(size)})"
        self.variables = variables(size)

    def __repr__(self) -> str:
        return f"({self.size})"


class FloatExpr(_Keyed):
    """One floating-point operation on sizes, rounded to `bits`. `operation` names a NumPy ufunc.

    The operands are first converted to that width, so "positive" is a cast.
    """

    def __init__(self, operation: str, bits: int, operands: tuple[Real, ...]) -> None:
        self.operation, self.bits, self.operands = operation, bits, operands
        keys = (x.key if isinstance(x, _Keyed) else repr(x) for x in operands)
        self.key = f"{operation}{bits}({','.join(keys)})"
        symbolic = (x.variables for x in operands if isinstance(x, Expr | FloatExpr))
        self.variables: frozenset[Symbol | Index] = frozenset().union(*symbolic)

    def __repr__(self) -> str:
        name = f"float{self.bits}" if self.operation == "positive" else self.operation
        return f"{name}({', '.join(map(str, self.operands))})"

    def apply(self, *operands: float) -> float:
        """Its operation on these numbers."""
        rounded = np.float32 if self.bits == 32 else np.float64
        with np.errstate(all="ignore"):
            # NumPy's float32 `log` and `exp` often miss the last bit, and differ between CPUs.
            wide = (float(rounded(x)) for x in operands)
            return float(rounded(getattr(np, self.operation)(*wide)))


class Truncated(Atom):
    """A size that is worked out in floating point: `real` rounded towards zero, or 0 if negative.

    No polynomial can state its rounding, so it is computed when the symbols are bound.
    """

    def __init__(self, real: FloatExpr) -> None:
        self.real = real
        self.key = f"int({real.key})"
        self.variables = real.variables

    def __repr__(self) -> str:
        return f"int({self.real})"


class Expr(_Keyed):
    """A sum of products of atoms. Build one with arithmetic, or with `polynomial`."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        ranked = sorted((_rank(monomial), monomial, factor) for monomial, factor in terms.items())
        self.terms = {monomial: factor for _, monomial, factor in ranked}
        self.key = "+".join(["*".join([str(factor), *keys]) for (_, keys), _, factor in ranked])

    @cached_property
    def variables(self) -> frozenset[Symbol | Index]:
        return frozenset().union(*(atom.variables for atom in atoms(self)))

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in self.terms.items():
            shown = [abs(factor)] if abs(factor) != 1 or not monomial else []
            parts += ["-" if factor < 0 else "+", "*".join(map(str, [*shown, *monomial]))]
        return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])


@lru_cache(maxsize=1 << 14)
def _sum(a: Expr, b: Dim) -> Dim:
    if isinstance(b, Expr):
        collected = a.terms.copy()
        for monomial, factor in b.terms.items():
            collected[monomial] = collected.get(monomial, 0) + factor
        return _canonical(collected)
    return _canonical(a.terms | {(): a.terms.get((), 0) + int(b)}) if b else a


@lru_cache(maxsize=1 << 14)
def _product(a: Expr, b: Dim) -> Dim:
    if not isinstance(b, Expr):
        return a if b == 1 else _canonical({m: x * int(b) for m, x in a.terms.items()})
    return polynomial((m + n, x * y) for m, x in terms(a) for n, y in terms(b))


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    """A graded monomial order, highest degree first, as polynomial division needs."""
    return -len(monomial), [atom.key for atom in monomial]


def polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    collected: dict[Monomial, int] = {}
    for monomial, factor in summands:
        ordered = tuple(sorted(monomial, key=lambda atom: atom.key)) if monomial[1:] else monomial
        collected[ordered] = collected.get(ordered, 0) + factor
    return _canonical(collected)


def _canonical(terms: dict[Monomial, int]) -> Dim:
    """Drops the terms that have cancelled. A constant becomes an `int`."""
    if not all(terms.values()):
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def terms(dim: Dim) -> list[tuple[Monomial, int]]:
    if isinstance(dim, Expr):
        return list(dim.terms.items())
    return [((), int(dim))] if dim else []


def atoms(dim: Dim) -> Iterator[Atom]:
    return iter(dict.fromkeys(atom for monomial, _ in terms(dim) for atom in monomial))


def as_atom(dim: Dim) -> Atom | None:
    match terms(dim):
        case [((atom,), 1)]:
            return atom
    return None


def variables(dim: Dim) -> frozenset[Symbol | Index]:
    return dim.variables if isinstance(dim, Expr) else frozenset()


def indices(*dims: Dim) -> set[Index]:
    return {v for dim in dims for v in variables(dim) if isinstance(v, Index)}


def key_of(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else str(dim)


@lru_cache(maxsize=1 << 12)
def index(name: str, extent: Dim) -> Dim:
    return 0 if extent == 1 else Index(name, extent).expr


def total(dims: Iterable[Dim]) -> Dim:
    """Like `sum`, in linear time."""
    return polynomial(term for dim in dims for term in terms(dim))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def content(dim: Dim) -> int:
    """The largest integer that provably divides `dim`."""
    return math.gcd(*(factor for _, factor in terms(dim)))


def without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """The quotient of two monomials, if it is one."""
    remaining = list(monomial)
    for atom in divisor:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


@lru_cache(maxsize=1 << 14)
def split_linear(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """Write `dim` as `slope * atom + rest`."""
    divided = [(without(monomial, (atom,)), factor) for monomial, factor in terms(dim)]
    slope = polynomial((monomial, factor) for monomial, factor in divided if monomial is not None)
    return slope, polynomial(term for term in terms(dim) if atom not in term[0])


def evaluate(dim: Dim, values: Mapping[str, Any]) -> Any:
    """The value of `dim`, given each variable's by name. Indices may be NumPy arrays."""
    if not isinstance(dim, Expr):
        return dim
    result = 0
    for monomial, factor in dim.terms.items():
        term = factor
        for atom in monomial:
            term = term * _evaluate_atom(atom, values)
        result = result + term
    return result


def evaluate_real(real: Real, values: Mapping[str, Any]) -> float:
    if isinstance(real, FloatExpr):
        return real.apply(*(evaluate_real(x, values) for x in real.operands))
    return float(evaluate(real, values)) if isinstance(real, Expr) else real


def truncate_number(number: float) -> int:
    """What `Truncated` gives. NaN and infinity give a length that no tensor can have."""
    return int(max(number, 0)) if number < _OVERFLOW else _OVERFLOW


def _evaluate_atom(atom: Atom, values: Mapping[str, Any]) -> Any:
    if isinstance(atom, Symbol | Index):
        return values[atom.name]
    if isinstance(atom, Opaque):
        return evaluate(atom.size, values)
    if isinstance(atom, Truncated):
        return truncate_number(evaluate_real(atom.real, values))
    assert isinstance(atom, Compound)
    left, right = evaluate(atom.left, values), evaluate(atom.right, values)
    match atom.operator:
        # A divisor is zero only for an empty tensor, where no result is ever used.
        case "//":
            return left // (right or 1)
        case "%":
            return left % (right or 1)
        case "min":
            return left - (left - right) * (left > right)
        case "max":
            return left - (left - right) * (left < right)
