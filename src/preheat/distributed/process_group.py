"""The process group behind `Communicator` and tensor-parallel generation."""

from __future__ import annotations

import atexit
import math
import sys
from typing import TYPE_CHECKING, Any, Self

from preheat.distributed.host import HostTransport
from preheat.distributed.world import World, described
from preheat.errors import EPFail, InvalidArgument
from preheat.runtime import transfers
from preheat.runtime.gpu.driver import DEFAULT_STREAM
from preheat.runtime.ranks import Transport

if TYPE_CHECKING:
    from preheat.distributed.gpu import GpuTransport

DEFAULT_TIMEOUT = 120.0


class ProcessGroup:
    """The ranks, and their transports for the host and for a GPU.

    Every rank calls the same methods in the same order, from one thread at a time.
    """

    def __init__(self, comm: Any = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not 0 < timeout < math.inf:
            raise InvalidArgument(f"timeout is {timeout}, and must be a positive count of seconds.")
        self.world = World(comm, timeout)
        self.rank, self.size = self.world.rank, self.world.size
        self._host = HostTransport(self.world)
        self._gpu: GpuTransport | None = None
        atexit.register(self._at_exit)

    def transport(self, ordinal: int | None) -> Transport:
        """The transport for a GPU, or with `None` for the host. Open it before a capture."""
        return self._host if ordinal is None else self.gpu(ordinal)

    def gpu(self, ordinal: int) -> GpuTransport:
        self.check_gpu(ordinal)
        if self._gpu is None:
            from preheat.distributed.gpu import GpuTransport

            self._gpu = GpuTransport(self.world, ordinal)
        return self._gpu

    def check_gpu(self, ordinal: int) -> None:
        if self._gpu and ordinal != self._gpu.ordinal:
            raise InvalidArgument(
                f"This rank has used GPU {self._gpu.ordinal}, so it cannot use GPU {ordinal} too."
            )

    def own_gpu(self) -> int:
        """The GPU numbered like the local rank, or 0 if the launcher shows it only one."""
        try:
            transfers.gpu(self.world.local_rank)
        except EPFail:
            return 0
        return self.world.local_rank

    def agree(self, call: str) -> None:
        """Raises on every rank unless all describe their call in the same words.

        A transport trusts that the ranks' messages match, so this comes before each run of them.
        """
        self.world.agree(call)

    def wait(self, stream: int) -> None:
        """Waits for a CUDA stream that belongs to the caller."""
        if self._gpu:
            self._gpu.driver.activate()
            self._gpu.wait(self._gpu.driver.foreign_stream(stream or DEFAULT_STREAM))

    def close(self, error: BaseException | None = None) -> None:
        """Leaves the group. After a failure GPU memory is kept, as freeing it might hang."""
        atexit.unregister(self._at_exit)
        gpu, self._gpu = self._gpu, None
        in_order = gpu if error is None and not self.world.ended else None
        try:
            if in_order:
                in_order.finish()
            all_left = self._leave("closed the Communicator", error)
        finally:
            if gpu:
                gpu.stop_watching()
        if in_order and all_left:
            in_order.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _at_exit(self) -> None:
        self._leave("exited", getattr(sys, "last_value", None))

    def _leave(self, how: str, error: BaseException | None) -> bool:
        if error is not None:
            return self.world.leave(described(error))
        with self.world.patiently():  # The others may have more to do, and MPI would wait too.
            return self.world.leave(how)
