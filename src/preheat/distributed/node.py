"""Sets up the custom collectives within one machine: builds kernels, and maps CUDA IPC buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from typing import Any, cast

from preheat.cache import Store, each_stored_kernel
from preheat.distributed.algorithms import MOST_RANKS, Choice
from preheat.distributed.peers import Peers
from preheat.distributed.world import World
from preheat.dtypes import DType
from preheat.errors import Fail, RuntimeException
from preheat.plan import Kernel
from preheat.runtime.gpu import Gpu
from preheat.runtime.gpu.driver import DEFAULT_STREAM, PeerDriver

_BUILDING_SECONDS = 600


class IntraNode:
    """The ranks of one machine. It allocates at first use. All ranks get the same answers."""

    def __init__(self, world: World, device: Gpu, store: Store) -> None:
        self._world, self._target, self._store = world, device.target, store
        self._driver = cast(PeerDriver, device.driver)
        self._peers: Peers | None = None
        self._addresses: list[int] = []
        self._imports = contextlib.ExitStack()
        self._obstacle: str | None = None
        if len(set(world.hosts)) > 1:
            self._obstacle = "the ranks are on more than one machine"
        elif world.size > MOST_RANKS:
            self._obstacle = f"there are more than {MOST_RANKS} ranks"

    @property
    def peers(self) -> Peers:
        assert self._peers is not None, "a choice is prepared before it is used"
        return self._peers

    def prepare(self, wanted: Sequence[tuple[Choice, DType]]) -> dict[Choice, str]:
        """Builds and loads these choices. Gives those that fail on some rank, with the reasons."""
        with self._world.patiently(_BUILDING_SECONDS):
            if wanted and not (self._peers or self._obstacle):
                self._connect()
            if self._obstacle or not wanted:
                return {choice: str(self._obstacle) for choice, _ in wanted}
            kernels = [self.peers.kernel(*each) for each in wanted]
            failures = self._load([x for x in dict.fromkeys(kernels) if not self.peers.has(x)])
        pairs = zip(wanted, kernels, strict=True)
        return {choice: failures[kernel] for (choice, _), kernel in pairs if kernel in failures}

    def failure(self) -> str | None:
        return self._peers.failure() if self._peers else None

    def reset(self) -> None:
        """Clears a failure and any stale packets. No rank may have a kernel running."""
        if self._peers:
            self._peers.connect(self._addresses, self._driver.foreign_stream(DEFAULT_STREAM))
        self._world.agree("clearing the peers' memory")

    def disconnect(self) -> None:
        self._imports.close()

    def free(self) -> None:
        """Frees the buffer. Every rank must have disconnected."""
        if self._peers:
            self._peers.close()
        self._peers = None

    def _connect(self) -> None:
        world, driver, name, problem = self._world, self._driver, b"", None
        try:
            self._peers = Peers(driver, world.rank, world.size)
            name = driver.export_memory(self._peers.address)
        except RuntimeException as error:
            problem = str(error)
        names = world.share(name.hex())
        if all(names):
            try:
                self._addresses = [self._map(*each) for each in enumerate(names)]
            except RuntimeException as error:
                problem = str(error)
        if cause := world.first(problem):
            self._obstacle = f"the GPUs cannot share memory. {cause}"
            self.disconnect()
            world.agree("giving up the peers' memory")
            self.free()
        else:
            self.reset()

    def _map(self, rank: int, name: str) -> int:
        if rank == self._world.rank:
            return self.peers.address
        address = self._driver.import_memory(bytes.fromhex(name))
        self._imports.callback(self._driver.release_import, address)
        return address

    def _load(self, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
        """Builds and loads kernels. The ranks share a cache, so each builds only its share."""
        world = self._world
        with world.together():
            built = self._built(kernels[world.rank :: world.size])
        world.agree("building collectives")
        with world.together():
            built |= self._built([x for x in kernels if x not in built])
        errors = [str(built[x]) if isinstance(built[x], Fail) else None for x in kernels]
        failures = {}
        for kernel, *reports in zip(kernels, *world.share(errors), strict=True):
            if reason := next(filter(None, reports), None):
                failures[kernel] = reason
            else:
                self.peers.load(kernel, built[kernel])
        return failures

    def _built(self, kernels: Sequence[Kernel]) -> dict[Kernel, Any]:
        def build_each(missing: list[Kernel]) -> Generator[tuple[Kernel, Any], None, None]:
            from preheat.compiler.codegen import triton

            return triton.build_each(missing, self._target)

        return dict(each_stored_kernel(self._store, kernels, self._target, build_each))
