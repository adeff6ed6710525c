"""The transforms of Winograd's F(4x4, 3x3), each along one axis: to six points, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from preheat.compiler import ir
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.packing import panels_of
from preheat.compiler.ir import Value
from preheat.dtypes import Array

TAPS, OUTPUTS, POINTS = 3, 4, 6
_A, _B = 0.625, 1.5
"""The points are 0, ±a, ±b and infinity. These lose less to rounding than 1 and 2 would."""


def transform_input(d: Sequence[Val]) -> list[Val]:
    def ends(x: Sequence[Val]) -> Val:
        return x[0] * (_A * _B) ** 2 + (x[4] - x[2] * (_A**2 + _B**2))

    def pair(point: float, other: float) -> tuple[Val, Val]:
        even, odd = d[4] - d[2] * other**2, d[3] - d[1] * other**2
        return even + odd * point, even - odd * point

    return [ends(d), *pair(_A, _B), *pair(_B, _A), ends(d[1:])]


def transform_output(m: Sequence[Val]) -> list[Val]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a * _A + odd_b * _B,
        even_a * _A**2 + even_b * _B**2,
        odd_a * _A**3 + (odd_b * _B**3 + m[5]),
    ]


@dataclass(frozen=True)
class TransformedFilters:
    weights: Value
    width: int

    def pack(self) -> Array:
        assert isinstance(self.weights.op, ir.Constant)
        points = np.array([0, _A, -_A, _B, -_B])
        spacings = np.prod(points[:, None] - points + np.eye(len(points)), axis=1)
        along = np.vstack([np.vander(points, TAPS, True) / spacings[:, None], [0, 0, 1]])
        *_, depth, columns = self.weights.op.data.shape
        filters = self.weights.op.data.reshape(-1, TAPS**2, depth // TAPS**2 * columns)
        with np.errstate(all="ignore"):
            planes = np.kron(along, along).astype(np.float32) @ filters
        return panels_of(planes.reshape(len(planes), -1, columns), self.width)
