"""What one call at a time needs: a stream, an arena, pinned memory and captured graphs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from preheat.dtypes import Array
from preheat.errors import InvalidArgument
from preheat.plan import Kernel, Plan, Space
from preheat.runtime.cuda import staging
from preheat.runtime.cuda.driver import Driver, Handle
from preheat.runtime.cuda.frame import Frame, Region

_MOST_BINDINGS = 128
_FAULT_BYTES = 16
"""Kernels are built on the promise that every pointer is this well aligned."""


@dataclass(frozen=True)
class Loaded:
    """The part of a program that its lanes share."""

    plan: Plan
    functions: Mapping[Kernel, Handle]
    weights: Sequence[int]
    overlaps_launches: bool


@dataclass
class _Binding:
    """A plan at one set of sizes, with every address worked out."""

    frame: Frame
    inputs: list[tuple[Region, Array]]
    outputs: list[Array]
    launches: list[tuple[Handle, int, list[int]]]
    streams_inputs: bool
    """Large inputs go to the device piece by piece, ahead of the graph."""
    calls: int = 0
    graph: Handle | None = None


class Lane:
    def __init__(self, driver: Driver, loaded: Loaded) -> None:
        self._driver = driver
        self._loaded = loaded
        self._stream = driver.create_stream()
        self._bindings: OrderedDict[tuple[int, ...], _Binding] = OrderedDict()
        self._arena, self._arena_bytes = 0, 0
        self._pinned: Array = np.empty(0, np.uint8)
        # Kernels write these across the bus, and only on a fault: a good call copies nothing.
        self._faults = driver.allocate_pinned(_FAULT_BYTES * max(1, len(loaded.plan.faults)))
        self._faults.fill(0)
        self._no_faults = self._faults.tobytes()

    def run(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Array]:
        key = tuple(sizes.values())
        binding = self._bindings.get(key) or self._bind(key, sizes)
        self._bindings.move_to_end(key)
        driver, stream = self._driver, self._stream
        try:
            self._stage_inputs(binding, feeds)
            # Capturing pays off only for a shape that comes again.
            if binding.graph is None and binding.calls:
                binding.graph = driver.capture(stream, lambda: self._enqueue(binding))
            if binding.graph is None:
                self._enqueue(binding)
            else:
                driver.replay(binding.graph, stream)
            binding.calls += 1
        finally:
            driver.synchronize(stream)
            faults = self._faults.tobytes()
            self._faults.fill(0)
        if faults != self._no_faults:
            site = self._loaded.plan.faults[faults.index(1) // _FAULT_BYTES]
            raise InvalidArgument(f"An index is out of range in {site}.")
        return [staging.fresh_copy(output) for output in binding.outputs]

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        key = tuple(sizes.values())
        binding = self._bindings.get(key) or self._bind(key, sizes)
        if binding.graph is None:
            binding.graph = self._driver.capture(self._stream, lambda: self._enqueue(binding))

    def close(self) -> None:
        self._forget_bindings()
        self._resize_arena(0)
        self._resize_pinned(0)
        self._driver.free_pinned(self._faults)
        self._driver.destroy_stream(self._stream)

    def _stage_inputs(self, binding: _Binding, feeds: Mapping[str, Array]) -> None:
        for region, staged in binding.inputs:
            feed = feeds[region.tensor.name]
            if not binding.streams_inputs:
                np.copyto(staged, feed)
                continue
            for start, stop in staging.copy_in_pieces(staged, feed):
                self._copy_in(region.start + start, region.start + stop)

    def _enqueue(self, binding: _Binding) -> None:
        frame, overlaps = binding.frame, self._loaded.overlaps_launches
        if frame.inputs and not binding.streams_inputs:
            self._copy_in(0, frame.inputs[-1].stop)
        for number, (function, blocks, arguments) in enumerate(binding.launches):
            self._driver.launch(function, blocks, arguments, self._stream, overlaps and number > 0)
        if frame.outputs and (start := frame.outputs[0].start) < (stop := frame.outputs[-1].stop):
            self._driver.copy_out(self._pinned[start:stop], self._arena + start, self._stream)

    def _copy_in(self, start: int, stop: int) -> None:
        if start < stop:
            self._driver.copy_in(self._arena + start, self._pinned[start:stop], self._stream)

    def _bind(self, key: tuple[int, ...], sizes: Mapping[str, int]) -> _Binding:
        plan = self._loaded.plan
        frame = Frame.of(plan, sizes)
        self._reserve(frame)
        addresses: dict[Space, Sequence[int]] = {
            **{space: [self._arena + at for at in frame.offsets[space]] for space in frame.offsets},
            Space.WEIGHT: self._loaded.weights,
            Space.FAULT: range(self._faults.ctypes.data, 1 << 63, _FAULT_BYTES),
        }
        launches = []
        for call in plan.calls(sizes):
            pointers = [addresses[buffer.space][buffer.number] for buffer in call.buffers]
            launches.append(
                (self._loaded.functions[call.kernel], call.blocks, pointers + call.sizes)
            )
        self._forget_bindings(keep=_MOST_BINDINGS - 1)
        binding = self._bindings[key] = _Binding(
            frame,
            inputs=[(region, region.view(self._pinned)) for region in frame.inputs],
            outputs=[region.view(self._pinned) for region in frame.outputs],
            launches=launches,
            streams_inputs=any(x.stop - x.start >= staging.LARGE_BYTES for x in frame.inputs),
        )
        return binding

    def _reserve(self, frame: Frame) -> None:
        """Growing moves the memory, and so ends every binding. Headroom makes that rare."""
        if frame.device_bytes > self._arena_bytes:
            self._forget_bindings()
            self._resize_arena(max(frame.device_bytes, self._arena_bytes * 5 // 4))
        if frame.host_bytes > self._pinned.size:
            self._forget_bindings()
            self._resize_pinned(max(frame.host_bytes, self._pinned.size * 5 // 4))

    def _resize_arena(self, size: int) -> None:
        old, self._arena, self._arena_bytes = self._arena, 0, 0
        if old:
            self._driver.free(old)
        if size:
            self._arena, self._arena_bytes = self._driver.allocate(size), size

    def _resize_pinned(self, size: int) -> None:
        old, self._pinned = self._pinned, np.empty(0, np.uint8)
        if old.size:
            self._driver.free_pinned(old)
        if size:
            self._pinned = self._driver.allocate_pinned(size)

    def _forget_bindings(self, keep: int = 0) -> None:
        while len(self._bindings) > keep:
            _, oldest = self._bindings.popitem(last=False)
            if oldest.graph is not None:
                self._driver.destroy_graph(oldest.graph)
