"""Runs plans on PyTorch's tensors, in place, and on a GPU in the order of PyTorch's stream."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from preheat.engine import Backend, CpuBackend, GpuBackend
from preheat.engine.backends import PlanVariant
from preheat.errors import InvalidArgument
from preheat.options import CompileOptions, TuningOptions
from preheat.runtime import buffers
from preheat.runtime.gpu.stream_launcher import StreamLauncher
from preheat.runtime.work import ERROR_FLAG_BYTES
from preheat.training import memory_pool

Run: TypeAlias = Callable[[Sequence[int], Sequence[int]], None]
"""Takes the addresses of a plan's inputs, and of its outputs. The device must be current."""
Loaded: TypeAlias = Callable[[Mapping[str, int]], Run]
"""Takes the sizes."""


class TorchDevice(ABC):
    backend: Backend

    @abstractmethod
    def load(self, variant: PlanVariant) -> Loaded: ...

    def current(self) -> Any:
        """A context in which it is PyTorch's current device."""
        return contextlib.nullcontext()


def open_device(name: str, tuning: TuningOptions) -> TorchDevice:
    device = torch.device(name)
    return TorchCpu(tuning) if device.type == "cpu" else TorchGpu(device, tuning)


class TorchCpu(TorchDevice):
    def __init__(self, tuning: TuningOptions) -> None:
        self.backend = CpuBackend(torch.get_num_threads(), tuning)

    def load(self, variant: PlanVariant) -> Loaded:
        program, names = variant.program, [tensor.name for tensor in variant.plan.inputs]

        def at(sizes: Mapping[str, int]) -> Run:
            layouts = program.bind(sizes).inputs

            def run(inputs: Sequence[int], outputs: Sequence[int]) -> None:
                feeds = dict(zip(names, map(buffers.host_view, inputs, layouts), strict=True))
                request = buffers.Request(lambda n, layout: buffers.host_view(outputs[n], layout))
                try:
                    program.run(feeds, sizes, request)
                except InvalidArgument as error:
                    raise IndexError(str(error)) from None

            return run

        return at


class TorchGpu(TorchDevice):
    """Scratch comes from PyTorch's allocator, which can lend it to others between calls."""

    def __init__(self, device: torch.device, tuning: TuningOptions) -> None:
        self._device = device
        options = CompileOptions(use_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
        with self.current():
            self.backend = GpuBackend(device.index or 0, options, tuning)

    def load(self, variant: PlanVariant) -> Loaded:
        program: Any = variant.program
        launcher, sites = StreamLauncher(program.device.gpu), variant.plan.error_sites
        flags = self._bytes(ERROR_FLAG_BYTES * len(sites)).zero_()
        complaint = f"An index is out of range in {' or '.join(sites)}."

        def at(sizes: Mapping[str, int]) -> Run:
            bound = program.bind(sizes)
            allocate = functools.partial(self._bytes, bound.scratch_bytes)
            if bound.scratch_bytes <= memory_pool.MOST_BYTES:
                allocate = functools.partial(memory_pool.allocate, self._device, allocate)

            def run(inputs: Sequence[int], outputs: Sequence[int]) -> None:
                scratch = allocate()
                stream, is_capturing = self._stream()
                tensors, own = (*inputs, *outputs), (scratch.data_ptr(), flags.data_ptr())
                if is_capturing:
                    launcher.launch(bound.launches(tensors, *own), stream)
                else:
                    launcher.enqueue(bound, tensors + own, stream)
                if sites:
                    # On the device, like PyTorch's own check: waiting would stall every step.
                    torch._assert_async(flags.any().logical_not(), complaint)

            return run

        return at

    def _bytes(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def current(self) -> Any:
        return torch.cuda.device(self._device)

    def _stream(self) -> tuple[int, bool]:
        return torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()
