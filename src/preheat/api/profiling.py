"""A session's profile, as a Chrome trace with ONNX Runtime's names and fields."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from preheat.errors import Fail
from preheat.runtime.hooks import RunHooks, Timing

_MOST_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.start_ns, self._start = time.time_ns(), time.perf_counter()
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self.name = f"{os.fspath(prefix)}_{stamp}.json"
        self._path, self._process = Path(self.name).absolute(), os.getpid()
        self._events: list[dict[str, Any]] = []
        if not self._path.parent.is_dir():
            raise Fail(f"Cannot write the profile {self.name}: its folder does not exist.")

    def add_span(self, name: str, start: float) -> None:
        """From `start` until now."""
        self._add("Session", name, start, time.perf_counter() - start, {})

    def _add_steps(self, timings: Iterable[Timing], provider: str) -> None:
        """A kernel computes several nodes. It is named for the first, and lists them all."""
        for kind, nodes, start, seconds in timings:
            details = {
                "op_name": "+".join(dict.fromkeys(op_type for op_type, _ in nodes)) or kind,
                "provider": provider,
                "kernel": kind,
                "nodes": [name for _, name in nodes],
            }
            name = f"{nodes[0][1] if nodes else kind}_kernel_time"
            self._add("Node", name, start, seconds, details)

    @contextlib.contextmanager
    def recording(self, provider: str, check: Callable[[], None]) -> Iterator[None]:
        """Times each kernel of the calls that are made meanwhile. `check` is as in `RunHooks`."""
        timings, start = list[Timing](), time.perf_counter()
        try:
            with RunHooks(check, timings).on():
                yield
        finally:
            self._add_steps(timings, provider)
            self.add_span("model_run", start)

    def write(self) -> None:
        if os.getpid() != self._process:
            return  # A forked child would overwrite its parent's.
        lines = ",\n".join(map(json.dumps, list(self._events)))
        try:
            self._path.write_text(f"[\n{lines}\n]\n", "utf-8")
        except OSError as error:
            raise Fail(f"Cannot write the profile {self.name}: {error.strerror}.") from None

    def _add(self, category: str, name: str, start: float, seconds: float, details: object) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append(
                {
                    "cat": category,
                    "pid": self._process,
                    "tid": threading.get_native_id(),
                    "dur": round(seconds * 1e6, 3),
                    "ts": round((start - self._start) * 1e6, 3),
                    "ph": "X",
                    "name": name,
                    "args": details,
                }
            )
