"""Where a call's tensors lie: in the caller's device memory, or in a context's arena."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from preheat.dtypes import Array
from preheat.runtime.buffers import Buffer, DeviceArray, Layout, overlapping
from preheat.runtime.work import POINTER_ALIGNMENT, SLOT_ALIGNMENT, Work

HOST, ARENA = -1, -2
Places: TypeAlias = tuple[int, ...]
"""For each input and then each output: `HOST`, `ARENA`, or the address at which it is used."""


def places_of(work: Work, inputs: Sequence[Buffer], outputs: Sequence[Buffer | None]) -> Places:
    """Device memory is used where it lies, unless it is misaligned or a write would overlap it."""
    reads, writes = list(map(_span, inputs)), list(map(_span, outputs))
    places = [*map(_place, inputs, reads), *map(_place, outputs, writes)]
    for position in overlapping(reads, writes, work.in_place):
        places[len(inputs) + position] = ARENA
    return tuple(places)


def own_place(buffer: Buffer | None) -> int:
    """Its place if nothing stands in the way."""
    if type(buffer) is DeviceArray:
        return buffer.address
    return ARENA if buffer is None else HOST


class Region(NamedTuple):
    """A tensor's bytes in the arena, and in the pinned memory that mirrors the arena's start."""

    position: int
    """Among the inputs, or among the outputs."""
    layout: Layout
    start: int
    stop: int

    def view(self, memory: Array) -> Array:
        return np.ndarray(*self.layout, memory, self.start)


@dataclass
class ArenaLayout:
    """The host's inputs and outputs, then those that are copied within the device, then scratch."""

    inputs: Sequence[Region]
    outputs: Sequence[Region]
    copied_inputs: Sequence[Region]
    copied_outputs: Sequence[Region]
    host_bytes: int
    scratch: int
    places: Places

    @classmethod
    def of(cls, work: Work, places: Places) -> ArenaLayout:
        """With no `places`, all tensors are the host's."""
        count, end = len(work.inputs), 0
        places = places or (HOST,) * (count + len(work.outputs))

        def regions(layouts: Sequence[Layout], first: int, kind: int) -> list[Region]:
            nonlocal end
            found = []
            for position, (shape, dtype) in enumerate(layouts):
                if places[first + position] == kind:
                    need = math.prod(shape) * dtype.itemsize
                    found.append(Region(position, (shape, dtype), end, end + need))
                    end += need + -need % SLOT_ALIGNMENT
            return found

        hosts = regions(work.inputs, 0, HOST), regions(work.outputs, count, HOST)
        host_bytes = end
        copied = regions(work.inputs, 0, ARENA), regions(work.outputs, count, ARENA)
        return cls(*hosts, *copied, host_bytes, end, places)

    def addresses(self, arena: int, input_count: int) -> list[int]:
        """The address of each input, and then of each output."""
        addresses = list(self.places)
        for region in (*self.inputs, *self.copied_inputs):
            addresses[region.position] = arena + region.start
        for region in (*self.outputs, *self.copied_outputs):
            addresses[input_count + region.position] = arena + region.start
        return addresses


def _span(buffer: Buffer | None) -> range:
    if isinstance(buffer, DeviceArray):
        return range(buffer.address, buffer.address + buffer.nbytes)
    return range(0)


def _place(buffer: Buffer | None, span: range) -> int:
    if span:
        return ARENA if span.start % POINTER_ALIGNMENT else span.start
    return ARENA if isinstance(buffer, DeviceArray | None) else HOST
