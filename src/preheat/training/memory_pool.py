"""A CUDA memory pool for a step's small tensors, which keeps their addresses from step to step.

PyTorch's caching allocator packs all small tensors together. So each one that a loop keeps, such as
a loss, would shift most of ours, and every node of a CUDA graph that uses one would need an update.
Large tensors lie apart from small ones already, and go on sharing memory with the rest of a script.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Made = TypeVar("Made")

MOST_BYTES = 1 << 20
"""The largest tensor that the caching allocator counts as small."""
_LOCK = threading.Lock()
"""PyTorch lets one thread at a time allocate from a pool."""


def allocate(device: torch.device, make: Callable[[], Made]) -> Made:
    """Calls `make`, whose new tensors come from the pool if they can."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        # To make room for a pool, PyTorch does not free its cache. For the second try it does.
        with _LOCK, contextlib.suppress(torch.OutOfMemoryError):
            if (pool := _pool(device)) is not None:
                with torch.cuda.use_mem_pool(pool, device.index):
                    return make()
    return make()


@functools.cache
def _pool(device: torch.device) -> Any:
    """It is never destroyed, since that aborts the process if it happens during a capture."""
    if torch.cuda.get_allocator_backend() != "native":
        return None
    with torch.cuda.device(device):
        return torch.cuda.MemPool(use_on_oom=True)
