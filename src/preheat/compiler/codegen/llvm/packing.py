"""Constant weights, in the order that the microkernel reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.dtypes import Array
from preheat.runtime.memory import aligned_empty


def panels_of(matrices: Array, width: int) -> Array:
    """`[..., K, N]` as `[..., N / width, K, width]`, with zeros to fill the last panel."""
    *groups, depth, columns = matrices.shape
    packed = aligned_empty((*groups, math.ceil(columns / width), depth, width), matrices.dtype)
    for panel, start in enumerate(range(0, columns, width)):
        filled = min(width, columns - start)
        packed[..., panel, :, :filled] = matrices[..., start : start + width]
        packed[..., panel, :, filled:] = 0
    return packed


@dataclass(frozen=True)
class Panels:
    weights: Value
    width: int

    def pack(self) -> Array:
        assert isinstance(self.weights.op, ir.Constant)
        return panels_of(self.weights.op.data, self.width)
