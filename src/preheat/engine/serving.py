"""Calls on the caller's own buffers, which may be on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.engine.backends import Backend
from preheat.engine.engine import Binding, Engine
from preheat.runtime import buffers
from preheat.runtime.buffers import Buffer, DeviceArray, Layout, Request

_MOST_STEERING_ELEMENTS = 64
"""The values of a larger input are never compiled in."""


def serve(
    engine: Engine, backend: Backend, feeds: Mapping[str, Any], request: Request
) -> list[Any]:
    """All outputs: what the request allocated, and as they come those that are not tensors.

    Whatever the kernels cannot reach crosses through the host.
    """
    stream = request.stream or backend.stream

    def fetch(array: DeviceArray) -> Array:
        return buffers.to_host(array, stream if array.ordinal == backend.ordinal else 0)

    deliveries: dict[int, Buffer] = {}

    def allocate(position: int, layout: Layout) -> Buffer | None:
        target = request.allocate(position, layout)
        if isinstance(target, DeviceArray) and target.ordinal != backend.ordinal:
            deliveries[position] = target
            return np.empty(*layout)
        return target

    on_gpu = {name: x for name, x in feeds.items() if isinstance(x, DeviceArray)}
    checked, (variant, sizes) = _bind(engine, feeds, on_gpu, fetch)
    if variant.serve:
        reached = {n: x if x.ordinal == backend.ordinal else fetch(x) for n, x in on_gpu.items()}
        outputs = variant.serve({**checked, **reached}, sizes, Request(allocate, request.stream))
    else:
        outputs = engine.run({**feeds, **{name: fetch(x) for name, x in on_gpu.items()}})
        for position, output in enumerate(outputs):
            is_numeric = isinstance(output, np.ndarray) and not output.dtype.hasobject
            layout = (output.shape, output.dtype) if is_numeric else None
            if layout and (target := request.allocate(position, layout)) is not None:
                deliveries[position] = target
    for position, target in deliveries.items():
        own_stream = stream if buffers.ordinal_of(target) == backend.ordinal else 0
        buffers.copy(target, outputs[position], own_stream)
        outputs[position] = target
    return outputs


def _bind(
    engine: Engine,
    feeds: Mapping[str, Any],
    on_gpu: Mapping[str, DeviceArray],
    fetch: Callable[[DeviceArray], Array],
) -> tuple[Mapping[str, Any], Binding]:
    """The engine is shown blanks for what is on a GPU, except where the values may matter."""
    pinned = engine.pinned
    shown = dict(feeds)
    for name, x in on_gpu.items():
        shown[name] = fetch(x) if name in pinned else _blank(x.shape, x.dtype)
    is_plain = all(type(x) is np.ndarray for x in shown.values())
    if is_plain and (binding := engine.recall(shown)) and engine.pinned is pinned:
        return shown, binding
    for name, x in on_gpu.items():
        if x.size <= _MOST_STEERING_ELEMENTS and name not in pinned:
            shown[name] = fetch(x)
    bound = engine.bind(shown)
    # A new variant may look at more values than it was shown.
    return bound if engine.pinned == pinned else _bind(engine, feeds, on_gpu, fetch)


@functools.lru_cache(1024)
def _blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    # Ones make a full mask and, nearly always, valid indices, for a search to run on.
    return np.broadcast_to(np.ones((), dtype), shape)
