"""All that the runtime asks of the other processes that run a plan with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from preheat.dtypes import DType
from preheat.plan import CollectiveKernel, CollectiveKind


class Message(NamedTuple):
    """One rank's part in a collective. The buffers are apart, or for an all-reduce the same."""

    kind: CollectiveKind
    dtype: DType
    length: int
    """The elements in the source."""
    source: int
    destination: int

    @classmethod
    def of(cls, kernel: CollectiveKernel, length: int, addresses: Sequence[int]) -> Message:
        """A plan's collective, given the addresses of its buffers."""
        return cls(CollectiveKind(kernel.name), kernel.dtype, length, *addresses)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


class Transport(Protocol):
    """Collectives on one device. They run one at a time, in the same order on every rank."""

    def commands(self, message: Message) -> Sequence[Any]:
        """What the device must run for it. On the host, each is a function of no arguments."""

    def wait(self, stream: Any) -> None:
        """For a stream that holds collectives. Raises, with the cause, rather than hang."""
