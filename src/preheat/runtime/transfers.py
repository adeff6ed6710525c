"""Allocates and copies buffers, on whichever device they lie. `None` is the host's ordinal."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from preheat.dtypes import Array
from preheat.runtime.buffers import Buffer, DeviceArray, Layout

if TYPE_CHECKING:
    from preheat.runtime.gpu import Gpu


def empty(layout: Layout, ordinal: int | None) -> Buffer:
    if ordinal is None:
        return np.empty(*layout)
    card = gpu(ordinal)
    return card.empty(layout, card.allocator.allocate_cached)


def to_host(buffer: Buffer, stream: int = 0) -> Array:
    if not isinstance(buffer, DeviceArray):
        return buffer
    copy(array := np.empty(buffer.shape, buffer.dtype), buffer, stream)
    return array


def copy(destination: Buffer, source: Buffer, stream: int = 0) -> None:
    """Between equal layouts, after the work on `stream` and on the default one. It waits."""
    on_gpus = [x.ordinal for x in (destination, source) if isinstance(x, DeviceArray)]
    if not on_gpus:
        np.copyto(to_host(destination), to_host(source))
    elif len(set(on_gpus)) > 1:
        copy(destination, to_host(source), stream)
    else:
        gpu(on_gpus[0]).copy(destination, source, stream)


def gpu(ordinal: int) -> Gpu:
    from preheat.runtime.gpu import open_gpu

    return open_gpu(ordinal)
