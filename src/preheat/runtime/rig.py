"""Running and timing kernels outside a plan, as the tuner does."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from preheat.dtypes import Array
from preheat.plan import Kernel


class Job(NamedTuple):
    """A launch with every address worked out."""

    kernel: Kernel
    blocks: int
    arguments: list[int]
    cycles: int


class Rig(ABC):
    """A device's memory and kernels. What is acquired lasts until the innermost `scope` ends."""

    cache_bytes: int
    """The size of the L2 cache."""

    def __init__(self) -> None:
        self._functions: dict[Kernel, Any] = {}
        self._acquired = contextlib.ExitStack()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._acquired
        try:
            with contextlib.ExitStack() as self._acquired:
                yield
        finally:
            self._acquired = outer

    def load(self, kernel: Kernel, code: Any) -> None:
        if kernel not in self._functions:
            self._functions[kernel] = self._load(kernel, code)
            self._acquired.callback(self._functions.pop, kernel)

    def upload(self, array: Array) -> int:
        address = self.allocate(array.nbytes)
        if array.nbytes:
            self.write(address, array)
        return address

    @abstractmethod
    def _load(self, kernel: Kernel, code: Any) -> Any: ...

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of that many zeros."""

    @abstractmethod
    def fill(self, address: int, byte: int, size: int) -> None: ...

    @abstractmethod
    def write(self, address: int, array: Array) -> None: ...

    @abstractmethod
    def reader(self, address: int, size: int) -> Callable[[], Array]:
        """A function that gives those bytes. Its result holds until the device is next used."""

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> None:
        """Returns when they have finished."""

    @abstractmethod
    def timer(self, lead_in: Job, jobs: Sequence[Job]) -> Callable[[], float]:
        """A function that empties the cache, runs `lead_in`, and gives the seconds of `jobs`."""
