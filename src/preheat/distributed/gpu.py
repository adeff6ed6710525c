"""Collectives on GPUs: NCCL, and our own kernels at the sizes where tuning chose them."""

from __future__ import annotations

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import cast

from preheat.cache import Store
from preheat.distributed import nccl
from preheat.distributed.algorithms import NCCL, Algorithm, Choice
from preheat.distributed.choices import Hardware, StoredChoices, TunedChoice, choice_at
from preheat.distributed.node import IntraNode
from preheat.distributed.timeouts import Watchdog, within
from preheat.distributed.world import World
from preheat.dtypes import DType
from preheat.errors import EPFail, RuntimeException
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind
from preheat.runtime import transfers
from preheat.runtime.gpu.commands import Command, LibraryCall
from preheat.runtime.gpu.driver import Handle, PeerDriver
from preheat.runtime.ranks import Message

_OPENING_SECONDS = 120
"""Starting NCCL and building kernels may take this long, however short the timeout."""
_CLOSING_SECONDS = 2
_GRACE_SECONDS = 0.5
"""Our kernels know which rank was late, so they get to give up first."""


class GpuTransport:
    def __init__(self, world: World, ordinal: int) -> None:
        self.world, self.ordinal, self.store = world, ordinal, Store.open()
        self._entries: dict[tuple[CollectiveKind, DType], list[TunedChoice]] = {}
        with world.patiently(_OPENING_SECONDS):
            with world.together():
                self.device = transfers.gpu(ordinal)
                if self.device.target.is_amd:
                    raise EPFail("Collectives need NVIDIA's GPUs, or tensors on the CPU.")
                self.driver = cast(PeerDriver, self.device.driver)
                self.driver.activate()
                nccl.library()
                unique = nccl.unique_id() if world.rank == 0 else b""
            self.hardware = self._survey()
            self._nccl = self._start_nccl(bytes.fromhex(world.share(unique.hex())[0]))
            self._watchdog = Watchdog(self._nccl.trouble, self._nccl.abort)
            self.node = IntraNode(world, self.device, self.store)
            self._adopt_choices()

    def commands(self, message: Message) -> list[Command]:
        choice = choice_at(self._entries[message.kind, message.dtype], message.nbytes)
        return self.commands_as(choice, message, self.world.timeout)

    def commands_as(self, choice: Choice, message: Message, seconds: float) -> list[Command]:
        """`seconds` bounds the waits in our own kernels."""
        self.world.check_open()
        if not message.length:
            return []
        if choice == NCCL:
            return [LibraryCall(partial(self._call_nccl, message))]
        return list(self.node.peers.commands(choice, message, seconds))

    def _call_nccl(self, message: Message, stream: Handle) -> None:
        with self.watched(_OPENING_SECONDS):  # It connects to peers when it first needs them.
            self._nccl.enqueue(message, stream)

    def wait(self, stream: Handle) -> None:
        with self.watched():
            self.driver.synchronize(stream)
        self.check_kernels()

    @contextlib.contextmanager
    def watched(self, at_least: float = 0) -> Iterator[None]:
        """For calls that block until other ranks have done their part."""
        self.world.check_open()
        watchdog, outer = self._watchdog, self._watchdog.deadline
        watchdog.deadline = time.monotonic() + max(self.world.timeout, at_least) + _GRACE_SECONDS
        try:
            yield
        except RuntimeException as error:
            self.world.check_open()
            raise self._failure(watchdog.cause or str(error).rstrip(".")) from None
        finally:
            watchdog.deadline = outer
        if watchdog.cause:
            raise self._failure(self.node.failure() or watchdog.cause)

    def finish(self) -> None:
        """Waits for the device, and lets go of the other ranks' memory."""
        self.driver.activate()
        with self.watched():
            self.driver.synchronize_all()
        self.check_kernels()
        self.node.disconnect()

    def stop_watching(self) -> None:
        self._watchdog.stop()

    def free(self) -> None:
        """Once every rank has finished."""
        self.node.free()
        with contextlib.suppress(TimeoutError):
            within(_CLOSING_SECONDS, self._nccl.close)

    def check_kernels(self) -> None:
        """Raises if one of ours that has finished gave up."""
        if failure := self.node.failure():
            raise self._failure(failure)

    def _failure(self, cause: str) -> RuntimeException:
        world = self.world
        text = f"A collective failed on the GPU of rank {world.rank}: {cause}."
        return world.give_up(
            f"{text} {world.last_words() or f'The timeout is {world.timeout:g} s.'}"
        )

    def _start_nccl(self, unique: bytes) -> nccl.Nccl:
        world = self.world

        def start() -> nccl.Nccl:
            self.driver.activate()
            return nccl.Nccl(unique, world.rank, world.size)

        try:
            return within(world.timeout, start)
        except TimeoutError:
            raise world.give_up(
                f"NCCL did not start within {world.timeout:g} s. NCCL_DEBUG=INFO may show why."
            ) from None
        except RuntimeException as error:
            hint = " Each rank needs a GPU of its own." * ("same" in self.hardware.topology)
            raise world.give_up(f"{error}{hint}") from None

    def _survey(self) -> Hardware:
        world, driver = self.world, self.driver
        cards = world.share([self.device.target.name, self.device.name, driver.bus_id()])
        targets, names, bus_ids = zip(*cards, strict=True)
        if (machines := len(set(world.hosts))) > 1:
            topology = f"{machines}_machines"
        else:
            links = [driver.link_to(x) for rank, x in enumerate(bus_ids) if rank != world.rank]
            topology = _joined(itertools.chain(*world.share(links))) or "alone"
        return Hardware(_joined(targets), _joined(names), world.size, topology)

    def _adopt_choices(self) -> None:
        """All take rank 0's, as another machine's cache may hold others."""
        keys = list(itertools.product(CollectiveKind, COLLECTIVE_TYPES))
        stored = StoredChoices(self.store, self.hardware)
        own = [stored.entries(*key) for key in keys] if self.world.rank == 0 else []
        for key, rows in zip(keys, self.world.share(own)[0], strict=True):
            self._entries[key] = [
                TunedChoice(size, Choice(Algorithm(name), *shape))
                for size, (name, *shape), *_ in rows
            ]
        chosen = [
            (x.choice, key[1]) for key in keys for x in self._entries[key] if x.choice != NCCL
        ]
        if chosen and (reason := next(iter(self.node.prepare(chosen).values()), None)):
            warnings.warn(f"Using NCCL instead of the tuned collectives: {reason}", stacklevel=1)
            self._entries = {key: [] for key in keys}


def _joined(words: Iterable[str]) -> str:
    return "_".join(sorted(set(words)))
