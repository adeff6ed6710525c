"""Deferred work, such as building kernels and writing to the cache, on one queue of jobs.

A job is an offer, and nothing depends on a thread taking it up: whoever needs its result runs it,
unless it has begun. So jobs outlast a fork, Ctrl-C and a system that refuses threads. The queue
holds them weakly, so dropping a job cancels it.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import gc
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from preheat import machine

T = TypeVar("T")

QUIET_SECONDS = 0.5
"""After this long with no `foreground` work, the first result is taken to be out."""
EXIT_SECONDS = 2.0
"""The longest that an exit or a fork waits for writes."""
_SWITCH_SECONDS = 0.0002
_YOUNG_OBJECTS = 100_000


class Priority(enum.IntEnum):
    """Jobs start in this order, and then in the order that they came."""

    AWAITED = 0
    """A thread is waiting for it, so it may take any core."""
    NEEDED = 1
    """The first result will need it. It leaves one core to the caller."""
    WRITE = 2
    """Like `SPARE`, and it is done before the process exits or forks."""
    SPARE = 3
    """It leaves two cores free. If there are no more, it waits until all is quiet."""
    IDLE = 4
    """It waits until all is quiet, however many cores there are."""
    ON_DEMAND = 5
    """It is not queued."""


class Job(Generic[T]):
    """A call of `work`, which is queued at once. An interrupted job is run again."""

    def __init__(self, work: Callable[[], T], priority: Priority) -> None:
        self._work: Callable[[], T] | None = work
        self._value: T
        self._error: Exception | None = None
        self._runner: int | None = None
        self._priority, self._submitted = priority, time.monotonic()
        if priority is not Priority.ON_DEMAND:
            _QUEUE.add(self)

    @property
    def is_done(self) -> bool:
        return self._work is None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def hurry(self, priority: Priority = Priority.AWAITED) -> None:
        if priority < self._priority and not self.is_done:
            self._priority = priority
            _QUEUE.add(self)

    def wait(self, deadline: float = math.inf) -> None:
        """Runs it here, or waits for the thread that has it, unless that is this one."""
        if self.is_done or self._runner == threading.get_ident():
            return
        try:
            if _QUEUE.claim(self, deadline):
                self._run()
        finally:
            _QUEUE.release(self)

    def result(self) -> T:
        self.wait()
        if self._error:
            raise self._error
        return self._value

    def peek(self) -> T | None:
        """Its result, if it has one yet."""
        return self._value if self.is_done and not self._error else None

    def _run(self) -> None:
        assert self._work is not None
        try:
            self._value = self._work()
        except Exception as error:  # noqa: BLE001 - `result` raises it
            self._error = error
        self._work = None


class _Queue:
    """The jobs, and up to a thread for each core. A thread ends when no job is left."""

    def __init__(self) -> None:
        self.changed, self.is_stopped = threading.Condition(), False
        self.running: set[Job[Any]] = set()
        self.writes: weakref.WeakValueDictionary[int, Job[Any]] = weakref.WeakValueDictionary()
        self.in_foreground, self.foreground_ended = 0, -math.inf
        self.restore_interpreter: Callable[[], None]
        self._lines = [deque[weakref.ref[Job[Any]]]() for _ in Priority]
        self._threads, self._cores = 0, 1

    def add(self, job: Job[Any]) -> None:
        with self.changed:
            self._lines[job._priority].append(weakref.ref(job))
            if job._priority is Priority.WRITE:
                self.writes[id(job)] = job
            self.changed.notify_all()
            if self.is_stopped:
                return
            if not self._threads:
                self._cores = machine.logical_cores()
            wanted = min(self._cores, len(self.running) + sum(map(len, self._lines)))
            if self._threads < wanted:
                with contextlib.suppress(RuntimeError):  # The system may refuse a thread.
                    threading.Thread(target=self._serve, name="preheat", daemon=True).start()
                    self._threads += 1

    def claim(self, job: Job[Any], deadline: float) -> bool:
        """Whether the calling thread is to run the job. If not, it is done or time is up."""
        with self.changed:
            while job._runner is not None and (left := deadline - time.monotonic()) > 0:
                self.changed.wait(min(left, 1))  # On Windows, Ctrl-C does not end a wait.
            if job.is_done or time.monotonic() >= deadline:
                return False
            self._begin(job)
            return True

    def release(self, job: Job[Any]) -> None:
        with self.changed:
            if job._runner == threading.get_ident():
                job._runner = None
                self.running.discard(job)
                self.changed.notify_all()

    def _begin(self, job: Job[Any]) -> None:
        job._runner = threading.get_ident()
        self.running.add(job)

    def _serve(self) -> None:
        while job := self._take():
            try:
                job._run()
            finally:
                self.release(job)
            del job

    def _take(self) -> Job[Any] | None:
        with self.changed:
            while not self.is_stopped and (job := self._first()):
                if (delay := self._delay(job)) <= 0:
                    self._begin(job)
                    self.changed.notify_all()
                    return job
                del job
                self.changed.wait(min(delay, QUIET_SECONDS))
            self._threads -= 1
            return None

    def _first(self) -> Job[Any] | None:
        for line in self._lines:
            while line:
                if (job := line[0]()) and job._runner is None and not job.is_done:
                    return job
                line.popleft()
        return None

    def _delay(self, job: Job[Any]) -> float:
        """The least time before the job may start."""
        spared = min(job._priority, 2)
        has_core = len(self.running) < self._cores - spared
        if self.running and not has_core:
            return math.inf
        if job._priority <= Priority.NEEDED or (has_core and job._priority < Priority.IDLE):
            return 0
        if self.in_foreground:
            return math.inf
        return max(job._submitted, self.foreground_ended) + QUIET_SECONDS - time.monotonic()


_QUEUE = _Queue()


@contextlib.contextmanager
def foreground() -> Iterator[None]:
    """Marks work that a caller is waiting for, which optional jobs make way for."""
    queue = _QUEUE
    with queue.changed:
        if not queue.in_foreground:
            queue.restore_interpreter = _tune_interpreter()
        queue.in_foreground += 1
    try:
        yield
    finally:
        with queue.changed:
            queue.in_foreground -= 1
            queue.foreground_ended = time.monotonic()
            if not queue.in_foreground:
                queue.restore_interpreter()


def _tune_interpreter() -> Callable[[], None]:
    """Suits Python's settings to compiling, and returns a function that puts them back."""
    switch_seconds, (young_objects, *_) = sys.getswitchinterval(), gc.get_threshold()
    # A job takes the GIL dozens of times between its calls of LLVM or of the system, and beside a
    # compiler that is written in Python, it would wait 5 ms for each.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Most of a compiler's objects live until it ends, so frequent collections free little.
    gc.set_threshold(young_objects and max(young_objects, _YOUNG_OBJECTS))

    def restore() -> None:
        sys.setswitchinterval(switch_seconds)
        gc.set_threshold(young_objects)

    return restore


def finish_writes(seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    with _QUEUE.changed:
        jobs = list(_QUEUE.writes.values())
    for job in jobs:
        job.hurry()
    for job in jobs:
        job.wait(deadline)


def stop() -> None:
    """For an exit. From now on, a job is run only by a thread that needs it."""
    _QUEUE.is_stopped = True


def _finish_writes_briefly() -> None:
    """Those that miss their time are not waited for again."""
    finish_writes(EXIT_SECONDS)
    _QUEUE.writes.clear()


@atexit.register
def _before_exit() -> None:
    """No job should be in a native library as that library's globals are destroyed."""
    _finish_writes_briefly()
    stop()
    with _QUEUE.changed:
        _QUEUE.changed.wait_for(lambda: not _QUEUE.running, QUIET_SECONDS)


def _after_fork() -> None:
    """The parent goes on with the queue. The child runs a job only if it comes to need it."""
    global _QUEUE  # noqa: PLW0603 - its lock may be held
    for job in _QUEUE.running:
        job._runner = None
    if _QUEUE.in_foreground:
        _QUEUE.restore_interpreter()
    _QUEUE = _Queue()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_writes_briefly, after_in_child=_after_fork)
# A child of `multiprocessing` skips `atexit`, but runs these. They are refused during an exit.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_finish_writes_briefly)  # type: ignore[attr-defined]
