"""TfIdfVectorizer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.host.registry import Function, defines, require


@defines("TfIdfVectorizer", factory=True, fixed_axes=[-1])
def vectorizer(
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Function:
    require(mode in ("TF", "IDF", "TFIDF"), f"mode is {mode!r}")
    require(0 < min_gram_length <= max_gram_length <= len(ngram_counts), "its lengths do not fit")
    require(max_skip_count >= 0, f"max_skip_count is {max_skip_count}")
    grams = list(_grams(pool_strings or pool_int64s, ngram_counts))
    fits = len(grams) == len(ngram_indexes) and min(ngram_indexes, default=-1) >= 0
    require(fits, "ngram_indexes does not fit its pool")
    column_of = dict(zip(grams, ngram_indexes, strict=True)).get
    scales = np.ones(width := max(ngram_indexes) + 1, np.float32)
    if weights and mode != "TF":
        require(len(weights) == len(grams), "weights does not fit its pool")
        scales[list(ngram_indexes)] = weights

    def columns(tokens: list[Any]) -> Iterator[Iterator[int | None]]:
        for length in range(min_gram_length, max_gram_length + 1):
            for gap in range(1, 2 + min(max_skip_count, len(tokens)) * (length > 1)):
                shifted = [tokens[n * gap :] for n in range(length)]
                yield map(column_of, zip(*shifted, strict=False))

    def run(x: Array) -> Array:
        require(x.ndim <= 2, "its input has more than two axes")
        require(x.dtype.hasobject == bool(pool_strings), "its pool and its input differ in type")
        rows = x.tolist() if x.ndim == 2 else [x.ravel().tolist()]
        found = [
            number * width + column
            for number, row in enumerate(rows)
            for column in itertools.chain(*columns(row))
            if column is not None
        ]
        # Most of the result is zero, and is never touched.
        cells, result = np.array(found, np.int64), np.zeros(len(rows) * width, np.float32)
        if mode != "IDF":
            np.add.at(result, cells, np.float32(1))
        result[cells] = scales[cells % width] * (1 if mode == "IDF" else result[cells])
        return result.reshape(*x.shape[:-1], width)

    return run


def _grams(pool: Sequence[Any], starts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """The n-grams of the pool, which lists the unigrams, then the bigrams, and so on."""
    for length, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        fits = 0 <= start <= stop <= len(pool) and (stop - start) % length == 0
        require(fits, "ngram_counts does not fit its pool")
        yield from (tuple(pool[at : at + length]) for at in range(start, stop, length))
