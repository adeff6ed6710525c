"""The logits processors: repetition penalty, minimum length and no-repeat n-grams.

The host keeps a mask of `TokenFlag`s, `[rows, vocabulary]`, and the sampler applies it to the
logits on the device.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from preheat.dtypes import Array
from preheat.genai.contract import TokenFlag
from preheat.genai.options import SearchOptions

_SEEN, _BANNED = TokenFlag.SEEN.value, TokenFlag.BANNED.value


def needs_mask(options: SearchOptions) -> bool:
    return bool(
        options.repetition_penalty != 1 or options.min_length or options.no_repeat_ngram_size
    )


class TokenMask:
    """Updates the mask at each decode step, at a cost that does not depend on the vocabulary."""

    def __init__(self, mask: Array, options: SearchOptions, eos: Sequence[int]) -> None:
        self._mask, self._options = mask, options
        self._eos = np.array([x for x in eos if 0 <= x < mask.shape[1]], np.intp)
        self._rows = np.arange(len(mask))[:, None]
        self._banned: list[tuple[Array, Array]] = []
        self._length = 0
        self.reset()

    def reset(self) -> None:
        """Clears the mask, after tokens have been rewound or replaced."""
        self._mask.fill(0)
        self._banned, self._length = [], 0

    def update(self, tokens: Array) -> None:
        mask, length = self._mask, tokens.shape[1]
        while self._banned:
            mask[self._banned.pop()] &= _SEEN
        mask[self._rows, tokens[:, self._length :]] = _SEEN
        self._length = length
        if length < self._options.min_length:
            self._banned.append((self._rows, self._eos))
        if 0 < (size := self._options.no_repeat_ngram_size) <= length:
            self._banned.append(_completions(tokens, size))
        for places in self._banned:
            mask[places] |= _BANNED


def _completions(tokens: Array, size: int) -> tuple[Array, Array]:
    """The rows and the tokens that would repeat an n-gram of `size`."""
    count = tokens.shape[1] - size + 1
    matches = np.ones((len(tokens), count), bool)
    for offset in range(size - 1):
        matches &= tokens[:, offset : offset + count] == tokens[:, count + offset, None]
    rows, starts = matches.nonzero()
    return rows, tokens[rows, starts + size - 1]
