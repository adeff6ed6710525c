"""Launches on a stream and over memory that both belong to another library, such as PyTorch."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable
from itertools import compress
from typing import TypeAlias

from preheat.lru import LruCache
from preheat.runtime.gpu.commands import Command, Fill, KernelLaunch
from preheat.runtime.gpu.discovery import Gpu
from preheat.runtime.gpu.driver import DEFAULT_STREAM, Handle, resources_of
from preheat.runtime.gpu.graphs import commands_for, enqueue_directly, is_profiling
from preheat.runtime.work import BoundLaunch, Work

Addresses: TypeAlias = tuple[int, ...]
"""Those of the inputs, the outputs, the scratch and the first error flag."""
_Key: TypeAlias = tuple[Work, Addresses]

_MOST_GRAPHS = 8
_MOST_MOVED_SHARE = 0.75
"""If so many addresses move, as when layers share a plan, an update costs as much as it saves."""
_FEW_NODES = 8
"""So few are updated even for a key that recurs: a build costs as much as hundreds of updates."""
_OFFSET_BITS = 64
"""A relocatable address has an offset in these bits, and above them its buffer's number, from 1."""


class StreamLauncher:
    """Puts work on the caller's stream, and does not wait for it.

    A caching allocator such as PyTorch's repeats its addresses from step to step. So graphs get
    replayed with no copies, and a replay can never overwrite a tensor that is still in use. A loop
    that keeps a tensor from each step moves some addresses every time, and the graph follows them.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._driver, self._lock = gpu, gpu.driver, threading.Lock()
        # No more than there are graphs, or a long cycle of keys would build one at every call.
        self._seen: LruCache[_Key, bool] = LruCache(_MOST_GRAPHS)
        self._graphs: LruCache[_Key, _Graph] = LruCache(_MOST_GRAPHS, _Graph.destroy)
        self._latest: _Key | None = None
        resources = resources_of(self, gpu.driver)
        resources.callback(self._graphs.trim)
        # The graphs and kernels are freed next, and may still be queued.
        resources.callback(gpu.driver.synchronize_all)

    def launch(self, launches: Iterable[BoundLaunch], stream: int) -> None:
        """One by one, with no graph."""
        enqueue_directly(launches, self._gpu, self._activate(stream))

    def enqueue(self, work: Work, addresses: Addresses, stream: int) -> None:
        key, queue = (work, addresses), self._activate(stream)
        with self._lock:
            graph = None if is_profiling() else self._graphs.get(key) or self._graph(key, queue)
            self._latest = key
            if graph:
                self._driver.replay(graph.handle, queue)
            else:
                enqueue_directly(_launches(*key), self._gpu, queue)

    def _activate(self, stream: int) -> Handle:
        self._driver.activate()
        return self._driver.foreign_stream(stream or DEFAULT_STREAM)

    def _graph(self, key: _Key, stream: Handle) -> _Graph | None:
        """One for a key that has none, if the key recurs or is much like the last."""
        latest, recurs = self._latest, key in self._seen
        self._seen.put(key, True)
        if latest and self._driver.updates_graphs and _are_near(latest, key):
            graph = self._graphs.get(latest)
            if graph and (not recurs or len(graph.stale_nodes(key[1])) <= _FEW_NODES):
                self._graphs.pop(latest)
                graph.move(key[1])
                return self._graphs.put(key, graph)
        elif not recurs:
            return None
        return self._graphs.put(key, _Graph(self._gpu, *key, stream))


class _Graph:
    """A CUDA graph whose addresses can be relocated. Only the nodes that hold them are updated."""

    def __init__(self, gpu: Gpu, work: Work, addresses: Addresses, stream: Handle) -> None:
        self._driver, self._addresses = gpu.driver, addresses
        relocatable = tuple(n + 1 << _OFFSET_BITS for n in range(len(addresses)))
        self._commands = commands_for(_launches(work, relocatable), gpu)
        self._users: list[list[int]] = [[] for _ in addresses]
        for number, command in enumerate(self._commands):
            for word in _words(command):
                if (buffer := word >> _OFFSET_BITS) > 0:
                    self._users[buffer - 1].append(number)
        commands = [self._located(command) for command in self._commands]
        self.handle = self._driver.build_graph(commands, stream, updatable=True)

    def stale_nodes(self, addresses: Addresses) -> set[int]:
        return set().union(*compress(self._users, map(operator.ne, self._addresses, addresses)))

    def move(self, addresses: Addresses) -> None:
        """Replays that are queued already keep their addresses."""
        numbers, self._addresses = self.stale_nodes(addresses), addresses
        self._driver.update_graph(
            self.handle, {number: self._located(self._commands[number]) for number in numbers}
        )

    def destroy(self) -> None:
        self._driver.destroy_graph(self.handle)

    def _located(self, command: Command) -> KernelLaunch | Fill:
        bases, base = self._addresses, 1 << _OFFSET_BITS
        words = [x if x < base else bases[x // base - 1] + x % base for x in _words(command)]
        if isinstance(command, KernelLaunch):
            return KernelLaunch(command.function, command.blocks, words, command.pdl)
        return Fill(*words)


def _words(command: Command) -> Iterable[int]:
    assert isinstance(command, KernelLaunch | Fill), "such a plan has no copies or collectives"
    return command.arguments if isinstance(command, KernelLaunch) else command


def _launches(work: Work, addresses: Addresses) -> Iterable[BoundLaunch]:
    return work.launches(addresses[:-2], *addresses[-2:])


def _are_near(one: _Key, other: _Key) -> bool:
    moved = sum(map(operator.ne, one[1], other[1]))
    return one[0] is other[0] and moved < _MOST_MOVED_SHARE * len(one[1])
