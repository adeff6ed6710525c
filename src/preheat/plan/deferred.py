"""Weights that are packed only when they are asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from preheat.dtypes import Array


class Deferred(Sequence[Array]):
    """Each access packs anew, so a model's weights never have to be in memory twice."""

    def __init__(self, makers: Iterable[Callable[[], Array]]) -> None:
        self._makers = deque(makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __getitem__(self, number: Any) -> Any:
        return self._makers[number]()

    def __iter__(self) -> Iterator[Array]:
        return (make() for make in self._makers)

    def drain(self) -> Iterator[Array]:
        """Each weight for the last time, letting go of what it was made from."""
        while self._makers:
            yield self._makers.popleft()()
