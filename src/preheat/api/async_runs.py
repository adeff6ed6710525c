"""The threads that `run_async` uses."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

Callback: TypeAlias = Callable[[list[Any], Any, str], object]
"""Takes the outputs, the caller's data, and a message that is empty unless the call failed."""

_THREADS = 4
"""One call already uses every core, or the whole GPU. A few more hide the gaps between calls."""


def submit(run: Callable[[], list[Any]], callback: Callback, user_data: object) -> None:
    def work() -> None:
        try:
            outputs, message = run(), ""
        except Exception as error:  # noqa: BLE001 - the callback is where errors go
            outputs, message = [], str(error) or type(error).__name__
        try:
            callback(outputs, user_data, message)
        except Exception:  # noqa: BLE001 - a future that nobody reads would swallow it
            sys.excepthook(*sys.exc_info())

    _pool(os.getpid()).submit(work)


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS, "preheat-run")
