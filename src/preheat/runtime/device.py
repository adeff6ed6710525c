"""What the CPU and a GPU both offer to sessions, generation, training and the tuner."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from preheat.dtypes import Array
from preheat.plan import Kernel, Target
from preheat.runtime.buffers import Buffer, DeviceArray, Layout, Request
from preheat.runtime.work import BoundLaunch, Module, Weights, Work


class ExecutionContext(Protocol):
    """The memory that one call at a time needs. Dropping the context frees it."""

    def run(self, work: Work, inputs: list[Any], request: Request | None) -> list[Any]:
        """The outputs, as fresh arrays or in what the request allocated."""

    def run_in_place(
        self, work: Work, inputs: list[Any], outputs: list[Any], places: Any, *, shared: bool
    ) -> None:
        """On buffers that `Device.locate` gave `places` for.

        Args:
            shared: Whether other libraries may have work queued on those buffers.
        """

    def start(
        self, work: Work, inputs: list[Any], outputs: list[Any], places: Any
    ) -> Callable[[], object]:
        """As `run_in_place` on unshared buffers, but a GPU returns once the host's inputs are read.

        The function that it gives waits for the outputs, and must be called before any other run.
        """

    def warm_up(self, work: Work) -> None:
        """Do now what would slow the first calls."""


class Holder(Protocol):
    def shrink(self) -> None:
        """Free the memory that no call is using."""


class Holders:
    """Weak references to the objects that can free memory when it is short."""

    def __init__(self) -> None:
        self._holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()

    def add(self, holder: Holder) -> None:
        self._holders[id(holder)] = holder

    def shrink(self) -> None:
        """The newest go first, since what they free may go to an allocator's cache."""
        for reference in reversed(self._holders.valuerefs()):
            if holder := reference():
                holder.shrink()


class Device(ABC):
    """One client's handle on a processor, with that client's threads, stream and memory limit."""

    name: str
    target: Target
    cache_bytes: int
    """The size of the L2 cache."""
    ordinal: int | None = None
    """The number of a GPU."""
    stream = 0
    """The caller's CUDA stream, if work is to run on one."""

    def __init__(self) -> None:
        self.holders = Holders()

    # Programs

    @abstractmethod
    def load_kernels(self, binaries: Mapping[Kernel, Any]) -> Module: ...

    @abstractmethod
    def load_weights(self, weights: Sequence[Array], keys: Sequence[str]) -> Weights:
        """Weights with the same key are the same, so programs may share them."""

    @abstractmethod
    def open_context(self) -> ExecutionContext: ...

    @abstractmethod
    def locate(self, work: Work, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """How contexts are to find these buffers, or `None` if kernels cannot use them so."""

    # Memory. Each of these waits until it is done.

    @abstractmethod
    def empty(self, layout: Layout) -> Buffer:
        """It counts against the client's limit until it is collected."""

    def temporary(self, layout: Layout) -> Buffer:
        """As `empty`, for a tensor that each call makes anew. Equal calls get equal addresses."""
        return self.empty(layout)

    def check_room(self, size: int) -> None:  # noqa: B027 - a GPU promises only what it has
        """Raises `MemoryError` if `empty` would promise that many bytes without having them."""

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more this client could allocate now."""

    def room_to_grow(self, needed: int, wanted: int) -> int:
        """`wanted`, unless the client allows only what is needed."""
        return wanted

    def read(self, buffer: Buffer) -> Array:
        """If it is on the host already, this is the buffer itself."""
        if not isinstance(buffer, DeviceArray):
            return buffer
        self.write(array := np.empty(buffer.shape, buffer.dtype), buffer)
        return array

    def write(self, destination: Buffer, source: Buffer) -> None:
        """Each is on this device or on the host, and their layouts are equal."""
        np.copyto(self.read(destination), self.read(source))

    @abstractmethod
    def fill(self, buffer: Buffer, byte: int) -> None: ...

    @abstractmethod
    def copy_ranges(self, pairs: Iterable[tuple[int, ...]], size: int) -> None:
        """Within the device: `size` bytes to the first address of each pair, from the second."""

    # Kernels outside a plan. These are neither profiled nor stopped by `RunHooks`.

    @abstractmethod
    def run(self, launches: Sequence[BoundLaunch]) -> None:
        """Returns when they have finished."""

    @abstractmethod
    def timer(self, lead_in: BoundLaunch, launches: Sequence[BoundLaunch]) -> Callable[[], float]:
        """A function that flushes the L2 cache, runs `lead_in`, and times `launches`."""
