"""All that the runtime asks of a GPU. Handles and addresses are opaque to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from preheat.dtypes import Array
from preheat.plan import Binary, Kernel

Handle: TypeAlias = Any

DEFAULT_STREAM = 1
"""The address of the legacy default stream, which PyTorch and CuPy use unless told otherwise."""


class Driver(Protocol):
    cache_bytes: int
    """The size of the L2 cache."""

    def activate(self) -> None:
        """Make the device current. Each thread calls this before anything else."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def knows(self, address: int) -> bool:
        """Whether some library in this process got that memory from the driver."""

    def allocate_pinned(self, size: int) -> Array:
        """Bytes of host memory that the device can reach, at the same address."""

    def free_pinned(self, memory: Array) -> None: ...

    def copy_in(self, address: int, host: Array, stream: Handle) -> None: ...

    def copy_out(self, host: Array, address: int, stream: Handle) -> None: ...

    def copy_within(self, destination: int, source: int, size: int, stream: Handle) -> None: ...

    def fill(self, address: int, byte: int, size: int, stream: Handle) -> None: ...

    def create_stream(self) -> Handle: ...

    def destroy_stream(self, stream: Handle) -> None: ...

    def foreign_stream(self, address: int) -> Handle:
        """A stream that belongs to the caller."""

    def follow_default(self, stream: Handle) -> None:
        """Make the stream's later work wait for what the default stream holds now."""

    def synchronize(self, stream: Handle) -> None: ...

    def synchronize_all(self) -> None: ...

    def load(self, kernel: Kernel, binary: Binary) -> Handle: ...

    def unload(self, function: Handle) -> None: ...

    def launch(
        self, function: Handle, blocks: int, arguments: Sequence[int], stream: Handle, early: bool
    ) -> None:
        """With `early`, the kernel may start before the one ahead of it has finished."""

    def capture(self, stream: Handle, enqueue: Callable[[], None]) -> Handle:
        """A graph of what `enqueue` puts on the stream, which is not run."""

    def replay(self, graph: Handle, stream: Handle) -> None: ...

    def time_replay(self, graph: Handle, stream: Handle, lead_in: Callable[[], None]) -> float:
        """Waits for a replay that follows what `lead_in` enqueues, and gives its seconds."""

    def time_each(self, stream: Handle, enqueuers: Sequence[Callable[[], None]]) -> list[float]:
        """Waits for what each of them enqueues, and gives the seconds of each."""

    def destroy_graph(self, graph: Handle) -> None: ...
