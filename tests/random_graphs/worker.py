"""Runs cases in a process of their own, so that a crash or a hang is a finding like any other."""

import faulthandler
import gc
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial

import pytest

from preheat import background
from preheat.compiler import pipeline
from tests.random_graphs.compare import Guarded, Verdict, compare, session_on
from tests.random_graphs.generate import generate
from tests.support.models import CPU, CUDA

DEVICES = ("cpu", "guarded", "cuda", "fake")
_PATIENCE_SECONDS = 600


class Worker:
    def __init__(self, device, threads):
        plain = partial(session_on, CPU if device == "cpu" else CUDA, threads)
        self._open_session = Guarded if device == "guarded" else plain
        self._device, self._pool = device, None

    def check_seed(self, seed, scale, family):
        return self.check(partial(generate, seed, scale, family))

    def check(self, case):
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, _start, (self._device,))
        try:
            verdict = self._pool.submit(_check, case, self._open_session).result()
        except BrokenExecutor:
            verdict = Verdict(fault="crashes or hangs\n")
        # A stray access ruins a GPU's context.
        if verdict.fault.startswith(("crashes", "raises RuntimeException")):
            self.close()
        return verdict

    def close(self):
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown()


def _check(case, open_session):
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    try:
        return compare(case() if callable(case) else case, open_session)
    except Exception as error:
        error.add_note(f"While making or judging {case}")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


def _start(device):
    faulthandler.enable()
    os.environ["PREHEAT_CACHE_SIZE"] = "0"
    # So a kernel is built only if a call launches it, and Triton's worker is never retired.
    background.stop()
    patch = pytest.MonkeyPatch()
    patch.setattr(pipeline, "fills_tensor_cores", lambda *_: True)
    if device == "fake":
        from tests.support.fakes.gpu import install

        install(patch)
    gc.freeze()
    gc.set_threshold(100_000)  # Most objects live as long as their graph.
