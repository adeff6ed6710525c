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
from preheat.genai.contract import LAST_POSITIONS, SamplerConfig, held
from preheat.genai.kv_cache import KVCache
from preheat.genai.network import Network, invoke
from preheat.lru import LruCache
from preheat.runtime.buffers import Buffer, DeviceArray
from preheat.runtime.program import FixedCall, Invocation

_MOST_PREFILLS = 16


class Sampler:
    """The host's side of the sampler: what it is told at each step, and what it answers."""

    def __init__(self, network: Network, selection: SamplerConfig, logits: Buffer) -> None:
        rows, beams = logits.shape[0], selection.beams
        batch, width = rows // beams, selection.candidates if beams > 1 else 1
        self.marks = np.zeros(logits.shape, np.uint8)
        self.settings = np.ones(3, np.float32)
        """The repetition penalty, the temperature and top_p."""
        self.numbers = np.zeros(rows, np.float32)
        """Each beam's score, or each row's uniform draw."""
        self.chosen = np.zeros((batch, width), np.int64)
        self.scores = np.zeros((batch, width), np.float32)
        shape = (batch, beams, selection.vocabulary)
        inputs = {
            "logits": _reshaped(logits, shape),
            "marks": self.marks.reshape(shape),
            "settings": self.settings,
            "numbers": self.numbers.reshape(batch, beams),
        }
        outputs = [self.chosen, self.scores][: 1 + (beams > 1)]
        self.invocation = invoke(network.selector(selection), inputs, outputs)
        self.run = partial(_run, FixedCall.chain([self.invocation]))


class Decoder:
    """It outlives any one generator. After a pass, `logits` holds each row's for its last token."""

    def __init__(self, network: Network, rows: int) -> None:
        description, types = network.description, network.input_types
        self.rows, self._wiring = rows, description.wiring
        self._engine, self._types = network.decoder, types
        self._transport = network.team.group.transport(network.ordinal) if network.team else None
        self._device = device = network.device
        self.cache = KVCache(self._wiring, rows, types[held(self._wiring.pasts[0])], device)
        layout = ((rows, description.vocabulary), np.dtype(np.float32))
        with _explaining_shortage():
            self.logits = device.empty(layout)
        self.selectors: dict[SamplerConfig, Sampler] = {}
        self._steps: dict[Sampler | None, FixedCall] = {}
        self._prefills: LruCache[int, tuple[FixedCall, dict[str, Array]]] = LruCache(_MOST_PREFILLS)
        self._step_feeds = feeds = self._feeds(1)
        self._ids, self._last = feeds[self._wiring.ids][:, 0], feeds[LAST_POSITIONS]
        positions = feeds.get(self._wiring.positions)
        self._positions = None if positions is None else positions[:, 0]

    def grow(self, needed: int, most: int, kept: int) -> bool:
        """As `KVCache.grow`."""
        self._steps.clear()
        self._prefills.trim()
        return self.cache.grow(needed, most, kept)

    def step(self, ids: Array, at: Array | int, first_row: int, then: Sampler | None) -> None:
        """One token for each row, at its own position. `first_row` offsets the RoPE table."""
        self._ids[:] = ids
        self._last[:] = at
        if self._positions is not None:
            self._positions[:] = at + first_row
        if (call := self._steps.get(then)) is None:
            own = self._invocation(self._engine, self._step_feeds, self.logits)
            invocations = [own, then.invocation] if then else [own]
            call = self._steps[then] = FixedCall.chain(invocations, self._transport)
        _run(call)

    def prefill(self, ids: Array, start: int, first_row: int) -> None:
        """Several tokens for each row, all from the position `start`."""
        count = ids.shape[1]
        if (found := self._prefills.get(count)) is None:
            feeds = self._feeds(count)
            invocation = self._invocation(self._engine, feeds, self.logits)
            found = self._prefills.put(
                count, (FixedCall.chain([invocation], self._transport), feeds)
            )
        call, feeds = found
        self._fill(feeds, ids, start, first_row)
        _run(call)

    def score(self, scorer: Engine, ids: Array, start: int, first_row: int) -> Array:
        """A prefill that gives the logits of every position, and leaves `logits` alone."""
        feeds = self._feeds(ids.shape[1])
        self._fill(feeds, ids, start, first_row)
        layout = ((*ids.shape, self.logits.shape[1]), self.logits.dtype)
        with _explaining_shortage():
            logits = self._device.empty(layout)
        call = FixedCall.chain([self._invocation(scorer, feeds, logits)], self._transport)
        _run(call)
        return self._device.read(logits)

    def _fill(self, feeds: dict[str, Array], ids: Array, start: int, first_row: int) -> None:
        count = ids.shape[1]
        feeds[self._wiring.ids][:] = ids
        feeds[LAST_POSITIONS][:] = start + count - 1
        if self._wiring.positions in feeds:
            feeds[self._wiring.positions][:] = np.arange(count) + (start + first_row)

    def _feeds(self, count: int) -> dict[str, Array]:
        wiring, tokens = self._wiring, (self.rows, count)
        shapes = {wiring.ids: tokens, wiring.positions: tokens, LAST_POSITIONS: (self.rows,)}
        return {x: np.zeros(shapes[x], dtype) for x, dtype in self._types.items() if x in shapes}

    def _invocation(self, engine: Engine, feeds: dict[str, Array], logits: Buffer) -> Invocation:
        pasts = dict(zip(map(held, self._wiring.pasts), self.cache.tensors, strict=True))
        outputs = [logits, *self.cache.tensors]
        return invoke(engine, {**feeds, **pasts}, outputs)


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
