"""Turning a lowered model into something that runs on one kind of device."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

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
    """Runs the optimised graph through the NumPy oracle."""

    def compile(self, lowered: Lowered) -> Variant:
        from preheat.compiler import pipeline
        from preheat.compiler.ir import oracle

        optimized = pipeline.optimize(lowered)
        graph = optimized.graph

        def run(feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Array]:
            # The oracle may return views of feeds and weights, but outputs belong to the caller.
            return [np.array(output, order="C") for output in oracle.run(graph, feeds, sizes)]

        return Variant(optimized.signature, run)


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
