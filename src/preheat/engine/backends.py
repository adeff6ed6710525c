"""Turning a lowered model into something that runs on one kind of device."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from preheat.dtypes import Array
from preheat.errors import EPFail
from preheat.options import CompileOptions
from preheat.plan import Signature

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Lowered


@dataclass(eq=False)
class Variant:
    """One compilation of a model, which serves every call that fits its signature."""

    signature: Signature
    run: Callable[[Mapping[str, Array], Mapping[str, int]], list[Array]]
    """From the feeds and the value of each size symbol, to all outputs in the model's order."""
    last_used: int = 0


class Backend(Protocol):
    def compile(self, lowered: Lowered) -> Variant: ...


class CpuBackend:
    """Runs generated code on this processor. With `threads` at 0, it uses every core it may."""

    def __init__(self, threads: int) -> None:
        from preheat.runtime import cpu

        self._target = cpu.host_target()
        self._threads = threads

    def compile(self, lowered: Lowered) -> Variant:
        from preheat.compiler import pipeline
        from preheat.runtime import cpu

        plan = pipeline.plan_for_cpu(lowered, self._target)
        program = cpu.Program(plan, pipeline.build_objects(plan), self._threads)
        return Variant(plan.signature, program.run)


class CudaBackend:
    """Runs generated kernels on one GPU. Creating it raises `EPFail` if that cannot work."""

    def __init__(self, ordinal: int, options: CompileOptions) -> None:
        from preheat.runtime import cuda

        self._device = cuda.open_device(ordinal)
        self._options = options
        if importlib.util.find_spec("triton") is None:
            raise EPFail("Triton is not installed. Install preheat with its `cuda` extra.")

    def compile(self, lowered: Lowered) -> Variant:
        from preheat.compiler import pipeline
        from preheat.runtime import cuda

        plan = pipeline.plan_for_cuda(lowered, self._device.target, self._options)
        program = cuda.Program(self._device, plan, pipeline.build_kernels(plan))
        return Variant(plan.signature, program.run)
