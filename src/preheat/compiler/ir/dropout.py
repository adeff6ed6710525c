"""Dropout's masks, from a counter-based RNG. They are recomputed, and never stored."""

from __future__ import annotations

from collections.abc import Sequence

from preheat import dims
from preheat.compiler.ir.elementwise import Op
from preheat.compiler.ir.value import Value, apply, axes, full, iota, positions
from preheat.dims import Dim
from preheat.dtypes import DType

MULTIPLIERS = 0x93D765DD, 0xAE3CC725


def kept(shape: Sequence[Dim], seed: Value, rate: float) -> Value:
    """True with probability `1 - rate`, by `seed` (an int64 scalar) and the row-major offset."""
    if rate in (0, 1):
        return full(shape, rate == 0, DType.BOOL)
    return _noise(shape, seed) >= threshold(rate)


def factors(shape: Sequence[Dim], seed: Value) -> list[Value]:
    """Attention's dropout noise in three uint32 factors: `hash(head) * a**query * b**key`.

    So each row and column is a Lehmer generator's output, and an element costs one multiplication.
    Only the hash depends on the seed, so all layers share the powers.
    """
    noise = _noise((*shape[:-2], 1, 1), seed)
    found = [noise ^ noise >> 16 | 1]
    for axis, multiplier in zip(range(len(shape))[-2:], MULTIPLIERS, strict=True):
        line = [n if a == axis else 1 for a, n in enumerate(shape)]
        powers = apply(Op.POW, multiplier, positions(line, axis).cast(DType.UINT32))
        found.append(apply(Op.COPY, powers))
    return found


def _noise(shape: Sequence[Dim], seed: Value) -> Value:
    """32 bits, best at the top. Half of the key enters late, so no two keys give shifted copies."""
    assert (seed.dtype, seed.shape) == (DType.INT64, ())
    key = seed.cast(DType.UINT64) * 0x9E3779B97F4A7C15 + 0x2545F4914F6CDD1D
    key = (key ^ key >> 32) * 0xBF58476D1CE4E5B9
    offset = iota(shape, dims.flatten(axes(shape), shape)).cast(DType.UINT32)
    x = offset * 0x9E3779B1 + key.cast(DType.UINT32)
    x = (x ^ x >> 16 ^ (key >> 32).cast(DType.UINT32)) * 0x21F0AAAD
    return (x ^ x >> 15) * 0x735A2D97


def threshold(rate: float) -> int:
    """An element is dropped if its 32 random bits are less than this."""
    return min(round(rate * 2**32), 2**32 - 1)


def boost(rate: float) -> float:
    """What the elements that are kept are multiplied by."""
    return 1 / (1 - rate) if rate < 1 else 0.0
