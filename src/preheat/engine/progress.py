"""Shows on a terminal that a compilation is under way, once it has taken a second."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator

_TICK_SECONDS = 1.0


@contextlib.contextmanager
def compile_progress() -> Iterator[None]:
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=[done], daemon=True)
    # There may be no open standard error, and the system may refuse a thread.
    with contextlib.suppress(AttributeError, ValueError, RuntimeError):
        if sys.stderr.isatty():
            ticker.start()
    try:
        yield
    finally:
        done.set()
        if ticker.is_alive():
            ticker.join()


def _tick(done: threading.Event) -> None:
    text = ""
    for ticks in itertools.count(1):
        if done.wait(_TICK_SECONDS):
            break
        _show(text := f"preheat is compiling: {ticks * _TICK_SECONDS:.0f} s")
    _show(" " * len(text))


def _show(text: str) -> None:
    """The cursor goes back to where it was, so a line that the program has begun stays whole."""
    with contextlib.suppress(OSError, ValueError):
        print(text + "\b" * len(text), end="", file=sys.stderr, flush=True)
