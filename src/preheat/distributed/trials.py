"""Tries the candidates for one collective. Every rank gets the same verdicts and times."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from preheat.compiler.tuning.search import Rejected
from preheat.distributed.algorithms import Choice
from preheat.distributed.gpu import GpuTransport
from preheat.distributed.host import HostTransport
from preheat.dtypes import Array, DType
from preheat.plan import CollectiveKind
from preheat.runtime import transfers
from preheat.runtime.buffers import Buffer, address_of
from preheat.runtime.gpu.commands import Fill
from preheat.runtime.gpu.driver import Handle
from preheat.runtime.ranks import Message

_CALLS_CHECKED = 3
"""Back to back, so that each side of the scratch memory is used, and one again."""
_CALLS_TIMED = 20
_PATIENCE_SECONDS = 2.0
_EXACT = 256
"""Whole numbers up to this are exact in every type, so the order of a sum cannot matter."""


class _Call(NamedTuple):
    message: Message
    source: Buffer
    result: Buffer
    expected: Array


@contextlib.contextmanager
def open_trials(
    transport: GpuTransport, kind: CollectiveKind, dtype: DType, size: int
) -> Iterator[CollectiveTrials]:
    """For a source of that many bytes, and candidates that the transport's node has prepared."""
    with contextlib.ExitStack() as acquired:
        yield CollectiveTrials(transport, kind, dtype, size, acquired)


class CollectiveTrials:
    def __init__(
        self,
        transport: GpuTransport,
        kind: CollectiveKind,
        dtype: DType,
        size: int,
        acquired: contextlib.ExitStack,
    ) -> None:
        self._transport, self._world, self._driver = transport, transport.world, transport.driver
        self._acquired = acquired
        self._stream = self._driver.create_stream()
        acquired.callback(self._driver.destroy_stream, self._stream)
        self._graphs: dict[Choice, Handle] = {}
        self._calls: list[_Call] = []

        ranks, ordinal = self._world.size, transport.ordinal
        count = -(-size // dtype.itemsize)
        count += -count % ranks if kind is CollectiveKind.REDUCE_SCATTER else 0
        random, limit = np.random.default_rng(self._world.rank), max(_EXACT // ranks, 1)
        for _ in range(_CALLS_CHECKED):
            values = random.integers(-limit, limit, count, np.int16, True).astype(dtype.numpy)
            expected = np.empty(kind.result_count(count, ranks), dtype.numpy)
            on_host = Message(kind, dtype, count, address_of(values), address_of(expected))
            HostTransport(self._world).run(on_host)
            source, result = (
                transfers.empty((x.shape, x.dtype), ordinal) for x in (values, expected)
            )
            transfers.copy(source, values)
            message = on_host._replace(source=address_of(source), destination=address_of(result))
            self._calls.append(_Call(message, source, result, expected))

    def check(self, candidate: Choice) -> None:
        for call in self._calls:
            poison = Fill(call.message.destination, 0xFF, call.result.nbytes)
            self._driver.enqueue([poison], self._stream)
        self._world.agree(f"checking {candidate}")
        with self._transport.watched(2 * _PATIENCE_SECONDS):
            for message, *_ in self._calls:
                commands = self._transport.commands_as(candidate, message, _PATIENCE_SECONDS)
                self._driver.enqueue(commands, self._stream)
            self._driver.synchronize(self._stream)
        if failure := self._world.first(self._transport.node.failure() or self._difference()):
            self._transport.node.reset()
            raise Rejected(failure)

    def time(self, candidate: Choice) -> float:
        """The time of one call in a replayed graph, on the slowest rank."""
        transport, driver, stream = self._transport, self._driver, self._stream
        if candidate not in self._graphs:
            commands = transport.commands_as(candidate, self._calls[0].message, self._world.timeout)
            self._graphs[candidate] = driver.build_graph(commands * _CALLS_TIMED, stream)
            self._acquired.callback(driver.destroy_graph, self._graphs[candidate])
        graph = self._graphs[candidate]
        self._world.agree(f"timing {candidate}")
        with transport.watched():
            # The first replay brings the GPUs into step, and covers the launch of the second.
            seconds = driver.time_replay(graph, stream, lambda: driver.replay(graph, stream))
        transport.wait(stream)
        return max(self._world.share(seconds)) / _CALLS_TIMED

    def _difference(self) -> str | None:
        for *_, result, expected in self._calls:
            found, bits = transfers.to_host(result), f"u{expected.itemsize}"
            if (wrong := np.flatnonzero(found.view(bits) != expected.view(bits))).size:
                at = wrong[0]
                return f"element {at} is {float(found[at]):g}, not {float(expected[at]):g}"
        return None
