"""A cache, and the routines that fill it and choose tokens. They outlive any one generator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from preheat.dtypes import Array
from preheat.engine import Engine
from preheat.genai.contract import LAST_POSITIONS, SamplerConfig, held
from preheat.genai.kv_cache import KVCache
from preheat.genai.memory import explaining_shortage
from preheat.genai.network import Network, invoke
from preheat.runtime import routine
from preheat.runtime.buffers import Buffer, DeviceArray
from preheat.runtime.routine import Invocation, Routine

_MOST_PREFILLS = 3


class Sampler:
    """The host's side of a selection: what it is told at each step, and what it answers."""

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
        self.run = _prepare([self.invocation], network.ordinal)


class Decoder:
    """After any pass, `logits` holds each row's for its last token."""

    def __init__(self, network: Network, rows: int) -> None:
        description, types = network.description, network.input_types
        self.rows, self._wiring, self._ordinal = rows, description.wiring, network.ordinal
        self._engine, self._types = network.decoder, types
        self._transport = network.team.group.transport(network.ordinal) if network.team else None
        self._memory = memory = network.memory
        self.cache = KVCache(self._wiring, rows, types[held(self._wiring.pasts[0])], memory)
        layout = ((rows, description.vocabulary), np.dtype(np.float32))
        with explaining_shortage():
            self.logits = memory.empty(layout)
        self.selectors: dict[SamplerConfig, Sampler] = {}
        self._steps: dict[Sampler | None, Routine] = {}
        self._prefills: dict[int, tuple[Routine, dict[str, Array]]] = {}
        self._step_feeds = feeds = self._feeds(1)
        self._ids, self._last = feeds[self._wiring.ids][:, 0], feeds[LAST_POSITIONS]
        positions = feeds.get(self._wiring.positions)
        self._positions = None if positions is None else positions[:, 0]
        memory.register(self)

    def shrink(self) -> None:
        """Free the scratch of earlier prefills. Another generator's thread may call this."""
        self._prefills = {}

    def grow(self, needed: int, most: int, kept: int) -> bool:
        """As `KVCache.grow`."""
        self._steps.clear()
        self._prefills.clear()
        return self.cache.grow(needed, most, kept)

    def step(self, ids: Array, at: Array | int, first_row: int, then: Sampler | None) -> None:
        """One token for each row, at its own position. `first_row` is of the rotary table."""
        self._ids[:] = ids
        self._last[:] = at
        if self._positions is not None:
            self._positions[:] = at + first_row
        if (run := self._steps.get(then)) is None:
            own = self._invocation(self._engine, self._step_feeds, self.logits)
            invocations = [own, then.invocation] if then else [own]
            run = self._steps[then] = _prepare(invocations, self._ordinal)
        run()

    def prefill(self, ids: Array, start: int, first_row: int) -> None:
        """Several tokens for each row, all from the position `start`."""
        count = ids.shape[1]
        if (found := self._prefills.pop(count, None)) is None:
            self._prefills = dict([*self._prefills.items()][1 - _MOST_PREFILLS :])
            feeds = self._feeds(count)
            invocation = self._invocation(self._engine, feeds, self.logits)
            found = _prepare([invocation], self._ordinal), feeds
        run, feeds = self._prefills[count] = found
        self._fill(feeds, ids, start, first_row)
        run()

    def score(self, scorer: Engine, ids: Array, start: int, first_row: int) -> Array:
        """A prefill that gives the logits of every position, and leaves `logits` alone."""
        feeds = self._feeds(ids.shape[1])
        self._fill(feeds, ids, start, first_row)
        layout = ((*ids.shape, self.logits.shape[1]), self.logits.dtype)
        with explaining_shortage():
            logits = self._memory.empty(layout)
        _prepare([self._invocation(scorer, feeds, logits)], self._ordinal)()
        return self._memory.read(logits)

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
        return invoke(engine, {**feeds, **pasts}, outputs, self._transport)


def _prepare(invocations: Sequence[Invocation], ordinal: int | None) -> Routine:
    with explaining_shortage():
        return routine.prepare(invocations, ordinal)


def _reshaped(buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    return (
        replace(buffer, shape=shape) if isinstance(buffer, DeviceArray) else buffer.reshape(shape)
    )
