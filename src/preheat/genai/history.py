"""The tokens so far, and the work that brings a decoder up to date with them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from preheat.dtypes import Array
from preheat.genai.contract import Selection
from preheat.genai.decoder import Decoder, Selector
from preheat.genai.network import Network
from preheat.genai.options import SearchOptions

_CHUNK_TOKENS = {"cpu": 512, "gpu": 2048}
"""Of all rows together: enough to fill the device, and few enough to keep scratch memory small."""
_MOST_IDLE_BYTES = 2 << 30


class History:
    """Tokens are only noted as they come. `compute` does whatever that has left to do."""

    def __init__(self, network: Network, options: SearchOptions) -> None:
        self._network, self._most = network, options.max_length
        self.rows = options.batch_size * options.num_beams
        usual = _CHUNK_TOKENS["cpu" if network.ordinal is None else "gpu"] // self.rows
        self._chunk = options.chunk_size or max(usual, 1)
        self.tokens = np.zeros((self.rows, options.max_length), np.int32)
        self.length = 0
        self._computed = 0
        """How many tokens are in the cache. If all are, the logits are those of the last."""
        self._first_row = 0
        """Of the rotary table that the cache was made with."""
        self._is_padding: Array | None = None
        """For each token of a ragged batch's prompt."""
        self._padding: Array | int = 0

    @cached_property
    def decoder(self) -> Decoder:
        """Taken as late as can be, when the generator that this one replaces has let go of it."""
        try:
            idle = self._network.idle.pop()
        except IndexError:
            idle = None
        return idle if idle and idle.rows == self.rows else Decoder(self._network, self.rows)

    def __del__(self) -> None:
        decoder = vars(self).get("decoder")
        if decoder and decoder.cache.bytes_for(decoder.cache.capacity) <= _MOST_IDLE_BYTES:
            self._network.idle[:] = [decoder]

    def selector(self, selection: Selection) -> Selector:
        decoder = self.decoder
        if selection not in decoder.selectors:
            decoder.selectors[selection] = Selector(self._network, selection, decoder.logits)
        return decoder.selectors[selection]

    def extend(self, ids: Array) -> None:
        if self.rows > 1 and not self.length:
            self._note_padding(ids)
        self.tokens[:, self.length : self.length + ids.shape[1]] = ids
        self.length += ids.shape[1]

    def push(self, ids: Array) -> None:
        self.tokens[:, self.length] = ids
        self.length += 1

    def rewind(self, length: int) -> None:
        if length < self.length:
            self._computed = max(0, min(self._computed, length - 1))
            self.length = length

    def copy_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        """Between beams of one prompt. No row may be both read and written."""
        self.decoder.cache.copy_rows(moves, self.length)
        for to, of in moves:
            self.tokens[to, : self.length] = self.tokens[of, : self.length]

    def compute(self, then: Selector | None = None) -> None:
        """Make the logits those of the last token, and choose from them if asked."""
        length, decoder, network = self.length, self.decoder, self._network
        first_row = network.long_rows if length > network.rotary_switch else 0
        if first_row != self._first_row:  # Every cached key was rotated with the other table.
            self._computed, self._first_row = 0, first_row
        if length > decoder.cache.capacity:
            kept, self._computed = self._computed, 0
            self._computed = kept if decoder.grow(length, self._most, kept) else 0
        if network.team and (start := self._computed) < length:
            network.team.check_same_run(self.tokens[:, start:length], start, self._chunk)
        if self._computed == length - 1:
            decoder.step(self.tokens[:, length - 1], length - 1 - self._padding, first_row, then)
        else:
            if self._computed < length:
                self._catch_up()
            if then:
                then.run()
        self._computed = length

    def _catch_up(self) -> None:
        tokens = self.tokens[:, : self.length]
        if self._is_padding is None:
            self._prefill(tokens, self._computed)
            return
        # With the padding moved to the end, no real token sees it, and later ones overwrite it.
        generated = self.length - self._is_padding.shape[1]
        order = np.pad(self._is_padding, [(0, 0), (0, generated)]).argsort(axis=1, kind="stable")
        tokens, last = np.take_along_axis(tokens, order, axis=1), self.length - 1 - self._padding
        self._prefill(tokens[:, :-1], 0)
        self.decoder.step(tokens[np.arange(self.rows), last], last, self._first_row, None)

    def _prefill(self, tokens: Array, start: int) -> None:
        for at in range(start, tokens.shape[1], self._chunk):
            self.decoder.prefill(tokens[:, at : at + self._chunk], at, self._first_row)

    def _note_padding(self, ids: Array) -> None:
        """Only the runs at either end are padding: a prompt may hold that token for other ends."""
        is_pad = ids == self._network.description.pad
        leads = np.logical_and.accumulate(is_pad, axis=1)
        trails = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
        padding = leads | trails
        padding[padding.all(axis=1), 0] = False
        is_ragged = padding.any() and not (ids == ids[0]).all()
        self._is_padding, self._padding = (padding, padding.sum(axis=1)) if is_ragged else (None, 0)
