"""Flipping a code's top bit turns uint8 into int8 and back, and moves its zero point by 128."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.ir import Op, Value
from preheat.dtypes import DType

_OTHER = {DType.UINT8: DType.INT8, DType.INT8: DType.UINT8}


def shift_to(dtype: DType) -> int:
    """What a flip to this type adds to each code."""
    return 128 if dtype is DType.UINT8 else -128


def flipped_number(code: int, dtype: DType) -> int:
    return code + shift_to(_OTHER[dtype])


def flipped(codes: Value) -> Value:
    other = _OTHER[codes.dtype]
    return codes.bits_as(other) ^ shift_to(other)


def unflipped(codes: Value) -> Value | None:
    """What `codes` is the flip of."""
    if codes.dtype not in _OTHER or not codes.applies(Op.XOR):
        return None
    bits, mask = codes.inputs
    is_flip = bits.applies(Op.BITCAST) and ir.uniform(mask) == shift_to(codes.dtype)
    return bits.inputs[0] if is_flip and bits.inputs[0].dtype in _OTHER else None
