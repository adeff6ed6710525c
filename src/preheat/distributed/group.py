"""A process's place among the ranks, and its transports."""

from __future__ import annotations

import atexit
import math
import sys
from typing import Any

from preheat.distributed.host import HostTransport
from preheat.distributed.world import World, described
from preheat.errors import InvalidArgument
from preheat.runtime.ranks import Transport

DEFAULT_TIMEOUT = 120.0


class Group:
    """The runtime's `Ranks`."""

    def __init__(self, comm: Any = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not 0 < timeout < math.inf:
            raise InvalidArgument(f"timeout is {timeout}, and must be a positive count of seconds.")
        self.world = World(comm, timeout)
        self.rank, self.size = self.world.rank, self.world.size
        self._host = HostTransport(self.world)
        atexit.register(self._at_exit)

    def transport(self, ordinal: int | None) -> Transport:
        if ordinal is not None:
            raise InvalidArgument("Only tensors on the host can be sent.")
        return self._host

    def agree(self, call: str) -> None:
        self.world.agree(call)

    def close(self, error: BaseException | None = None) -> None:
        self._leave(described(error) if error else "closed the Communicator", self.world.timeout)

    def _at_exit(self) -> None:
        if error := getattr(sys, "last_value", None):
            self.close(error)
        else:  # The others may have work of their own to finish, for which MPI would wait too.
            self._leave("exited", math.inf)

    def _leave(self, how: str, seconds: float) -> None:
        atexit.unregister(self._at_exit)
        self.world.leave(how, seconds)
