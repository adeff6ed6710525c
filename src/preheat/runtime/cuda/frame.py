"""Where one call's tensors lie, once its sizes are known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from preheat import dims
from preheat.dtypes import Array
from preheat.plan import Plan, Space, Tensor

_ALIGNMENT = 256


def lay_out(sizes: Iterable[int]) -> list[int]:
    """Aligned offsets for blocks of these sizes, one after another, and last the total."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


@dataclass(frozen=True)
class Region:
    """A tensor's place in the arena, and in the pinned memory that mirrors the arena's start."""

    tensor: Tensor
    shape: tuple[int, ...]
    start: int
    stop: int

    def view(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.tensor.dtype.numpy, memory, self.start)


@dataclass(frozen=True)
class Frame:
    """Inputs, then outputs, then scratch."""

    inputs: Sequence[Region]
    outputs: Sequence[Region]
    offsets: Mapping[Space, Sequence[int]]
    host_bytes: int
    device_bytes: int

    @classmethod
    def of(cls, plan: Plan, sizes: Mapping[str, int]) -> Frame:
        tensors = [*plan.inputs, *plan.outputs]
        shapes = [tuple(dims.evaluate(n, sizes) for n in tensor.shape) for tensor in tensors]
        needs = [math.prod(s) * t.dtype.itemsize for t, s in zip(tensors, shapes, strict=True)]
        offsets = lay_out([*needs, *plan.slot_bytes(sizes)])
        regions = [
            Region(tensor, shape, start, start + need)
            for tensor, shape, start, need in zip(tensors, shapes, offsets, needs, strict=False)
        ]
        first_output, first_slot = len(plan.inputs), len(tensors)
        by_space = {
            Space.INPUT: offsets[:first_output],
            Space.OUTPUT: offsets[first_output:first_slot],
            Space.SCRATCH: offsets[first_slot:-1],
        }
        return cls(
            regions[:first_output],
            regions[first_output:],
            by_space,
            offsets[first_slot],
            offsets[-1],
        )
