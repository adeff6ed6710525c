"""The decode loop's choice of each row's next token: greedy search, or sampling."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from preheat.dtypes import Array
from preheat.genai.config import ModelConfig
from preheat.genai.contract import SamplerConfig
from preheat.genai.options import SearchOptions
from preheat.genai.sequence import TokenSequence
from preheat.genai.token_mask import TokenMask, needs_mask


class Search(ABC):
    """A decoding strategy. The sampler runs on the device, and this tracks rows on the host."""

    def __init__(
        self, sequence: TokenSequence, options: SearchOptions, model_config: ModelConfig
    ) -> None:
        self._sequence, self._options = sequence, options
        self._eos, self._vocabulary = frozenset(model_config.eos), model_config.vocabulary
        # Finished rows are still fed to the model, so the pad must be in the vocabulary.
        self._pad = model_config.pad if 0 <= model_config.pad < self._vocabulary else 0
        self._sampler = sampler = sequence.sampler(self._sampler_config())
        sampler.settings[:] = options.repetition_penalty, options.temperature, options.top_p
        self._mask = (
            TokenMask(sampler.mask, options, model_config.eos) if needs_mask(options) else None
        )
        self.next_tokens = np.zeros(sequence.rows, np.int32)
        self.has_ended = False
        """Whether every row has reached an end-of-sequence token."""
        self.restart()

    @abstractmethod
    def advance(self) -> None:
        """One decode step: chooses the next tokens, and appends them to the sequence."""

    def restart(self) -> None:
        """Starts again from the sequence as it now is, after a prompt or a rewind."""
        self.has_ended = False
        if self._mask:
            self._mask.reset()

    def sequence(self, index: int) -> Array:
        return self._sequence.tokens[index, : self._sequence.length].copy()

    @abstractmethod
    def _sampler_config(self) -> SamplerConfig: ...

    def _run_sampler(self) -> None:
        sequence = self._sequence
        if self._mask:
            self._mask.update(sequence.tokens[:, : sequence.length])
        sequence.compute(self._sampler)


class Sampling(Search):
    """Top-k and top-p (nucleus) sampling. Greedy search is the case of one candidate."""

    def __init__(
        self, sequence: TokenSequence, options: SearchOptions, model_config: ModelConfig
    ) -> None:
        super().__init__(sequence, options, model_config)
        seed = None if options.random_seed == -1 else options.random_seed % 2**64
        self._random = np.random.default_rng(seed) if options.samples else None
        self._chosen = self._sampler.chosen[:, 0]

    def restart(self) -> None:
        super().restart()
        self._finished: list[int] = []

    def advance(self) -> None:
        if self._random:
            self._random.random(dtype=np.float32, out=self._sampler.numbers)
        self._run_sampler()
        tokens = self.next_tokens
        tokens[:] = self._chosen
        if self._finished or not self._eos.isdisjoint(tokens.tolist()):
            ending = [row for row, token in enumerate(tokens.tolist()) if token in self._eos]
            tokens[self._finished] = self._pad
            self._finished = sorted({*self._finished, *ending})
            self.has_ended = len(self._finished) == len(tokens)
        if not self.has_ended:
            self._sequence.push(tokens)

    def _sampler_config(self) -> SamplerConfig:
        options, vocabulary = self._options, self._vocabulary
        candidates = min(options.top_k or vocabulary, vocabulary) if options.samples else 1
        has_nucleus = options.samples and 0 < options.top_p < 1
        return SamplerConfig(vocabulary, needs_mask(options), 1, candidates, has_nucleus)
