"""Casts to and from strings, which ONNX Runtime makes with C's formats and parsers."""

from __future__ import annotations

import math
import re

import numpy as np

from preheat.dtypes import Array, DType
from preheat.host.registry import OperandError, defines, each

_INTEGER = re.compile(r"\s*[+-]?\d+", re.ASCII)
_REAL = re.compile(
    r"\s*[+-]?(inf|nan|(?P<hex>0x[\da-f]+\.?[\da-f]*(p[+-]?\d+)?)|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)",
    re.ASCII | re.IGNORECASE,
)


@defines("Cast", shares=True, fixed_axes=None, library_checks=True)
def cast(x: Array, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    source = DType.of(x)
    if source is to:
        return x
    if to is DType.STRING:
        if "FLOAT" in source.name:
            return each(_spell, x.astype(np.float64))
        return each(str, x if source.is_integer else x.astype(np.int64))
    if "FLOAT" not in to.name:
        return each(_integer, x, np.uint64).astype(to.numpy)
    numbers = each(_real, x, np.float64)
    if to.is_narrow and saturate:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(to.numpy).max)  # type: ignore[no-untyped-call]
        numbers = np.asarray(numbers.clip(-largest, largest))
    with np.errstate(over="ignore"):
        return numbers.astype(to.numpy)


@defines("CastLike", shares=True, fixed_axes=None, library_checks=True)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, to=DType.of(like), saturate=saturate)


def _spell(number: float) -> str:
    if math.isfinite(number):
        return f"{number:.8g}"
    return "NaN" if math.isnan(number) else str(number).upper()


def _integer(text: str) -> int:
    """The bits of the number that `text` starts with."""
    if not (found := _INTEGER.match(text)) or not -(2**63) <= int(found[0]) < 2**64:
        raise OperandError(f"it cannot read {text!r} as an integer")
    return int(found[0]) % 2**64


def _real(text: str) -> float:
    if not (found := _REAL.match(text)):
        raise OperandError(f"it cannot read {text!r} as a number")
    return float.fromhex(found[0]) if found["hex"] else float(found[0])
