"""A batch's tokens so far, and the prefill and decode steps that bring the KV cache up to date."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from preheat.dtypes import Array
from preheat.genai.contract import SamplerConfig
from preheat.genai.decoder import Decoder, DecoderPool, Sampler
from preheat.genai.options import SearchOptions
from preheat.runtime.memory import check_host_memory

_CHUNK_TOKENS = {"cpu": 512, "gpu": 2048}
"""Chunked prefill's tokens, over all rows: enough to fill the device, with little scratch."""
_SCORED_TOKENS = 256
"""The chunk size where every token has its own row of logits."""


class TokenSequence:
    """Token ids, `[rows, max_length]`. Appending only records them: `compute` runs the model."""

    def __init__(self, pool: DecoderPool, options: SearchOptions) -> None:
        self._pool, network = pool, pool.network
        self._network, self._most = network, options.max_length
        self.rows = options.batch_size * options.num_beams
        usual = _CHUNK_TOKENS["cpu" if network.ordinal is None else "gpu"] // self.rows
        self._chunk = options.chunk_size or max(usual, 1)
        self.tokens = np.zeros((self.rows, options.max_length), np.int32)
        self.length = 0
        self._computed = 0
        """How many tokens are in the KV cache. If all are, the logits are those of the last."""
        self._rope_offset = 0
        """Offset into the RoPE table: 0, or the start of the long-context one."""
        self._is_padding: Array | None = None
        """`[rows, prompt tokens]`, if any row of the prompt is padded."""
        self._padding: Array | int = 0
        """Each row's count of padding tokens."""
        self._newest = 0
        """Where the tokens that were added last begin."""
        self._latest_pass: range | None = None
        """The new tokens of the model's latest pass. A rewind or a failure leaves none."""

    @cached_property
    def decoder(self) -> Decoder:
        """Acquired at first use, by when the generator that this one replaces has released it."""
        return self._pool.acquire(self.rows)

    def __del__(self) -> None:
        if decoder := vars(self).get("decoder"):
            self._pool.release(decoder)

    def sampler(self, config: SamplerConfig) -> Sampler:
        decoder = self.decoder
        if config not in decoder.samplers:
            decoder.samplers[config] = Sampler(self._network, config, decoder.logits)
        return decoder.samplers[config]

    def extend(self, ids: Array, is_padding: Array) -> None:
        """Appends a prompt, `[rows, tokens]`. Only the first can have padding."""
        if not self.length:
            is_ragged = is_padding.any()
            self._is_padding = is_padding if is_ragged else None
            self._padding = is_padding.sum(axis=1) if is_ragged else 0
        self.tokens[:, self.length : self.length + ids.shape[1]] = ids
        self._newest, self.length = self.length, self.length + ids.shape[1]

    def push(self, ids: Array) -> None:
        self.tokens[:, self.length] = ids
        self._newest, self.length = self.length, self.length + 1

    def rewind(self, length: int) -> None:
        if length < self.length:
            self._computed = max(0, min(self._computed, length - 1))
            self._newest, self.length, self._latest_pass = length - 1, length, None

    def copy_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        """Forks beams: copies tokens and KV cache rows. No row may be both read and written."""
        self.decoder.cache.copy_rows(moves, self.length)
        for to, of in moves:
            self.tokens[to, : self.length] = self.tokens[of, : self.length]

    def compute(self, sampler: Sampler | None = None) -> None:
        """Prefills or decodes up to the last token's logits, and then runs any `sampler`."""
        length, decoder, network = self.length, self.decoder, self._network
        rope_offset = network.long_offset if length > network.rope_switch else 0
        if rope_offset != self._rope_offset:  # Every cached key was rotated with the other table.
            self._computed, self._rope_offset = 0, rope_offset
        if self._computed < length:
            self._latest_pass = None
        if length > decoder.cache.capacity:
            kept, self._computed = self._computed, 0
            self._computed = kept if decoder.grow(length, self._most, kept) else 0
        if network.parallel and (start := self._computed) < length:
            network.parallel.check_same_run(self.tokens[:, start:length], start, self._chunk)
        if self._computed == length - 1:
            decoder.decode(
                self.tokens[:, length - 1], length - 1 - self._padding, rope_offset, sampler
            )
        else:
            if self._computed < length:
                self._catch_up()
            if sampler:
                sampler.run()
        self._computed, self._latest_pass = length, range(self._newest, length)

    def begin_pass(self) -> None:
        """Count the next pass as the latest. It runs when its results are needed."""
        self._latest_pass = None

    def latest_pass(self) -> range:
        """The positions that the model last ran over. If there are none, it runs now."""
        if self._latest_pass is None:
            self.compute()
        assert self._latest_pass is not None
        return self._latest_pass

    def latest_logits(self) -> Array:
        """The model's logits for each position of its latest pass: `[rows, tokens, vocabulary]`.

        A pass keeps only those of its last position, so a longer one is run again.
        """
        span = self.latest_pass()
        last = self._network.device.read(self.decoder.logits)
        if len(span) == 1 or (scorer := self._network.scorer()) is None:
            return last[:, None].copy()
        check_host_memory(last.nbytes * len(span))
        logits = np.empty((self.rows, len(span), last.shape[1]), last.dtype)
        tokens = self._unpadded(span.stop)[:, span.start :]
        most = min(self._chunk, max(_SCORED_TOKENS // self.rows, 1))
        # Even chunks leave no single token over, which would need a variant of its own.
        for chunk in np.array_split(np.arange(len(span)), -(-len(span) // most)):
            ids, start = tokens[:, chunk], span.start + int(chunk[0])
            if parallel := self._network.parallel:
                parallel.check_same_run(ids, start, most)
            logits[:, chunk] = self.decoder.score(scorer, ids, start, self._rope_offset)
        if self._is_padding is not None:
            # Padding repeats the token before it, so the last position always predicts the next.
            places = np.maximum(np.cumsum(~self._is_padding, axis=1) - 1, 0)
            for row, own in zip(logits, places, strict=True):
                row[:] = row[own]
        return logits

    def _catch_up(self) -> None:
        tokens = self._unpadded(self.length)
        if self._is_padding is None:
            self._prefill(tokens, self._computed)
            return
        last = self.length - 1 - self._padding
        self._prefill(tokens[:, :-1], 0)
        self.decoder.decode(tokens[np.arange(self.rows), last], last, self._rope_offset, None)

    def _unpadded(self, length: int) -> Array:
        """The tokens with their padding moved to the end, where the causal mask hides it."""
        tokens = self.tokens[:, :length]
        if self._is_padding is None:
            return tokens
        generated = length - self._is_padding.shape[1]
        order = np.pad(self._is_padding, [(0, 0), (0, generated)]).argsort(axis=1, kind="stable")
        return np.take_along_axis(tokens, order, axis=1)

    def _prefill(self, tokens: Array, start: int) -> None:
        for at in range(start, tokens.shape[1], self._chunk):
            self.decoder.prefill(tokens[:, at : at + self._chunk], at, self._rope_offset)
