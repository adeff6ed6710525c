"""The model runner: a KV cache, with the calls that prefill it, decode and sample."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from preheat.dtypes import Array
from preheat.engine import Engine
from preheat.errors import Misuse, RuntimeException
from preheat.genai.contract import LAST_POSITIONS, SamplerConfig, static_name
from preheat.genai.kv_cache import KVCache
from preheat.genai.network import Network, invoke
from preheat.lru import LruCache
from preheat.runtime.buffers import Buffer, DeviceArray
from preheat.runtime.program import FixedCall, Invocation

_MOST_PREFILLS = 16
_MOST_IDLE_BYTES = 2 << 30


class Sampler:
    """The sampler's inputs and outputs on the host, and its call on the device."""

    def __init__(self, network: Network, config: SamplerConfig, logits: Buffer) -> None:
        rows, beams = logits.shape[0], config.beams
        batch, width = rows // beams, config.candidates if beams > 1 else 1
        self.mask = np.zeros(logits.shape, np.uint8)
        self.settings = np.ones(3, np.float32)
        """The repetition penalty, the temperature and top_p."""
        self.numbers = np.zeros(rows, np.float32)
        """Each beam's score, or each row's uniform draw."""
        self.chosen = np.zeros((batch, width), np.int64)
        self.scores = np.zeros((batch, width), np.float32)
        shape = (batch, beams, config.vocabulary)
        inputs = {
            "logits": _reshaped(logits, shape),
            "mask": self.mask.reshape(shape),
            "settings": self.settings,
            "numbers": self.numbers.reshape(batch, beams),
        }
        outputs = [self.chosen, self.scores][: 1 + (beams > 1)]
        self.invocation = invoke(network.sampler(config), inputs, outputs)
        self.run = partial(_run, FixedCall.chain([self.invocation]))


class Decoder:
    """Runs prefill and decode steps on one KV cache. It may outlive a generator.

    After each, `logits` is `[rows, vocabulary]`, for the last token of each row.
    """

    def __init__(self, network: Network, rows: int) -> None:
        model_config, types = network.model_config, network.input_types
        self.rows, self._io = rows, model_config.io
        self._engine, self._types = network.decoder, types
        self._transport = (
            network.parallel.group.transport(network.ordinal) if network.parallel else None
        )
        self._device = device = network.device
        self.cache = KVCache(self._io, rows, types[static_name(self._io.pasts[0])], device)
        layout = ((rows, model_config.vocabulary), np.dtype(np.float32))
        with _explaining_shortage():
            self.logits = device.empty(layout)
        self.samplers: dict[SamplerConfig, Sampler] = {}
        self._steps: dict[Sampler | None, FixedCall] = {}
        self._prefills: LruCache[int, tuple[FixedCall, dict[str, Array]]] = LruCache(_MOST_PREFILLS)
        self._step_feeds = feeds = self._feeds(1)
        self._ids, self._last = feeds[self._io.ids][:, 0], feeds[LAST_POSITIONS]
        positions = feeds.get(self._io.positions)
        self._positions = None if positions is None else positions[:, 0]

    def grow(self, needed: int, most: int, kept: int) -> bool:
        """As `KVCache.grow`."""
        self._steps.clear()
        self._prefills.trim()
        return self.cache.grow(needed, most, kept)

    def decode(
        self, ids: Array, at: Array | int, rope_offset: int, sampler: Sampler | None
    ) -> None:
        """A decode step: one token for each row, at its own position, and then `sampler`."""
        self._ids[:] = ids
        self._last[:] = at
        if self._positions is not None:
            self._positions[:] = at + rope_offset
        if (call := self._steps.get(sampler)) is None:
            own = self._invocation(self._engine, self._step_feeds, self.logits)
            invocations = [own, sampler.invocation] if sampler else [own]
            call = self._steps[sampler] = FixedCall.chain(invocations, self._transport)
        _run(call)

    def prefill(self, ids: Array, start: int, rope_offset: int) -> None:
        """Several tokens for each row, all from the position `start`."""
        count = ids.shape[1]
        if (found := self._prefills.get(count)) is None:
            feeds = self._feeds(count)
            invocation = self._invocation(self._engine, feeds, self.logits)
            found = self._prefills.put(
                count, (FixedCall.chain([invocation], self._transport), feeds)
            )
        call, feeds = found
        self._fill(feeds, ids, start, rope_offset)
        _run(call)

    def score(self, scorer: Engine, ids: Array, start: int, rope_offset: int) -> Array:
        """A prefill that gives the logits of every position, and leaves `logits` alone."""
        feeds = self._feeds(ids.shape[1])
        self._fill(feeds, ids, start, rope_offset)
        layout = ((*ids.shape, self.logits.shape[1]), self.logits.dtype)
        with _explaining_shortage():
            logits = self._device.empty(layout)
        call = FixedCall.chain([self._invocation(scorer, feeds, logits)], self._transport)
        _run(call)
        return self._device.read(logits)

    def _fill(self, feeds: dict[str, Array], ids: Array, start: int, rope_offset: int) -> None:
        count = ids.shape[1]
        feeds[self._io.ids][:] = ids
        feeds[LAST_POSITIONS][:] = start + count - 1
        if self._io.positions in feeds:
            feeds[self._io.positions][:] = np.arange(count) + (start + rope_offset)

    def _feeds(self, count: int) -> dict[str, Array]:
        io, tokens = self._io, (self.rows, count)
        shapes = {io.ids: tokens, io.positions: tokens, LAST_POSITIONS: (self.rows,)}
        return {x: np.zeros(shapes[x], dtype) for x, dtype in self._types.items() if x in shapes}

    def _invocation(self, engine: Engine, feeds: dict[str, Array], logits: Buffer) -> Invocation:
        pasts = dict(zip(map(static_name, self._io.pasts), self.cache.tensors, strict=True))
        outputs = [logits, *self.cache.tensors]
        return invoke(engine, {**feeds, **pasts}, outputs)


class DecoderPool:
    """Keeps the last generator's decoder, so that the next reuses its KV cache and CUDA graphs."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._idle: list[Decoder] = []
        network.device.holders.add(self)

    def acquire(self, rows: int) -> Decoder:
        with contextlib.suppress(IndexError):
            if (idle := self._idle.pop()).rows == rows:
                return idle
            del idle  # Its memory may be needed for the new one.
        return Decoder(self.network, rows)

    def release(self, decoder: Decoder) -> None:
        if decoder.cache.bytes_for(decoder.cache.capacity) <= _MOST_IDLE_BYTES:
            self._idle[:] = [decoder]

    def shrink(self) -> None:
        self._idle.clear()


def _run(call: FixedCall) -> None:
    try:
        call()
    except RuntimeException:
        with _explaining_shortage():  # Only now, since a `with` would slow every token.
            raise


@contextlib.contextmanager
def _explaining_shortage() -> Iterator[None]:
    """Programs that were written for onnxruntime-genai catch RuntimeError."""
    try:
        yield
    except RuntimeException as error:
        if "out of memory" not in str(error):
            raise
        raise Misuse(
            f"There is too little memory to run the model. {error} "
            "A smaller chunk_size, a smaller batch or fewer beams need less."
        ) from None


def _reshaped(buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    return (
        replace(buffer, shape=shape) if isinstance(buffer, DeviceArray) else buffer.reshape(shape)
    )
