"""Timeouts for waits on other ranks, which may never come."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")

_EAGER_SECONDS = 0.005
_LONGEST_NAP = 0.002
_ROUND_SECONDS = 0.1
_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def poll(is_done: Callable[[], bool], seconds: float, *, naps: bool = True) -> bool:
    """Polls until `is_done`, and returns false on a timeout. Sleeps add at most 2% to the wait."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if naps and waited > _EAGER_SECONDS:
            time.sleep(min(waited / 50, _LONGEST_NAP))
        else:
            _give_way()
    return True


def within(seconds: float, work: Callable[[], _T]) -> _T:
    """Runs `work` with a timeout, on a daemon thread: an executor would wait for it at exit."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - the caller's thread raises it
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(min(seconds, threading.TIMEOUT_MAX))


class Watchdog:
    """Ends a blocking call from outside, so that the call itself costs nothing more.

    Args:
        trouble: Asked now and then during a call, for a reason not to wait for the deadline.
        interrupt: Makes the call return.
    """

    def __init__(self, trouble: Callable[[], str | None], interrupt: Callable[[], None]) -> None:
        self.deadline = math.inf
        """On the monotonic clock. It is infinite between calls."""
        self.cause: str | None = None
        self._trouble, self._interrupt = trouble, interrupt
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="preheat-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(10 * _ROUND_SECONDS)

    def _watch(self) -> None:
        while not (self.cause or self._stopped.wait(_ROUND_SECONDS)):
            if time.monotonic() > self.deadline:
                self.cause = "the other ranks did not finish it in time"
            elif self.deadline < math.inf:
                self.cause = self._trouble()
        if self.cause:
            self._interrupt()
