"""Whether the kernels use a caller's tensor where it lies, or a copy in the arena."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Mapping
from typing import TypeAlias

from preheat import dims
from preheat.plan import Plan
from preheat.runtime.buffers import Buffer, DeviceArray, Layout, Request, overlapping

HOST, ARENA = -1, -2
Places: TypeAlias = tuple[int, ...]
"""For each input and then each output: `HOST`, `ARENA`, or the address at which it is used."""
Key: TypeAlias = tuple[tuple[int, ...], Places]
"""A call's sizes and places."""

POINTER_ALIGNMENT = 16
"""Kernels are built on the promise that every pointer is this well aligned."""
_MOST_SHAPES = 128
_RECENT_CALLS = 8
_CHEAP_COPY_BYTES = 32 << 20
"""Copying this much takes about as long as launching a few kernels one by one."""


class Placer:
    """A graph serves one set of addresses, and some callers bring new ones to every call.

    So at a known shape, unknown addresses are copied for the arena's graph until they come again.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts: dict[tuple[int, ...], list[Layout]] = {}
        self._recent: deque[Key] = deque(maxlen=_RECENT_CALLS)

    def place(
        self,
        feeds: Mapping[str, Buffer],
        sizes: Mapping[str, int],
        request: Request,
        bound: Container[Key],
    ) -> tuple[list[Buffer | None], Places]:
        """The memory for each output, and the places."""
        shape = tuple(sizes.values())
        known = self._layouts.get(shape)
        layouts = self._learn(shape, sizes) if known is None else known
        inputs = [feeds[tensor.name] for tensor in self._plan.inputs]
        outputs = [request.allocate(position, layout) for position, layout in enumerate(layouts)]
        reads, writes = list(map(_span, inputs)), list(map(_span, outputs))
        chosen = [*map(_place, inputs, reads), *map(_place, outputs, writes)]
        for position in overlapping(reads, writes, self._plan.in_place):
            chosen[len(inputs) + position] = ARENA
        key = shape, (places := tuple(chosen))
        if known is not None and key not in bound and key not in self._recent:
            self._recent.append(key)
            if sum(map(len, reads + writes)) <= _CHEAP_COPY_BYTES:
                places = tuple(HOST if place == HOST else ARENA for place in places)
        return outputs, places

    def _learn(self, shape: tuple[int, ...], sizes: Mapping[str, int]) -> list[Layout]:
        if len(self._layouts) >= _MOST_SHAPES:
            del self._layouts[next(iter(self._layouts))]
        self._layouts[shape] = [
            (tuple(dims.evaluate(n, sizes) for n in tensor.shape), tensor.dtype.numpy)
            for tensor in self._plan.outputs
        ]
        return self._layouts[shape]


def _span(buffer: Buffer | None) -> range:
    if isinstance(buffer, DeviceArray):
        return range(buffer.address, buffer.address + buffer.nbytes)
    return range(0)


def _place(buffer: Buffer | None, span: range) -> int:
    if span:
        return ARENA if span.start % POINTER_ALIGNMENT else span.start
    return ARENA if isinstance(buffer, DeviceArray | None) else HOST
