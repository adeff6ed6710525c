"""Work for a GPU, as data. A driver puts a list of it on a stream, or makes a graph of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias


class KernelLaunch(NamedTuple):
    function: Any
    blocks: int
    arguments: Sequence[int]
    """Addresses and then sizes. The driver makes tensor descriptors from them."""
    pdl: bool = False
    """Programmatic dependent launch: it may start before the kernel ahead of it has finished."""


class Copy(NamedTuple):
    """Each end is in the device's memory, or in pinned memory."""

    destination: int
    source: int
    size: int


class Fill(NamedTuple):
    """A memset: `size` bytes of the device's memory become `byte`."""

    address: int
    byte: int
    size: int


class LibraryCall(NamedTuple):
    """Work that another library puts on a stream, which a graph can hold only by stream capture."""

    enqueue: Callable[[Any], object]


Command: TypeAlias = KernelLaunch | Copy | Fill | LibraryCall
