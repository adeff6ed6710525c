"""One session among several threads, and in a child that is forked while they work."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from preheat import InferenceSession, RunOptions
from preheat.engine import Backend
from tests.support.models import CUDA, parse_model

SUM_OVER = parse_model("""
    sum (float[n, 2] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }""")
PATIENCE = 120


def sum_over(session, axis, rows=2, options=None):
    x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
    assert_array_equal(
        session.run(None, {"x": x, "axes": np.array([axis])}, options), [x.sum(axis)]
    )


@pytest.fixture
def busy_session(monkeypatch):
    """It has a variant for axis 0, and another thread is stuck in compiling one for axis 1."""
    session, build = InferenceSession(SUM_OVER), Backend.build
    sum_over(session, 0)
    started, released = threading.Event(), threading.Event()

    def stuck_once(*arguments):
        if not started.is_set():
            started.set()
            assert released.wait(PATIENCE), "something waited for this thread"
        return build(*arguments)

    monkeypatch.setattr(Backend, "build", stuck_once)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(sum_over, session, 1)
        assert started.wait(PATIENCE)
        yield session
        released.set()
        compiling.result()


def test_a_new_shape_does_not_wait_while_another_variant_compiles(busy_session):
    sum_over(busy_session, 0, rows=5)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_compiles_for_itself(busy_session):
    child = multiprocessing.get_context("fork").Process(target=sum_over, args=(busy_session, 1))
    child.start()
    child.join(PATIENCE / 2)
    child.kill()
    assert child.exitcode == 0


def test_shrinking_beside_other_calls_leaves_no_contexts_behind(fake_driver, monkeypatch):
    session, destroy = InferenceSession(SUM_OVER, providers=[CUDA]), fake_driver.destroy_stream
    options, handles, interrupting = RunOptions(), [], []
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")

    def destroy_while_another_call_comes(stream):
        if interrupting and interrupting.pop():
            sum_over(session, 0)
        destroy(stream)

    monkeypatch.setattr(fake_driver, "destroy_stream", destroy_while_another_call_comes)
    sum_over(session, 0, options=options)
    for _ in range(3):
        interrupting.append(True)
        sum_over(session, 0, options=options)
        assert not interrupting
        handles.append(len(fake_driver.handles))
    assert handles[2] == handles[1] == handles[0]
