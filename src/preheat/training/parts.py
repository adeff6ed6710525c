"""A part of a trace that preheat runs: its plans, and how tensors reach them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from preheat import dims
from preheat.cache import digest, encode, own_digest, recall
from preheat.compiler.frontend import aten
from preheat.dtypes import Array
from preheat.options import Effort, TuningOptions
from preheat.plan import Compiled, Plan, TensorType
from preheat.runtime.work import POINTER_ALIGNMENT
from preheat.training import devices
from preheat.training.arrays import TORCH_TYPES, to_array
from preheat.training.settings import Settings, compiling

_MOST_LISTED = 4


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    span: int


class LoadedPart:
    """Dynamo's guards leave it one plan, unless its tensors outgrow 32-bit offsets."""

    def __init__(self, part: aten.Part, settings: Settings) -> None:
        self.part, self._settings = part, settings
        tuning = TuningOptions(Effort.SEARCH if settings.tune else Effort.STORED)
        self._device = devices.open_device(part.device, tuning)
        self._backend = self._device.backend
        self._key = digest(own_digest(), self._backend.identity, encode(part.trace))
        self.variants: list[tuple[Plan, devices.Loaded]] = []

    def is_ready(self, sizes: Mapping[str, int]) -> bool:
        """Whether it can run without a search, which needs its real inputs."""
        return self._loaded(sizes) is not None or not self._backend.needs_example

    def at(self, sizes: Mapping[str, int]) -> Callable[[list[Any]], None]:
        """What reads its inputs from the values of the whole trace, and puts its results there."""
        if self.is_ready(sizes):
            return self._bind(sizes, None)
        bound: list[Callable[[list[Any]], None]] = []

        def search_first(values: list[Any]) -> None:
            if not bound:
                with compiling():
                    bound.append(self._bind(sizes, [values[n] for n in self.part.reads]))
            bound[0](values)

        return search_first

    def _bind(
        self, sizes: Mapping[str, int], example: Sequence[torch.Tensor] | None
    ) -> Callable[[list[Any]], None]:
        plan, loaded = self._loaded(sizes) or self._compile(sizes, example)
        part, run, device = self.part, loaded(sizes), torch.device(self.part.device)
        layout = functools.cache(functools.partial(_layout, sizes=sizes))
        used = [int(tensor.name) for tensor in plan.inputs]
        reads = [(part.reads[n], layout(part.trace.tensor(n))) for n in used]
        writes = [layout(part.trace.tensor(x.number)) for x in part.trace.outputs]

        def step(values: list[Any]) -> None:
            inputs = [_as_expected(values[number], expected) for number, expected in reads]
            outputs = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for shape, strides, dtype, _ in writes
            ]
            run([x.data_ptr() for x in inputs], [x.data_ptr() for x in outputs])
            for number, output in zip(part.results, outputs, strict=True):
                values[number] = output

        return step

    def _loaded(self, sizes: Mapping[str, int]) -> tuple[Plan, devices.Loaded] | None:
        def serves(plan: Plan) -> bool:
            return all(guard.holds(sizes) for guard in plan.signature.guards)

        if found := next((x for x in self.variants if serves(x[0])), None):
            return found
        stored = (x for x in self._stored() if serves(x.plan) and self._backend.is_current(x.plan))
        return next(map(self._admit, stored), None)

    def _stored(self) -> Sequence[Compiled]:
        return recall(self._backend.store, "plans", self._key) or ()

    def _compile(
        self, sizes: Mapping[str, int], example: Sequence[torch.Tensor] | None
    ) -> tuple[Plan, devices.Loaded]:
        trace, store = self.part.trace, self._backend.store
        self._settings.inform(
            f"Compiling {len(trace.operations)} operators for {self.part.device}."
        )
        feeds = None if example is None else self._feeds(sizes, example)
        plan, binaries = self._backend.build(aten.lower(trace, sizes), feeds)
        compiled = Compiled(replace(plan, weights=tuple(plan.weights)), binaries)
        others = [x for x in self._stored() if x.plan.signature.guards != plan.signature.guards]
        store.put("plans", self._key, encode([compiled, *others][:_MOST_LISTED]))
        store.trim_if_due()
        return self._admit(compiled)

    def _admit(self, compiled: Compiled) -> tuple[Plan, devices.Loaded]:
        self.variants.append((compiled.plan, self._device.load(compiled)))
        return self.variants[-1]

    def _feeds(self, sizes: Mapping[str, int], example: Sequence[torch.Tensor]) -> dict[str, Array]:
        feeds = {aten.SIZES: np.array([*sizes.values()], np.int64)}
        for position, tensor in enumerate(example):
            layout = _layout(self.part.trace.tensor(position), sizes)
            memory = _as_expected(tensor, layout).as_strided([layout.span], [1])
            feeds[str(position)] = to_array(memory)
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
