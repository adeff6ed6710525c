"""Where one call's tensors lie, once its sizes are known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from preheat import dims
from preheat.dtypes import Array
from preheat.plan import Plan, Space, Tensor
from preheat.runtime.gpu.placing import ARENA, HOST, Places
from preheat.runtime.memory import lay_out as lay_out_aligned

_ALIGNMENT = 256


def lay_out(sizes: Iterable[int]) -> list[int]:
    return lay_out_aligned(sizes, _ALIGNMENT)


@dataclass(frozen=True)
class Region:
    """A tensor's place in the arena, and in the pinned memory that mirrors the arena's start."""

    tensor: Tensor
    position: int
    """Among the plan's inputs, or among its outputs."""
    shape: tuple[int, ...]
    start: int
    stop: int

    def view(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.tensor.dtype.numpy, memory, self.start)


@dataclass(frozen=True)
class Frame:
    """The host's inputs and outputs, then those that are copied within the device, then scratch."""

    inputs: Sequence[Region]
    outputs: Sequence[Region]
    copied_inputs: Sequence[Region]
    copied_outputs: Sequence[Region]
    places: Mapping[Space, Places]
    slots: Sequence[int]
    host_bytes: int
    device_bytes: int

    @classmethod
    def of(cls, plan: Plan, sizes: Mapping[str, int], places: Places = ()) -> Frame:
        """With no `places`, all are the host's."""
        places = places or (HOST,) * (len(plan.inputs) + len(plan.outputs))
        of_inputs, of_outputs = places[: len(plan.inputs)], places[len(plan.inputs) :]
        end = 0

        def regions(tensors: Sequence[Tensor], where: Places, kind: int) -> list[Region]:
            nonlocal end
            found = []
            for position, tensor in enumerate(tensors):
                if where[position] == kind:
                    shape = tuple(dims.evaluate(n, sizes) for n in tensor.shape)
                    need = math.prod(shape) * tensor.dtype.itemsize
                    found.append(Region(tensor, position, shape, end, end + need))
                    end += need + -need % _ALIGNMENT
            return found

        hosts = regions(plan.inputs, of_inputs, HOST), regions(plan.outputs, of_outputs, HOST)
        host_bytes = end
        copied = regions(plan.inputs, of_inputs, ARENA), regions(plan.outputs, of_outputs, ARENA)
        *slots, total = (end + offset for offset in lay_out(plan.slot_bytes(sizes)))
        by_space = {Space.INPUT: of_inputs, Space.OUTPUT: of_outputs}
        return cls(*hosts, *copied, by_space, slots, host_bytes, total)

    def addresses(self, arena: int) -> dict[Space, Sequence[int]]:
        inputs, outputs = list(self.places[Space.INPUT]), list(self.places[Space.OUTPUT])
        for region in (*self.inputs, *self.copied_inputs):
            inputs[region.position] = arena + region.start
        for region in (*self.outputs, *self.copied_outputs):
            outputs[region.position] = arena + region.start
        scratch = [arena + offset for offset in self.slots]
        return {Space.INPUT: inputs, Space.OUTPUT: outputs, Space.SCRATCH: scratch}
