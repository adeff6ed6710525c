"""Waiting for other ranks, which may never come."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

_EAGER_SECONDS = 0.005
_LONGEST_NAP = 0.002
_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def poll(is_done: Callable[[], bool], seconds: float, *, naps: bool = True) -> bool:
    """Whether it was done in time. Naps add at most a fiftieth to the wait."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if naps and waited > _EAGER_SECONDS:
            time.sleep(min(waited / 50, _LONGEST_NAP))
        else:
            _give_way()
    return True
