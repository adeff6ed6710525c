"""What one call at a time needs: an arena, error flags and sequences that point into them."""

from __future__ import annotations

import mmap
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from preheat import dims
from preheat.dtypes import Array
from preheat.plan import Kernel, Plan, Space, error_at
from preheat.runtime.buffers import Layout, Request, overlapping
from preheat.runtime.cpu.pool import Pool, RunLeg
from preheat.runtime.cpu.sequence import LEG_CYCLES, Memory, Sequence
from preheat.runtime.hooks import RUN_HOOKS, RunHooks, Timing
from preheat.runtime.memory import CACHE_LINE, aligned_empty, lay_out
from preheat.runtime.ranks import Transport

_MOST_BINDINGS = 128


@dataclass(frozen=True)
class Loaded:
    """The part of a program that its lanes share."""

    plan: Plan
    functions: Mapping[Kernel, int]
    weights: list[int]
    pool: Pool


class _Binding(NamedTuple):
    sequence: Sequence
    outputs: list[Layout]
    arena_bytes: int


class Lane:
    def __init__(self, loaded: Loaded) -> None:
        plan = loaded.plan
        self._loaded, self._pool = loaded, loaded.pool
        self._input_names = [tensor.name for tensor in plan.inputs]
        self._pack_pointers = struct.Struct(f"{len(plan.inputs) + len(plan.outputs)}P").pack
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._arena = aligned_empty([0], np.uint8)
        self._faults = np.zeros(len(plan.faults), np.int32)
        self._no_faults = self._faults.tobytes()
        scratch = max((kernel.scratch_bytes for kernel in loaded.functions), default=0)
        self._thread_stride = scratch + -scratch % CACHE_LINE

    def run(
        self, feeds: Mapping[str, Array], sizes: Mapping[str, int], request: Request | None
    ) -> list[Any]:
        if watch := RUN_HOOKS.get():
            binding, run = self._watched(sizes, watch)
        else:
            key = tuple(sizes.values())
            binding, run = self._bindings.get(key) or self._remember(key, sizes), self._pool.run
        inputs = []
        for name in self._input_names:
            flags = (feed := feeds[name]).flags
            inputs.append(feed if flags.c_contiguous and flags.aligned else feed.copy())
        if request is None:
            outputs = [np.empty(shape, dtype) for shape, dtype in binding.outputs]
            return self._execute(binding.sequence, inputs, outputs, run)
        targets: list[Any] = [request.allocate(*each) for each in enumerate(binding.outputs)]
        outputs = _writable(self._loaded.plan, targets, binding.outputs, inputs)
        self._execute(binding.sequence, inputs, outputs, run)
        for target, output in zip(targets, outputs, strict=True):
            if target is not None and target is not output:
                np.copyto(target, output)
        return targets

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        key = tuple(sizes.values())
        binding = self._bindings.get(key) or self._remember(key, sizes)
        self._arena[: binding.arena_bytes : mmap.PAGESIZE] = 0
        if binding.sequence.needs_workers:
            self._pool.start()

    def fix(
        self, sizes: Mapping[str, int], arrays: list[Array], transport: Transport | None
    ) -> Callable[[], object]:
        """A call on these inputs and outputs. The lane must then be used for nothing else."""
        sequence = self._bind(sizes, LEG_CYCLES).sequence
        run = self._exchanging(sequence, transport) if transport else self._pool.run
        return partial(self._execute, sequence, arrays, [], run)

    def _exchanging(self, sequence: Sequence, transport: Transport) -> RunLeg:
        def run(address: int, objects: bytes, leg: int) -> None:
            if message := sequence.messages.get(leg):
                for command in transport.commands(message):
                    command()
            self._pool.run(address, objects, leg)

        return run

    def _watched(self, sizes: Mapping[str, int], watch: RunHooks) -> tuple[_Binding, RunLeg]:
        def run(sequence: int, objects: bytes, leg: int) -> None:
            watch.check()
            start = time.perf_counter()
            self._pool.run(sequence, objects, leg)
            if watch.timings is not None and (call := next(calls, None)):
                seconds, step = time.perf_counter() - start, self._loaded.plan.steps[call.step]
                watch.timings.append(Timing(step.kind, step.nodes, start, seconds))

        if watch.timings is None:
            key = tuple(sizes.values())
            return self._bindings.get(key) or self._remember(key, sizes), run
        calls = self._loaded.plan.calls(sizes)
        return self._bind(sizes, leg_cycles=0), run

    def _execute(
        self, sequence: Sequence, inputs: list[Array], outputs: list[Array], run: RunLeg
    ) -> list[Array]:
        objects = self._pack_pointers(*map(id, inputs + outputs))
        if sequence.needs_workers:
            self._pool.start()
        if can_fault := self._faults.size:
            self._faults.fill(0)
        for leg in sequence.legs:
            run(sequence.address, objects, leg)
        if can_fault and self._faults.tobytes() != self._no_faults:
            raise error_at(self._loaded.plan.faults[self._faults.argmax()])
        return outputs

    def _remember(self, key: tuple[int, ...], sizes: Mapping[str, int]) -> _Binding:
        binding = self._bind(sizes, LEG_CYCLES)
        if len(self._bindings) >= _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        self._bindings[key] = binding
        return binding

    def _bind(self, sizes: Mapping[str, int], leg_cycles: int) -> _Binding:
        plan, pool = self._loaded.plan, self._pool
        needs = [pool.threads * self._thread_stride, *plan.slot_bytes(sizes)]
        *offsets, total = lay_out(needs, CACHE_LINE)
        base = self._reserve(total)
        thread_scratch, *slots = (base + offset for offset in offsets)
        first_fault = self._faults.ctypes.data
        faults = range(first_fault, first_fault + self._faults.nbytes, self._faults.itemsize)
        memory = Memory(
            {
                Space.WEIGHT: self._loaded.weights,
                Space.SCRATCH: slots,
                Space.ERROR_FLAG: list(faults),
            },
            {Space.INPUT: 0, Space.OUTPUT: len(plan.inputs)},
            thread_scratch,
            self._thread_stride,
        )
        outputs = [
            (tuple(dims.evaluate(n, sizes) for n in tensor.shape), tensor.dtype.numpy)
            for tensor in plan.outputs
        ]
        sequence = Sequence(plan.calls(sizes), self._loaded.functions, memory, pool, leg_cycles)
        return _Binding(sequence, outputs, total)

    def _reserve(self, size: int) -> int:
        """Growing moves the arena, and so ends every binding. Headroom makes that rare."""
        if size > self._arena.size:
            self._bindings.clear()
            self._arena = aligned_empty([max(size, self._arena.size * 5 // 4)], np.uint8)
        return self._arena.ctypes.data


def _writable(
    plan: Plan, targets: list[Any], layouts: list[Layout], inputs: list[Array]
) -> list[Array]:
    """Where the kernels put each output: in its target, if that is safe."""
    shared = overlapping(list(map(_span, inputs)), list(map(_span, targets)), plan.in_place)
    return [
        x if x is not None and x.flags.aligned and position not in shared else np.empty(*layout)
        for position, (x, layout) in enumerate(zip(targets, layouts, strict=True))
    ]


def _span(array: Array | None) -> range:
    return range(0) if array is None else range(start := array.ctypes.data, start + array.nbytes)
