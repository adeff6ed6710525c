"""The logits processors: repetition penalty, minimum length and no-repeat n-grams.

The host keeps a mask of `Mark`s, `[rows, vocabulary]`, and the sampler applies it to the logits on
the device.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from preheat.dtypes import Array
from preheat.genai.contract import Mark
from preheat.genai.options import SearchOptions

_SEEN, _BARRED = Mark.SEEN.value, Mark.BARRED.value


def needs_marks(options: SearchOptions) -> bool:
    return bool(
        options.repetition_penalty != 1 or options.min_length or options.no_repeat_ngram_size
    )


class TokenMask:
    """Updates the mask at each decode step, at a cost that does not depend on the vocabulary."""

    def __init__(self, marks: Array, options: SearchOptions, eos: Sequence[int]) -> None:
        self._marks, self._options = marks, options
        self._eos = np.array([x for x in eos if 0 <= x < marks.shape[1]], np.intp)
        self._rows = np.arange(len(marks))[:, None]
        self._barred: list[tuple[Array, Array]] = []
        self._length = 0
        self.reset()

    def reset(self) -> None:
        """Clears the mask, after tokens have been rewound or replaced."""
        self._marks.fill(0)
        self._barred, self._length = [], 0

    def update(self, tokens: Array) -> None:
        marks, length = self._marks, tokens.shape[1]
        while self._barred:
            marks[self._barred.pop()] &= _SEEN
        marks[self._rows, tokens[:, self._length :]] = _SEEN
        self._length = length
        if length < self._options.min_length:
            self._barred.append((self._rows, self._eos))
        if 0 < (size := self._options.no_repeat_ngram_size) <= length:
            self._barred.append(_completions(tokens, size))
        for places in self._barred:
            marks[places] |= _BARRED


def _completions(tokens: Array, size: int) -> tuple[Array, Array]:
    """The rows and the tokens that would repeat an n-gram of `size`."""
    count = tokens.shape[1] - size + 1
    matches = np.ones((len(tokens), count), bool)
    for offset in range(size - 1):
        matches &= tokens[:, offset : offset + count] == tokens[:, count + offset, None]
    rows, starts = matches.nonzero()
    return rows, tokens[rows, starts + size - 1]
