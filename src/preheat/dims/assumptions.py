"""Decides conditions by example sizes (hints), and records a guard for each decision.

What is learned about a symbol is written into the symbol itself: a tighter bound, or another
size in its place. Work done with the old symbol is then stale, so `Refined` asks the caller to
start again. In return, no later stage needs a context to reason about sizes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping

from preheat.dims.algebra import substitute
from preheat.dims.bounds import is_nonnegative
from preheat.dims.expr import Dim, Symbol, evaluate, split_linear, variables
from preheat.dims.guards import Condition, equal

_LARGEST_SIZE = 1 << 40


class Refined(Exception):
    """Something new is known about the inputs. Start again from `Assumptions.sizes`."""


class Assumptions:
    """The symbols of one compilation with their hints and guards, like PyTorch's `ShapeEnv`."""

    def __init__(self, hints: Mapping[str, int], *, guessed: bool = False) -> None:
        self.hints = dict(hints)
        self.guessed = guessed
        self.sizes: dict[str, Dim] = {name: Symbol(name).expr for name in hints}
        self._learned: list[Condition] = []
        self._assumed: dict[Condition, None] = {}

    @property
    def guards(self) -> tuple[Condition, ...]:
        return (*self._learned, *self._assumed)

    def introduce(self, name: str, value: int) -> None:
        self.hints[name], self.sizes[name] = value, Symbol(name).expr

    def value(self, dim: Dim) -> int:
        return int(evaluate(dim, self.hints))

    def assume(self, condition: Condition) -> bool:
        """The condition's truth at the hints. It refines a symbol if it can, raising `Refined`."""
        if condition.decide() is None:
            self._learn(condition if condition.holds(self.hints) else ~condition)
        return self.guard(condition)

    def guard(self, condition: Condition) -> bool:
        """The condition's truth at the hints. It records a guard, and refines no symbol."""
        if (answer := condition.decide()) is None:
            answer = condition.holds(self.hints)
            self._assumed[condition if answer else ~condition] = None
        return answer

    def require(self, condition: Condition) -> bool:
        """Like `assume`, but a guessed hint is first changed if that makes the condition hold."""
        if self.guessed and not condition.holds(self.hints) and (found := _solve(condition)):
            symbol, solution = found
            self._revise_guess(symbol, self.value(solution))
        return self.assume(condition)

    def specialize(self, dim: Dim) -> int:
        """Fix `dim` at its value at the hints."""
        self.assume(equal(dim, self.value(dim)))
        return self.value(dim)

    def _revise_guess(self, symbol: Symbol, value: int) -> None:
        """Move the hints, unless that would contradict what has been assumed already."""
        moved = {**self.hints, symbol.name: value}
        moved = {name: int(evaluate(size, moved)) for name, size in self.sizes.items()}
        if all(guard.holds(moved) for guard in self.guards):
            self.hints = moved

    def _learn(self, fact: Condition) -> None:
        found = _solve(fact) or self._tighten(fact)
        if found is None:
            return
        symbol, replacement = found
        # The symbol's own bounds were recorded when they were learned, so they still apply.
        self.sizes = {n: substitute(s, {symbol: replacement}) for n, s in self.sizes.items()}
        self._learned.append(fact)
        self._assumed.clear()
        raise Refined

    def _tighten(self, fact: Condition) -> tuple[Symbol, Dim] | None:
        """Turn a fact about one symbol into bounds, where the two say exactly the same."""
        if len(fact.symbols) != 1:
            return None
        (symbol,) = fact.symbols
        seen = self.hints[symbol.name]

        def verdict(low: int, high: int | None) -> bool | None:
            narrowed = _bounded(symbol.name, low, high)
            left, right = (substitute(side, {symbol: narrowed}) for side in (fact.left, fact.right))
            return Condition(left, fact.relation, right).decide()

        def fails(size: int) -> bool:
            return not fact.holds({symbol.name: size})

        below = range(symbol.low, seen + 1)
        low = below[bisect_left(below, True, key=lambda size: not fails(size))]
        above = range(seen, (_LARGEST_SIZE if symbol.high is None else symbol.high) + 1)
        passing = bisect_left(above, True, key=fails)
        high = symbol.high if passing == len(above) else above[passing - 1]
        exact = (
            (low, high) != (symbol.low, symbol.high)
            and verdict(low, high) is True
            and (low == symbol.low or verdict(symbol.low, low - 1) is False)
            and (high is None or high == symbol.high or verdict(high + 1, symbol.high) is False)
        )
        return (symbol, _bounded(symbol.name, low, high)) if exact else None


def _bounded(name: str, low: int, high: int | None) -> Dim:
    return low if low == high else Symbol(name, low, high).expr


def _solve(condition: Condition) -> tuple[Symbol, Dim] | None:
    """Read an equation as `symbol = size`, preferring to eliminate the latest input's symbol."""
    if condition.relation != "==":
        return None
    for symbol in sorted(condition.symbols, key=lambda s: (len(s.name), s.name), reverse=True):
        slope, rest = split_linear(condition.left - condition.right, symbol)
        if slope in (1, -1) and symbol not in variables(rest) and is_nonnegative(-slope * rest):
            return symbol, -slope * rest
    return None
