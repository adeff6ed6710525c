"""Lazily packed weights."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from preheat.dtypes import Array


@dataclass(frozen=True, eq=False)
class Recipe:
    """A costly packing of a weight. `method` and `ingredient` are its key in the cache."""

    make: Callable[[], Array]
    method: str
    """All that the result depends on, apart from the ingredient."""
    ingredient: Array

    def __call__(self) -> Array:
        return self.make()


class Deferred(Sequence[Array]):
    """Weights that are packed at each access, so that a model is never in memory twice."""

    def __init__(self, makers: Iterable[Callable[[], Array]]) -> None:
        self._makers = deque(makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __getitem__(self, number: Any) -> Any:
        return self._makers[number]()

    def __iter__(self) -> Iterator[Array]:
        return (make() for make in self._makers)

    def drain(self) -> Iterator[Callable[[], Array]]:
        """Yields and drops each packing function, so that its source array can be freed."""
        while self._makers:
            yield self._makers.popleft()
