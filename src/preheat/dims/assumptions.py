"""Decides conditions by example sizes (hints), and records a guard for each decision.

What is learned about a symbol is written into the symbol itself: a tighter bound, or another
size in its place. Work done with the old symbol is then stale, so `Refined` asks the caller to
start again. In return, no later stage needs a context to reason about sizes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from preheat.dims.algebra import substitute
from preheat.dims.bounds import is_nonnegative
from preheat.dims.expr import Atom, Dim, Symbol, evaluate, split_linear, variables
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
        self._mentions = defaultdict(set, {name: {name} for name in hints})
        """For each symbol, the names in `sizes` whose formulas may mention it."""
        self._learned: list[Condition] = []
        self._assumed: dict[Condition, None] = {}
        self._defers_restart = False

    @property
    def guards(self) -> tuple[Condition, ...]:
        return (*self._learned, *self._assumed)

    @contextmanager
    def deferred_restart(self) -> Iterator[None]:
        """Lets work go on with stale symbols, so that one `Refined` at the end serves many facts.

        That work is thrown away, and so is any error in it. A real error recurs after the restart.
        """
        known, self._defers_restart = len(self._learned), True
        try:
            yield
        except Exception:
            if len(self._learned) == known:
                raise
        finally:
            self._defers_restart = False
        if len(self._learned) > known:
            self._assumed.clear()
            raise Refined

    def introduce(self, name: str, value: int) -> None:
        self.hints[name], self.sizes[name] = value, Symbol(name).expr
        self._mentions[name].add(name)

    def value(self, dim: Dim) -> int:
        return int(evaluate(dim, self.hints))

    def assume(self, condition: Condition) -> bool:
        """The condition's truth at the hints. It refines a symbol if it can, raising `Refined`."""
        condition = self._current(condition)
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
        condition = self._current(condition)
        if self.guessed and not condition.holds(self.hints) and (found := _solve(condition)):
            symbol, solution = found
            self._revise_guess(symbol, self.value(solution))
        return self.assume(condition)

    def specialize(self, dim: Dim) -> int:
        """Fix `dim` at its value at the hints."""
        self.assume(equal(dim, self.value(dim)))
        return self.value(dim)

    def _current(self, condition: Condition) -> Condition:
        """The condition with each stale symbol replaced by what is now known of it."""
        if not self._defers_restart:
            return condition
        fresh: dict[Atom, Dim] = {s: self.sizes[s.name] for s in condition.symbols}
        left, right = (substitute(side, fresh) for side in (condition.left, condition.right))
        return Condition(left, condition.relation, right)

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
        for name in self._mentions.pop(symbol.name, ()):
            self.sizes[name] = substitute(self.sizes[name], {symbol: replacement})
            for variable in variables(self.sizes[name]):
                self._mentions[variable.name].add(name)
        self._learned.append(fact)
        self._assumed.clear()
        if not self._defers_restart:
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
