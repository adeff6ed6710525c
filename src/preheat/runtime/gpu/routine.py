"""A routine on a GPU: one copy in, every plan's kernels and one copy out, as a single graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.plan import CollectiveKernel, Space
from preheat.runtime import buffers
from preheat.runtime.buffers import DeviceArray
from preheat.runtime.gpu.commands import Command, Copy, KernelLaunch
from preheat.runtime.gpu.driver import Handle, resources_of
from preheat.runtime.gpu.faults import FAULT_BYTES, Faults, fault_addresses
from preheat.runtime.gpu.frame import lay_out
from preheat.runtime.ranks import Message
from preheat.runtime.routine import Invocation


class GpuRoutine:
    """Its arena holds the host's inputs, the error flags, the host's outputs, and then scratch.

    Pinned memory mirrors all but the last. The first run launches the kernels one by one, since
    many routines have no second.
    """

    def __init__(self, invocations: Sequence[Invocation], ordinal: int) -> None:
        self._driver = driver = buffers.gpu(ordinal).driver
        self._invocations = invocations  # They keep the code and the buffers alive.
        self._resources = resources_of(self, self._driver)

        written: dict[int, Any] = {
            id(x): x for each in invocations for x in each.outputs if _on_host(x)
        }
        used = {id(x): x for each in invocations for x in each.buffers if _on_host(x)}
        reads, writes = [x for key, x in used.items() if key not in written], [*written.values()]
        plans = [each.program.loaded.plan for each in invocations]
        sites = [site for plan in plans for site in plan.faults]
        needs = *(x.nbytes for x in reads), Faults.bytes_for(sites), *(x.nbytes for x in writes)
        *starts, scratch = lay_out(needs)
        faults = starts.pop(len(reads))
        faults_end = faults + Faults.bytes_for(sites)
        pairs = zip(plans, invocations, strict=True)
        slots = [lay_out(plan.slot_bytes(each.sizes)) for plan, each in pairs]
        # Each plan has scratch of its own, because its first kernel may start early.
        *bases, total = (scratch + at for at in lay_out(offsets[-1] for offsets in slots))

        driver.activate()
        program = invocations[0].program
        arena = program.allocator.allocate(total)
        self._resources.callback(program.allocator.free, arena)
        if program.loaded.stream:
            self._stream = driver.foreign_stream(program.loaded.stream)
        else:
            self._stream = driver.create_stream()
            self._resources.callback(driver.destroy_stream, self._stream)
        pinned = driver.allocate_pinned(scratch)
        self._resources.callback(driver.free_pinned, pinned)
        pinned.fill(0)
        places = dict(zip(map(id, reads + writes), starts, strict=True))
        self._reads, self._writes = (
            [(x, np.ndarray(x.shape, x.dtype, pinned, places[id(x)])) for x in arrays]
            for arrays in (reads, writes)
        )
        self._faults, host = Faults(sites, pinned[faults:faults_end]), pinned.ctypes.data
        copy_out = Copy(host + faults, arena + faults, scratch - faults)

        self._commands: list[Command] = [Copy(arena, host, faults_end)]
        self._follows_kernel = False
        for each, base, offsets in zip(invocations, bases, slots, strict=True):
            own = [arena + places[id(x)] if _on_host(x) else x.address for x in each.buffers]
            self._add_launches(each, own, [arena + base + at for at in offsets], arena + faults)
            faults += FAULT_BYTES * len(each.program.loaded.plan.faults)
        self._commands.append(copy_out)
        transports = [each.transport for each in invocations if each.transport]
        self._wait = transports[0].wait if transports else driver.synchronize
        self._graph: Handle | None = None
        self._has_run = False

    def run(self) -> None:
        driver, stream = self._driver, self._stream
        for array, mirror in self._reads:
            mirror[...] = array
        self._faults.clear()
        driver.activate()
        if self._graph is None and self._has_run:
            self._graph = driver.build_graph(self._commands, stream)
            self._resources.callback(driver.destroy_graph, self._graph)
        try:
            if self._graph is None:
                self._has_run = True
                driver.enqueue(self._commands, stream)
            else:
                driver.replay(self._graph, stream)
        finally:
            self._wait(stream)
        self._faults.check()
        for array, mirror in self._writes:
            array[...] = mirror

    def _add_launches(
        self, invocation: Invocation, own: list[int], slots: list[int], first_fault: int
    ) -> None:
        loaded = invocation.program.loaded
        addresses: dict[Space, Sequence[int]] = {
            Space.INPUT: own,
            Space.OUTPUT: own[len(loaded.plan.inputs) :],
            Space.WEIGHT: loaded.weights,
            Space.SCRATCH: slots,
            Space.ERROR_FLAG: fault_addresses(first_fault),
        }
        if loaded.plan.in_place:
            self._follows_kernel = False  # A cache and its length are read without a wait.
        for call in loaded.plan.calls(invocation.sizes):
            arguments = [addresses[x.space][x.number] for x in call.buffers] + call.sizes
            early = loaded.has_pdl and self._follows_kernel
            self._follows_kernel = not isinstance(call.kernel, CollectiveKernel)
            if self._follows_kernel:
                function = loaded.functions[call.kernel]
                self._commands.append(KernelLaunch(function, call.blocks, arguments, early))
            else:
                assert invocation.transport
                self._commands += invocation.transport.commands(Message.of(call, arguments))


def _on_host(buffer: Array | DeviceArray) -> bool:
    return not isinstance(buffer, DeviceArray)
