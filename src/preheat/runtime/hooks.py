"""Stopping and timing a call from outside, however many plans and host steps it is made of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple


class Timing(NamedTuple):
    kind: str
    nodes: Sequence[tuple[str, str]]
    """The operator type and name of each ONNX node that was computed."""
    start: float
    """A reading of `time.perf_counter`."""
    seconds: float


class RunHooks(NamedTuple):
    check: Callable[[], None]
    """Raises if the call is to stop. Whatever may run for long calls it now and then."""
    timings: list[Timing] | None = None
    """If there is a list, each step runs on its own and adds itself to it."""

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        token = RUN_HOOKS.set(self)
        try:
            yield
        finally:
            RUN_HOOKS.reset(token)


RUN_HOOKS: ContextVar[RunHooks | None] = ContextVar("run hooks", default=None)
"""Set for the length of a call that has run options or is profiled."""
