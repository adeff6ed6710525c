"""Strided views of memory: the operands that a tensor descriptor can describe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from preheat import dims
from preheat.compiler.ir import Value
from preheat.dims import Dim, Index, Shape


class Strided(NamedTuple):
    """Element `position` lies at `offset + dot(position, strides)` in the buffer of `base`."""

    base: Value
    offset: Dim
    shape: Shape
    strides: Shape

    @classmethod
    def along(cls, base: Value, offset: Dim, axes: Sequence[Index]) -> Strided | None:
        """The view that `offset` sweeps, if it is affine in `axes` and has no other index."""
        strides = []
        for axis in axes:
            stride, offset = dims.split_linear(offset, axis)
            strides.append(stride)
        if dims.indices(offset, *strides):
            return None
        return cls(base, offset, tuple(axis.extent for axis in axes), tuple(strides))

    @property
    def transposed(self) -> Strided:
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def as_matrix(self) -> Strided | None:
        """With all axes but the last flattened into one, if their rows are evenly spaced."""
        axes = [x for x in zip(self.shape[:-1], self.strides, strict=False) if x[0] != 1]
        rows: Dim = 1
        spacing = axes[-1][1] if axes else self.shape[-1] * self.strides[-1]
        for extent, stride in reversed(axes):
            if stride != rows * spacing:
                return None
            rows *= extent
        return self._replace(shape=(rows, self.shape[-1]), strides=(spacing, self.strides[-1]))

    @property
    def suits_tma(self) -> bool:
        """Whether its rows are contiguous, do not overlap, and start on multiples of 16 bytes."""
        *outer, innermost = self.strides
        itemsize = self.base.dtype.itemsize
        return (
            innermost == 1
            and len(self.shape) <= 5
            and all(dims.proves_at_least(stride, self.shape[-1]) for stride in outer)
            and all(dims.content(x) * itemsize % 16 == 0 for x in (self.offset, *outer))
        )
