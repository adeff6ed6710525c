"""A lock that a forked child never finds held."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Calling it gives this process's own `RLock`, since a lock's holder does not survive fork."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())
