"""Dropout's masks: hashes of a seed and a position, which are made again and never stored."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler.ir.value import Value, axes, full, iota
from preheat.dims import Dim
from preheat.dtypes import DType


def kept(shape: Sequence[Dim], seed: Value, rate: float) -> Value:
    """True with probability `1 - rate`, by `seed` (an int64 scalar) and the row-major offset."""
    if rate in (0, 1):
        return full(shape, rate == 0, DType.BOOL)
    return _noise(shape, _key(seed, 0)) >= threshold(rate)


def lots(shape: Sequence[Dim], seed: Value, stream: int) -> Value:
    """Odd random numbers, for the rows or the columns of a matrix.

    The product of a row's and a column's is as good as a hash of the pair, and costs one multiply.
    """
    noise = _noise(shape, _key(seed, stream))
    return noise ^ noise >> 16 | 1


def threshold(rate: float) -> int:
    """An element is dropped if its 32 random bits are less than this."""
    return min(round(rate * 2**32), 2**32 - 1)


def boost(rate: float) -> float:
    """What the elements that are kept are multiplied by."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def _key(seed: Value, stream: int) -> Value:
    assert (seed.dtype, seed.shape) == (DType.INT64, ())
    spread = seed.cast(DType.UINT64) * 0x9E3779B97F4A7C15 + (stream + 1) * 0x2545F4914F6CDD1D
    return (spread ^ spread >> 32) * 0xBF58476D1CE4E5B9


def _noise(shape: Sequence[Dim], key: Value) -> Value:
    """32 bits, best at the top. Half of the key enters late, so no two keys give shifted copies."""
    offset = iota(shape, dims.flatten(axes(shape), shape)).cast(DType.UINT32)
    x = offset * 0x9E3779B1 + key.cast(DType.UINT32)
    x = (x ^ x >> 16 ^ (key >> 32).cast(DType.UINT32)) * 0x21F0AAAD
    return (x ^ x >> 15) * 0x735A2D97
