"""A lock that a forked child never finds held."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Call it for this process's own lock. The thread that held a parent's is not in the child."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())
