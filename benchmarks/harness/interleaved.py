"""Interleaved timing: each library has a process of its own, and they alternate in rounds."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from benchmarks.harness.openvino import OpenVinoSession
from benchmarks.harness.processes import TIMEOUT, Failure, attempt
from corpus.layout import Array, Feeds

T = TypeVar("T")

_ROUNDS = 6


def open_session(
    library: ModuleType,
    model: Path | bytes,
    threads: int,
    provider: str,
    precision: str = "float32",
) -> Any:
    """A session of preheat or of ONNX Runtime, which is sure to run on `provider`."""
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    settings = {} if precision == "float32" else {"precision": precision}
    session = library.InferenceSession(model, options, [(provider, settings)])
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"it fell back from {provider}")
    return session


class Runner:
    """A session of any of the libraries. It lives in the side's process."""

    def __init__(
        self, library: str, model: Path, threads: int, provider: str, precision: str, cache: str
    ) -> None:
        os.environ["PREHEAT_CACHE_DIR"] = cache
        if library == "openvino":
            create: Callable[[], Any] = partial(OpenVinoSession, model, threads, precision)
        else:
            self.library = importlib.import_module(library)
            if library == "onnxruntime" and provider.startswith("CUDA"):
                self.library.preload_dlls()
            create = partial(open_session, self.library, model, threads, provider, precision)
        started = time.perf_counter()
        self.session = create()
        self._creation_seconds = time.perf_counter() - started
        self._first_call_seconds = 0.0
        self.call: Callable[[], Any]
        """What `time_round` times."""

    def feed(self, feeds: Feeds) -> list[Array]:
        """Makes the first call with these inputs, which later rounds repeat."""
        self.call = partial(self.session.run, None, feeds)
        started = time.perf_counter()
        outputs: list[Array] = self.call()
        self._first_call_seconds = time.perf_counter() - started
        wait_until_quiet()
        return outputs

    def time_round(self, seconds: float) -> list[float]:
        return time_round(self.call, seconds)

    def start_seconds(self) -> float:
        """The time to create the session and make its first call, where compiling may happen."""
        return self._creation_seconds + self._first_call_seconds

    def peak_mib(self) -> float:
        # Not getrusage, whose peak starts at the parent's.
        status = Path("/proc/self/status")
        peak = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
        return int(peak[1]) / 1024 if peak else float("nan")


class SessionProcess:
    """A `Runner` in a fresh process with an empty cache, which ends with `close`."""

    def __init__(
        self,
        library: str,
        model: Path,
        threads: int,
        provider: str = "CPUExecutionProvider",
        precision: str = "float32",
    ) -> None:
        self._library = library
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._cache = tempfile.TemporaryDirectory(prefix="preheat-")
        create = partial(Runner, library, model, threads, provider, precision, self._cache.name)
        self._process = context.Process(target=_serve, args=(create, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def ask(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(TIMEOUT):
                raise TimeoutError(f"{self._library} gave no answer in {TIMEOUT} s")
            answer: T | Failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            answer = Failure(f"the process ended with status {self._process.exitcode}")
        if isinstance(answer, Failure):
            raise RuntimeError(f"{self._library}: {answer.reason}")
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._cache.cleanup()


def time_round(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call that starts within `seconds`, and of one at least."""
    clock = time.perf_counter
    times: list[float] = []
    deadline = clock() + seconds
    while (start := clock()) < deadline or not times:
        call()
        times.append(clock() - start)
    wait_until_quiet()
    return times


def median_seconds(sides: Sequence[SessionProcess], seconds: float) -> list[float]:
    return alternate([partial(side.ask, Runner.time_round) for side in sides], seconds)


def alternate(sides: Sequence[Callable[[float], list[float]]], seconds: float) -> list[float]:
    """Each side's median. It gets `seconds` in short rounds, so that all meet the same noise."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(_ROUNDS):
        for side, samples in zip(sides, times, strict=True):
            samples.extend(side(seconds / _ROUNDS))
    return [statistics.median(samples) for samples in times]


def _serve(create: Callable[[], Runner], pipe: Connection) -> None:
    runner: Any = None
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            # Not before it is asked for, so that it does not compete with the other side.
            runner = runner or attempt(create)
            failed = isinstance(runner, Failure)
            pipe.send(runner if failed else attempt(partial(method, runner, *arguments)))


def wait_until_quiet(interval: float = 0.005) -> None:
    """Wait for this process's threads to stop spinning, or they would slow the other side."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 5:
            return
