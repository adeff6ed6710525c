"""Which calls a compiled variant of a model can serve."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from preheat.dims import Condition
from preheat.dtypes import Array


@dataclass(frozen=True)
class Signature:
    ranks: Mapping[str, int]
    """Exactly the inputs that are fed, each with its rank."""
    symbols: Mapping[str, tuple[str, int]]
    """The input and axis whose length each symbol stands for."""
    guards: tuple[Condition, ...]
    pinned: Mapping[str, Array]
    """Inputs whose values were compiled in, because some operator needs them as constants."""

    def bind(self, feeds: Mapping[str, Array]) -> dict[str, int] | None:
        """The value of each symbol in this call, or `None` if it needs another variant."""
        if {name: array.ndim for name, array in feeds.items()} != self.ranks:
            return None
        sizes = {symbol: feeds[name].shape[axis] for symbol, (name, axis) in self.symbols.items()}
        fits = all(guard.holds(sizes) for guard in self.guards) and all(
            np.array_equal(feeds[name], value, equal_nan=True)
            for name, value in self.pinned.items()
        )
        return sizes if fits else None
