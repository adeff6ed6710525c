"""Which calls a compiled variant of a model can serve."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from preheat.dims import Condition
from preheat.dtypes import Array


@dataclass(frozen=True)
class Signature:
    """A variant's guards on its inputs, and where a call's symbolic sizes are read from."""

    ranks: Mapping[str, int | None]
    """Exactly the inputs that are fed, each with its rank, or `None` if anything will do."""
    symbols: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """The input and axis whose length each symbol stands for."""
    guards: tuple[Condition, ...] = ()
    pinned: Mapping[str, Array] = field(default_factory=dict)
    """Inputs whose values were compiled in, because some operator needs them as constants."""
    entries: Mapping[str, tuple[str, int, int]] = field(default_factory=dict)
    """The symbols that stand for an integer in an input: its name, position and sign."""

    @property
    def inspected(self) -> set[str]:
        """The inputs whose values `bind` reads."""
        return {*self.pinned, *(name for name, _, _ in self.entries.values())}

    def bind(self, feeds: Mapping[str, Any]) -> dict[str, int] | None:
        """The value of each symbol in this call, or `None` if it needs another variant."""
        sizes = self._match(feeds)
        return sizes if isinstance(sizes, dict) else None

    def mismatch(self, feeds: Mapping[str, Any]) -> str:
        """Why `bind` refuses this call."""
        failed = self._match(feeds)
        return f"the guard `{failed}` fails" if isinstance(failed, Condition) else str(failed)

    def _match(self, feeds: Mapping[str, Any]) -> dict[str, int] | Condition | str:
        """The symbols' values, or else the first thing that does not fit."""
        if feeds.keys() != self.ranks.keys():
            return "other optional inputs are fed"
        for name, rank in self.ranks.items():
            if rank is not None and feeds[name].ndim != rank:
                return f"the input {name!r} has another rank than {rank}"
        sizes = {symbol: feeds[name].shape[axis] for symbol, (name, axis) in self.symbols.items()}
        for symbol, (name, position, sign) in self.entries.items():
            if position >= feeds[name].size or (size := sign * feeds[name].item(position)) < 0:
                return f"element {position} of the input {name!r} is missing or has changed sign"
            sizes[symbol] = size
        for guard in self.guards:
            if not guard.holds(sizes):
                return guard
        for name, value in self.pinned.items():
            if not _are_identical(feeds[name], value):
                return f"the input {name!r} has another value than was compiled in"
        return sizes


def _are_identical(a: Array, b: Array) -> bool:
    """Bit for bit, so that -0.0 is not 0.0 and a NaN is itself."""
    return a.shape == b.shape and a.tobytes() == b.tobytes()
