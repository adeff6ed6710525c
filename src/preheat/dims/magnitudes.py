"""Upper bounds on the intermediate values of index expressions, as formulas of the sizes.

They decide whether a kernel may compute its addresses in 32 bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache, reduce
from typing import TypeAlias

from preheat.dims.algebra import floordiv
from preheat.dims.bounds import interval, is_nonnegative
from preheat.dims.expr import (
    Atom,
    Compound,
    Dim,
    Index,
    Monomial,
    Opaque,
    Symbol,
    polynomial,
    product,
    terms,
    variables,
)

Counters: TypeAlias = frozenset[tuple[str, Dim]]
"""The name and trip count of each loop, whose counter appears in formulas as a symbol."""

_Rational: TypeAlias = dict[Monomial, Fraction]
"""A polynomial in symbols alone, with positive coefficients."""


@lru_cache(maxsize=1 << 14)
def magnitude(dim: Dim, counters: Counters = frozenset()) -> Dim:
    """A size that bounds the absolute value of each term of `dim`, and of any sum of them."""
    parts = (
        abs(factor) * product(_atom_magnitude(atom, counters) for atom in monomial)
        for monomial, factor in terms(dim)
    )
    return polynomial(term for part in parts for term in terms(part))


@lru_cache(maxsize=1 << 14)
def _atom_magnitude(atom: Atom, counters: Counters) -> Dim:
    counts = dict(counters)

    def is_size(dim: Dim) -> bool:
        return not any(isinstance(x, Index) or x.name in counts for x in variables(dim))

    if is_size(atom.expr) and interval(atom.expr)[0] >= 0:
        return atom.expr
    if isinstance(atom, Index):
        # Its extent is positive wherever it has a value.
        return (atom.extent if is_size(atom.extent) else magnitude(atom.extent, counters)) - 1
    if isinstance(atom, Symbol):
        return magnitude(counts[atom.name], counters)
    if isinstance(atom, Opaque):
        return magnitude(atom.size, counters)
    assert isinstance(atom, Compound)
    left, right = magnitude(atom.left, counters), magnitude(atom.right, counters)
    match atom.operator:
        case "%":
            return right - 1
        case "//" if is_size(atom.right):
            return floordiv(left, atom.right) + (0 if is_nonnegative(atom.left) else 1)
        case "//":
            return left
        case "min" if is_nonnegative(atom.left) and is_nonnegative(atom.right):
            return min(left, right, key=lambda side: interval(side)[1])
    return Compound("max", left, right).expr


def envelope(sizes: Iterable[Dim]) -> Dim:
    """An upper bound on all of `sizes`, as one short polynomial in the symbols."""
    largest = reduce(_larger, map(_relaxed, sizes), _constant(0))
    parts = (_rounded_up(polynomial([(m, 1)]), factor) for m, factor in largest.items())
    return polynomial(term for part in parts for term in terms(part))


def _rounded_up(monomial: Dim, factor: Fraction) -> Dim:
    """At least `monomial * factor`. A small factor, such as attention's 2^-12, is a division."""
    if factor > Fraction(1, 2):
        return monomial * math.ceil(factor)
    return floordiv(monomial, 1 << (math.floor(1 / factor).bit_length() - 1)) + 1


@lru_cache(maxsize=1 << 14)
def _relaxed(size: Dim) -> _Rational:
    """An upper bound that has no division, remainder, minimum or maximum."""
    total: _Rational = {}
    for atoms, factor in terms(size):
        if factor > 0 or any(interval(atom.expr)[0] < 0 for atom in atoms):
            term = reduce(_times, map(_relaxed_atom, atoms), _constant(abs(factor)))
            total |= {monomial: total.get(monomial, 0) + x for monomial, x in term.items()}
    return total


@lru_cache(maxsize=1 << 14)
def _relaxed_atom(atom: Atom) -> _Rational:
    """A polynomial bound on the atom's absolute value."""
    if isinstance(atom, Opaque):
        return _relaxed(magnitude(atom.size))
    if not isinstance(atom, Compound):
        return {(atom,): Fraction(1)}
    if interval(atom.expr)[0] < 0:
        return _relaxed(magnitude(atom.expr))
    left, right = _relaxed(atom.left), _relaxed(atom.right)
    match atom.operator:
        case "//":
            return _times(left, _constant(Fraction(1, int(max(interval(atom.right)[0], 1)))))
        case "%":
            return right
        case "min":
            return left if interval(atom.left)[1] < interval(atom.right)[1] else right
    return _larger(left, right)


def _constant(value: Fraction | int) -> _Rational:
    return {(): Fraction(value)} if value else {}


def _times(a: _Rational, b: _Rational) -> _Rational:
    total: _Rational = {}
    for m, x in a.items():
        for n, y in b.items():
            monomial = tuple(sorted(m + n, key=lambda atom: atom.key))
            total[monomial] = total.get(monomial, 0) + x * y
    return total


def _larger(a: _Rational, b: _Rational) -> _Rational:
    return a | {monomial: max(factor, a.get(monomial, factor)) for monomial, factor in b.items()}
