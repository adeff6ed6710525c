"""What one call at a time needs: a stream, an arena, pinned memory and graphs."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from preheat.dtypes import Array
from preheat.errors import InvalidArgument
from preheat.plan import Kernel, Plan, Space
from preheat.runtime.buffers import DeviceArray, Request
from preheat.runtime.gpu import staging
from preheat.runtime.gpu.allocator import Allocator
from preheat.runtime.gpu.commands import Command, Copy, KernelLaunch
from preheat.runtime.gpu.driver import Driver, Handle
from preheat.runtime.gpu.faults import Faults, fault_addresses
from preheat.runtime.gpu.frame import Frame, Region
from preheat.runtime.gpu.placing import Key, Placer, Places
from preheat.runtime.gpu.staging import Stage
from preheat.runtime.hooks import RUN_HOOKS, Timing

_MOST_BINDINGS = 128
_UNPINNED_CALLS = 4
"""Pinning memory costs about as much as this many calls lose by going without."""


@dataclass(frozen=True)
class Loaded:
    """The part of a program that its lanes share."""

    plan: Plan
    functions: Mapping[Kernel, Handle]
    weights: Sequence[int]
    has_pdl: bool
    stream: int
    """The caller's stream, or 0 for one to each lane."""


@dataclass
class _Staged:
    """A binding's tensors in pinned memory."""

    inputs: list[tuple[Region, Stage]]
    outputs: list[Stage]
    streams_inputs: bool
    """Large inputs go to the device piece by piece, ahead of the graph."""
    graph: Handle | None = None


@dataclass
class _Binding:
    """A plan at one set of sizes, with every address worked out."""

    frame: Frame
    launches: list[KernelLaunch]
    steps: list[int]
    has_run: bool = False
    staged: _Staged | None = None


class Lane:
    """Building a graph and pinning memory pay off only later, so a new shape does neither."""

    def __init__(self, driver: Driver, allocator: Allocator, loaded: Loaded) -> None:
        self._driver, self._allocator, self._loaded = driver, allocator, loaded
        self._own_stream = driver.create_stream()
        self._stream = driver.foreign_stream(loaded.stream) if loaded.stream else self._own_stream
        self._placer = Placer(loaded.plan)
        self._bindings: OrderedDict[Key, _Binding] = OrderedDict()
        self._arena, self._arena_bytes = 0, 0
        self._pinned: Array = np.empty(0, np.uint8)
        self._unpinned_calls = 0
        # Kernels write these across the bus, and only on a fault: a good call copies nothing.
        sites = loaded.plan.faults
        self._faults = Faults(sites, driver.allocate_pinned(Faults.bytes_for(sites)))

    def run(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], request: Request | None = None
    ) -> list[Any]:
        targets, stream = None, self._stream
        if request is None:
            binding = self._binding(sizes)
        else:
            targets, places = self._placer.place(feeds, sizes, request, self._bindings)
            binding = self._binding(sizes, places)
            stream = self._driver.foreign_stream(request.stream) if request.stream else stream
            self._driver.follow_default(stream)
        if watch := RUN_HOOKS.get():
            watch.check()
        staged, timings = None, watch.timings if watch else None
        if timings is None and (binding.staged or self._should_stage(binding)):
            staged = binding.staged or self._stage(binding)
        self._faults.clear()
        try:
            for region in binding.frame.copied_inputs:
                self._copy_within(region, feeds[region.tensor.name], stream, inwards=True)
            if staged is None:
                outputs = self._run_unpinned(binding, feeds, targets, stream, timings)
            else:
                self._run_staged(binding, staged, feeds, stream)
            binding.has_run = True
            for region in binding.frame.copied_outputs:
                if targets and isinstance(target := targets[region.position], DeviceArray):
                    self._copy_within(region, target, stream, inwards=False)
        finally:
            self._driver.synchronize(stream)
        self._faults.check()
        if staged is None:
            return outputs
        if targets is None:
            return [stage.take() for stage in staged.outputs]
        for region, stage in zip(binding.frame.outputs, staged.outputs, strict=True):
            stage.take(cast("Array", targets[region.position]))
        return targets

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        binding = self._binding(sizes)
        staged = binding.staged or self._stage(binding)
        if staged.graph is None:
            # One run, for what the driver and the copying threads leave until first use.
            # Its inputs are zeros, which may be faulty indices.
            blanks = {x.tensor.name: np.zeros_like(stage.view) for x, stage in staged.inputs}
            binding.has_run = True
            with contextlib.suppress(InvalidArgument):
                self.run(blanks, sizes)

    def shrink(self) -> None:
        self._free_arena()
        self._free_pinned()

    def close(self) -> None:
        self.shrink()
        self._driver.free_pinned(self._faults.memory)
        self._driver.destroy_stream(self._own_stream)

    # Running

    def _run_unpinned(
        self,
        binding: _Binding,
        feeds: Mapping[str, Array],
        outputs: list[Any] | None,
        stream: Handle,
        timings: list[Timing] | None,
    ) -> list[Any]:
        driver, frame = self._driver, binding.frame
        self._unpinned_calls += 1
        # The driver has read pageable memory by the time that a copy from it returns.
        for region in frame.inputs:
            if (feed := np.ascontiguousarray(feeds[region.tensor.name])).size:
                driver.copy_in(self._arena + region.start, feed, stream)
        if timings is None:
            driver.enqueue(binding.launches, stream)
        else:
            timings += self._launch_timed(binding, stream)
        if outputs is None:
            outputs = [np.empty(x.shape, x.tensor.dtype.numpy) for x in frame.outputs]
        for region in frame.outputs:
            if (output := outputs[region.position]).size:
                driver.copy_out(output, self._arena + region.start, stream)
        return outputs

    def _run_staged(
        self, binding: _Binding, staged: _Staged, feeds: Mapping[str, Array], stream: Handle
    ) -> None:
        for region, stage in staged.inputs:
            for start, stop in stage.put(feeds[region.tensor.name]):
                if staged.streams_inputs:
                    self._driver.enqueue(
                        self._copy_in(region.start + start, region.start + stop), stream
                    )
        if staged.graph is None and binding.has_run:
            staged.graph = self._driver.build_graph(self._commands(binding, staged), stream)
        if staged.graph is None:
            self._driver.enqueue(self._commands(binding, staged), stream)
        else:
            self._driver.replay(staged.graph, stream)

    def _commands(self, binding: _Binding, staged: _Staged) -> list[Command]:
        frame, commands = binding.frame, list[Command](binding.launches)
        if frame.inputs and not staged.streams_inputs:
            commands[:0] = self._copy_in(0, frame.inputs[-1].stop)
        if frame.outputs and (start := frame.outputs[0].start) < (stop := frame.outputs[-1].stop):
            host = self._pinned.ctypes.data
            commands.append(Copy(host + start, self._arena + start, stop - start))
        return commands

    def _launch_timed(self, binding: _Binding, stream: Handle) -> list[Timing]:
        start = time.perf_counter()
        seconds = self._driver.time_each([x._replace(pdl=False) for x in binding.launches], stream)
        starts = itertools.accumulate(seconds, initial=start)
        steps = (self._loaded.plan.steps[number] for number in binding.steps)
        return [Timing(x.kind, x.nodes, *t) for x, *t in zip(steps, starts, seconds, strict=False)]

    def _copy_in(self, start: int, stop: int) -> list[Copy]:
        host = self._pinned.ctypes.data
        return [Copy(self._arena + start, host + start, stop - start)] if start < stop else []

    def _copy_within(
        self, region: Region, array: DeviceArray, stream: Handle, *, inwards: bool
    ) -> None:
        ours, theirs = self._arena + region.start, array.address
        if size := region.stop - region.start:
            destination, source = (ours, theirs) if inwards else (theirs, ours)
            self._driver.enqueue([Copy(destination, source, size)], stream)

    # Binding

    def _binding(self, sizes: Mapping[str, int], places: Places = ()) -> _Binding:
        key = tuple(sizes.values()), places
        if (binding := self._bindings.get(key)) is not None:
            self._bindings.move_to_end(key)
            return binding
        binding = self._bind(sizes, places)
        self._forget_bindings(keep=_MOST_BINDINGS - 1)
        self._bindings[key] = binding
        return binding

    def _bind(self, sizes: Mapping[str, int], places: Places) -> _Binding:
        loaded, frame = self._loaded, Frame.of(self._loaded.plan, sizes, places)
        if (need := frame.device_bytes) > (outgrown := self._arena_bytes):
            self._free_arena()
            self._arena, self._arena_bytes = self._allocator.allocate_arena(need, outgrown)
        addresses: dict[Space, Sequence[int]] = {
            **frame.addresses(self._arena),
            Space.WEIGHT: loaded.weights,
            Space.ERROR_FLAG: fault_addresses(self._faults.memory.ctypes.data),
        }
        launches, steps = [], list[int]()
        for call in loaded.plan.calls(sizes):
            pointers = [addresses[buffer.space][buffer.number] for buffer in call.buffers]
            function, pdl = loaded.functions[call.kernel], loaded.has_pdl and bool(steps)
            launches.append(KernelLaunch(function, call.blocks, pointers + call.sizes, pdl))
            steps.append(call.step)
        return _Binding(frame, launches, steps)

    def _should_stage(self, binding: _Binding) -> bool:
        fits = binding.frame.host_bytes <= self._pinned.size
        return fits or binding.has_run or self._unpinned_calls >= _UNPINNED_CALLS

    def _stage(self, binding: _Binding) -> _Staged:
        frame = binding.frame
        if (need := frame.host_bytes) > (outgrown := self._pinned.size):
            self._free_pinned()
            self._pinned = self._driver.allocate_pinned(self._allocator.grown(need, outgrown))
        binding.staged = _Staged(
            inputs=[(x, Stage(x.view(self._pinned), is_input=True)) for x in frame.inputs],
            outputs=[Stage(x.view(self._pinned), is_input=False) for x in frame.outputs],
            streams_inputs=any(x.stop - x.start >= 2 * staging.PIECE_BYTES for x in frame.inputs),
        )
        return binding.staged

    # Freeing. Whatever points into the memory goes with it.

    def _free_arena(self) -> None:
        self._forget_bindings(keep=0)
        old, self._arena, self._arena_bytes = self._arena, 0, 0
        if old:
            self._allocator.free(old)

    def _free_pinned(self) -> None:
        for binding in self._bindings.values():
            self._unstage(binding)
        old, self._pinned, self._unpinned_calls = self._pinned, np.empty(0, np.uint8), 0
        if old.size:
            self._driver.free_pinned(old)

    def _forget_bindings(self, keep: int) -> None:
        while len(self._bindings) > keep:
            self._unstage(self._bindings.popitem(last=False)[1])

    def _unstage(self, binding: _Binding) -> None:
        staged, binding.staged = binding.staged, None
        if staged is not None and staged.graph is not None:
            self._driver.destroy_graph(staged.graph)
