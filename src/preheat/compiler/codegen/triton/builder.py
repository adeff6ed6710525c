"""Builds kernels in worker processes.

They are plain subprocesses: `multiprocessing` breaks in daemons, and in scripts that have no
`__main__` guard.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from preheat.errors import Fail
from preheat.plan import Binary, GpuTarget, Kernel

_WORKER_BYTES = 400 << 20
_KERNELS_WORTH_A_WORKER = 2
"""Starting a worker takes about as long as building this many kernels."""


def build(kernels: Sequence[Kernel], target: GpuTarget) -> dict[Kernel, Binary]:
    pending = deque(sorted(kernels, key=lambda kernel: -kernel.warps * len(kernel.source)))
    built: dict[Kernel, Binary] = {}

    def work(folder: str) -> None:
        with _worker(folder) as process, contextlib.suppress(IndexError):
            while kernel := pending.popleft():
                built[kernel] = _ask(process, kernel, target)

    if kernels:
        count = _worker_count(len(kernels))
        with (
            tempfile.TemporaryDirectory(prefix="preheat-") as folder,
            ThreadPoolExecutor(count) as pool,
        ):
            try:
                list(pool.map(work, [folder] * count))
            finally:
                pending.clear()  # After an error or Ctrl-C, the workers stop at their next kernel.
    return built


def _worker_count(kernels: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    fitting = psutil.virtual_memory().available // _WORKER_BYTES
    return max(1, min(cores or 1, fitting, kernels // _KERNELS_WORTH_A_WORKER))


@contextlib.contextmanager
def _worker(folder: str) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TRITON_CACHE_DIR": folder,
        "TRITON_INTERPRET": "0",
        "TRITON_DISABLE_LINE_INFO": "1",
    }
    # -P keeps this package's folder, with its `template` and `source`, off the worker's path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), folder]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as process:
        yield process


def _ask(process: subprocess.Popen[str], kernel: Kernel, target: GpuTarget) -> Binary:
    assert process.stdin is not None
    assert process.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(asdict(kernel) | {"arch": target.arch}), file=process.stdin, flush=True)
    line = process.stdout.readline()
    reply: dict[str, Any]
    reply = json.loads(line) if line else {"error": f"it exited with status {process.wait()}"}
    if "error" in reply:
        raise Fail(f"Triton could not build a {kernel.name} kernel for {target}: {reply['error']}")
    if reply["shared_bytes"] > target.shared_bytes:
        raise Fail(
            f"A {kernel.name} kernel needs {reply['shared_bytes']} bytes of shared memory, "
            f"and {target} has {target.shared_bytes}."
        )
    return Binary(**reply | {"image": base64.b64decode(reply["image"])})
