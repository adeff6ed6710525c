"""The segments of an ATen graph that preheat runs, and how PyTorch's tensors reach their plans."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from preheat import dims
from preheat.cache import digest, encode, own_digest
from preheat.compiler.frontend import aten
from preheat.compiler.frontend.aten.graph import TensorType
from preheat.compiler.frontend.lowered import Lowered
from preheat.dtypes import Array, DType
from preheat.engine import Compilable, Engine
from preheat.engine.backends import PlanVariant
from preheat.options import Effort, TuningOptions
from preheat.plan import Declaration, Interface, Plan
from preheat.runtime.work import POINTER_ALIGNMENT
from preheat.training import devices, memory_pool
from preheat.training.arrays import TORCH_TYPES, to_array
from preheat.training.settings import Settings, compiling

Run: TypeAlias = Callable[..., list[torch.Tensor]]

_EMPTY_STRIDED = {
    x: getattr(torch._C._dynamo.guards, f"_empty_strided_{x}") for x in ("cpu", "cuda")
}
"""Inductor's allocators, which skip the dispatcher and use the current device."""
_ADDRESS = torch.Tensor.data_ptr


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    span: int

    @property
    def is_small(self) -> bool:
        return bool(self.span * self.dtype.itemsize <= memory_pool.MOST_BYTES)


class _Inputs:
    """A plan has hundreds, so they are checked in one call to Dynamo's guards, which are native."""

    def __init__(self, layouts: Sequence[_Layout]) -> None:
        self._layouts = layouts
        self._guards: Any = None

    def located(self, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
        """The tensors, or copies of those that the plan cannot read, and their addresses."""
        if self._guards is not None and self._guards.check(*tensors):
            addresses = [*map(_ADDRESS, tensors)]
            if all(addresses) and math.gcd(POINTER_ALIGNMENT, *addresses) == POINTER_ALIGNMENT:
                return tensors, addresses
        tensors = [*map(_as_expected, tensors, self._layouts)]
        if self._guards is None:
            self._guards = torch._C._dynamo.guards.TensorGuards(
                *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
        return tensors, [*map(_ADDRESS, tensors)]


class _Outputs:
    """Allocates a plan's outputs: the small ones from the pool, unless they are `returned`."""

    def __init__(self, layouts: Sequence[_Layout], returned: Sequence[bool], device: str) -> None:
        self._device = torch.device(device)
        self._empty = _EMPTY_STRIDED[self._device.type]
        is_pooled = [x.is_small and not y for x, y in zip(layouts, returned, strict=True)]
        order = sorted(range(len(layouts)), key=is_pooled.__getitem__)
        self._pooled = [layouts[n][:3] for n in order if is_pooled[n]]
        self._others = [layouts[n][:3] for n in order if not is_pooled[n]]
        self._positions = sorted(range(len(order)), key=order.__getitem__)

    def allocate(self) -> list[torch.Tensor]:
        made = self._make(self._others)
        if self._pooled:
            made += memory_pool.allocate(self._device, lambda: self._make(self._pooled))
        return [made[n] for n in self._positions]

    def _make(self, layouts: Sequence[tuple[Any, ...]]) -> list[torch.Tensor]:
        return [*itertools.starmap(self._empty, layouts)]


class _CompilableSegment(Compilable):
    """Its inputs are flat memory, named by position. One more holds the value of each symbol."""

    def __init__(
        self, segment: aten.AtenSegment, symbols: Sequence[str], settings: Settings
    ) -> None:
        super().__init__()
        self._segment, self._symbols, self._settings = segment, symbols, settings

    @property
    def name(self) -> str:
        return "a graph of a PyTorch module"

    @property
    def key(self) -> str:
        return digest(own_digest(), encode((self._segment.graph, self._symbols)))

    @property
    def interface(self) -> Interface:
        graph = self._segment.graph
        inputs = (Declaration(str(n), graph.tensor(n).dtype, None) for n in range(graph.inputs))
        return Interface((Declaration(aten.SIZES, DType.INT64, None), *inputs), (), ())

    def lower(self, example: Mapping[str, Any] | None, *, may_pin: bool) -> Lowered:
        assert example is not None, "its engine is lazy"
        graph, device = self._segment.graph, self._segment.device
        self._settings.inform(f"Compiling {len(graph.operations)} operators for {device}.")
        return aten.lower(
            graph, dict(zip(self._symbols, example[aten.SIZES].tolist(), strict=True))
        )


class SegmentRunner:
    """Dynamo's guards leave a segment one variant, unless its tensors outgrow 32-bit offsets."""

    def __init__(
        self,
        segment: aten.AtenSegment,
        symbols: Sequence[str],
        settings: Settings,
        returned: Collection[int],
    ) -> None:
        """`returned` has the values of the whole graph whose memory the model's caller gets."""
        self.segment, self._returned = segment, [n in returned for n in segment.results]
        self.plan: Plan
        """The one that it was last bound to."""
        tuning = TuningOptions(Effort.SEARCH if settings.tune else Effort.STORED)
        self._device = devices.open_device(segment.device, tuning)
        self._load = functools.cache(self._device.load)
        model = _CompilableSegment(segment, symbols, settings)
        self._engine = Engine(model, self._device.backend, lazy=True)

    def at(self, sizes: Mapping[str, int]) -> Run:
        """A function from its input tensors to its outputs. A search waits for real inputs."""
        feeds = {x.name: np.empty(0, x.dtype.numpy) for x in self._engine.interface.inputs}
        feeds[aten.SIZES] = np.array([*sizes.values()], np.int64)
        with self._device.current():
            if not self._device.backend.needs_example or self._engine.find(feeds):
                return self._bind(feeds, sizes)
        bound: list[Run] = []

        def search_first(*tensors: torch.Tensor) -> list[torch.Tensor]:
            if not bound:
                with compiling(), self._device.current():
                    bound.append(self._bind(feeds | self._example(tensors, sizes), sizes))
            return bound[0](*tensors)

        return search_first

    def _bind(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> Run:
        variant = self._engine.bind(feeds)[1].variant
        assert isinstance(variant, PlanVariant)
        self.plan, graph = variant.plan, self.segment.graph
        launch, current = self._load(variant)(sizes), self._device.current
        layout = functools.cache(functools.partial(_layout, sizes=sizes))
        numbers = [int(x.name) for x in self.plan.inputs]
        reads = _Inputs([layout(graph.tensor(n)) for n in numbers])
        layouts = [layout(graph.tensor(x.number)) for x in graph.outputs]
        writes = _Outputs(layouts, self._returned, self.segment.device)

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            _alive, addresses = reads.located([tensors[n] for n in numbers])
            with current():
                outputs = writes.allocate()
                launch(addresses, [*map(_ADDRESS, outputs)])
            return outputs

        return run

    def _example(
        self, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> dict[str, Array]:
        feeds = {}
        for n, tensor in enumerate(tensors):
            layout = _layout(self.segment.graph.tensor(n), sizes)
            feeds[str(n)] = to_array(_as_expected(tensor, layout).as_strided([layout.span], [1]))
        return feeds


def _layout(kind: TensorType, sizes: Mapping[str, int]) -> _Layout:
    shape, strides = (tuple(dims.evaluate(n, sizes) for n in x) for x in (kind.shape, kind.strides))
    return _Layout(shape, strides, TORCH_TYPES[kind.dtype], dims.evaluate(kind.span, sizes))


def _as_expected(tensor: torch.Tensor, expected: _Layout) -> torch.Tensor:
    """A gradient may have any strides, and an operator's may differ from those that were traced."""
    shape, strides, dtype, span = expected
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise RuntimeError(
            f"An operator gave {tensor.dtype}{list(tensor.shape)}, where its fake kernel had "
            f"promised {dtype}{list(shape)}."
        )
    # A gradient that autograd knows to be zero has no memory at all.
    is_aligned = (address := tensor.data_ptr()) and address % POINTER_ALIGNMENT == 0
    if is_aligned and tensor.stride() == strides:
        return tensor
    pairs = zip(tensor.stride(), strides, shape, strict=True)
    if is_aligned and all(given == wanted or length == 1 for given, wanted, length in pairs):
        return tensor
    copy = tensor.new_empty(span).as_strided(shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy
