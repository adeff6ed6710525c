"""By default a call waits only for its own kernels. The rest are built, and all stored, later."""

import os
import threading

import numpy as np
import psutil
import pytest

from preheat import InferenceSession, SessionOptions, background, errors, jit, machine
from preheat.cache import Store, kernels
from preheat.compiler.codegen import triton
from preheat.compiler.codegen.triton import builder
from preheat.engine.gpu_start import read_while_gpu_opens
from preheat.engine.onnx_file import OnnxFile
from preheat.options import CompilePolicy
from preheat.runtime import gpu
from tests.support.jobs import end_jobs, eventually, no_threads
from tests.support.models import CPU, assert_close, noise, open_session, parse_model
from tests.support.stored import printed_json, python

WEIGHT = noise(160, 160, scale=0.1)
FEW, MANY = 1, 2000


@pytest.fixture
def model(tmp_path):
    text = "f (float[n, 160] x) => (float[n, 160] y) { p = MatMul(x, w)  y = Tanh(p) }"
    (path := tmp_path / "model.onnx").write_bytes(parse_model(text, {"w": WEIGHT}))
    return path


@pytest.fixture
def built(monkeypatch, provider):
    """The kernels that have been built."""
    seen, owner = [], jit if provider == CPU else triton
    build = owner.build_kernel
    monkeypatch.setattr(owner, "build_kernel", lambda x, target: seen.append(x) or build(x, target))
    return seen


def run(session, rows):
    outputs = session.run(None, {"x": (x := noise(rows, 160))})
    assert_close(outputs, [np.tanh(x @ WEIGHT)], 1e-4)
    return outputs[0]


def plan_of(session):
    (variant,) = session._engine.variants
    return variant.plan


def kernels_for(session, rows):
    return {step.launch_for({"s0": rows}).kernel for step in plan_of(session).steps}


def test_a_call_waits_for_its_own_size_class_and_no_write(model, provider, built, cache_dir):
    with no_threads():
        session = open_session(model, provider)
        run(session, FEW)
        assert set(built) == kernels_for(session, FEW) < set(plan_of(session).kernels)
        assert not list(cache_dir.glob("weights/*"))
        run(session, MANY)
        assert kernels_for(session, FEW) != kernels_for(session, MANY)
        assert set(built) == kernels_for(session, FEW) | kernels_for(session, MANY)
        assert len(built) == len(set(built))


def test_the_rest_is_built_and_stored_unasked(model, provider, built, cache_dir, monkeypatch):
    monkeypatch.setattr(background, "QUIET_SECONDS", 0.01)
    session = open_session(model, provider)
    eventually(lambda: not any(x.name == "preheat" for x in threading.enumerate()))
    assert set(built) == set(plan_of(session).kernels)
    assert list(cache_dir.glob("weights/*.entry"))
    Store.open().clear("kernels")
    monkeypatch.setenv("PREHEAT_COMPILE", "never")
    run(open_session(model, provider), MANY)


@pytest.mark.parametrize("how", ["wait", "warm_up"])
def test_waiting_leaves_nothing_to_do(model, provider, built, cache_dir, monkeypatch, how):
    if how == "wait":
        monkeypatch.setenv("PREHEAT_COMPILE", "wait")
    with no_threads():
        session = open_session(model, provider)
        if how == "warm_up":
            session.warm_up({"x": (FEW, 160)})
        assert set(built) == set(plan_of(session).kernels)
        assert list(cache_dir.glob("weights/*.entry"))
    end_jobs()
    Store.open().clear("kernels")
    monkeypatch.setenv("PREHEAT_COMPILE", "never")
    run(open_session(model, provider), MANY)


def test_a_plan_that_was_stored_unfinished_serves_and_is_finished_later(
    model, provider, built, builds, monkeypatch
):
    with no_threads():
        first = run(open_session(model, provider), FEW)
        background.finish_writes()
        built.clear()
        with monkeypatch.context() as patch:
            patch.setenv("PREHEAT_COMPILE", "never")
            strict = open_session(model, provider)
        assert run(strict, FEW).tobytes() == first.tobytes()
        with pytest.raises(errors.Fail, match=r"kernels of .*model\.onnx.*'never'"):
            run(strict, MANY)
        session = open_session(model, provider)
        run(session, FEW)
        assert not built
        run(session, MANY)
        assert set(built) == kernels_for(session, MANY)
        run(strict, MANY)
    assert len(builds) == 1


def test_the_first_call_and_the_thousandth_give_the_same_bits(model, monkeypatch):
    monkeypatch.setattr(background, "QUIET_SECONDS", 0.01)
    session, sizes = InferenceSession(model), [FEW, 7, 100]
    feeds = [{"x": noise(rows, 160)} for rows in sizes]
    first = [session.run(None, x)[0].tobytes() for x in feeds]
    for call in range(3, 1002):
        assert session.run(None, feeds[call % 3])[0].tobytes() == first[call % 3]
    session.warm_up({"x": (FEW, 160)})
    monkeypatch.setenv("PREHEAT_CACHE_SIZE", "0")
    monkeypatch.setenv("PREHEAT_COMPILE", "wait")
    for other in (session, InferenceSession(model)):
        assert [other.run(None, x)[0].tobytes() for x in feeds] == first


def test_kernels_that_arrive_later_change_no_bits(model, provider):
    with no_threads():
        first = run(session := open_session(model, provider), FEW)
    session.warm_up({"x": (FEW, 160)})
    assert {run(session, FEW).tobytes() for _ in range(3)} == {first.tobytes()}


@pytest.mark.parametrize("fault", [KeyboardInterrupt, errors.Fail])
def test_a_build_that_is_interrupted_or_fails_costs_one_call(model, monkeypatch, fault):
    faults, build = [fault], jit.build_kernel

    def build_badly_once(kernel, target):
        if not faults:
            return build(kernel, target)
        if faults.pop() is errors.Fail:
            return errors.Fail("Memory is short.")
        raise KeyboardInterrupt

    monkeypatch.setattr(jit, "build_kernel", build_badly_once)
    with no_threads():
        session = InferenceSession(model)
        with pytest.raises(fault):
            run(session, FEW)
        run(session, FEW)


def test_builds_that_failed_with_nobody_waiting_cost_no_call(model, monkeypatch):
    monkeypatch.setattr(background, "QUIET_SECONDS", 0.01)
    with monkeypatch.context() as patch:
        is_short, build = [True], jit.build_kernel
        patch.setattr(
            jit,
            "build_kernel",
            lambda x, target: errors.Fail("Memory is short.") if is_short else build(x, target),
        )
        session = InferenceSession(model)
        eventually(lambda: not any(x.name == "preheat" for x in threading.enumerate()))
        is_short.clear()
        run(session, FEW)
        session.warm_up({"x": (MANY, 160)})
    Store.open().clear("kernels")
    monkeypatch.setenv("PREHEAT_COMPILE", "never")
    run(InferenceSession(model), MANY)


def test_an_upgraded_toolchain_keeps_finished_plans_and_compiles_unfinished_ones_again(
    model, provider, builds, monkeypatch
):
    """Their kernels' source may use what the new release has dropped, as Gluon's does."""
    with no_threads():
        run(open_session(model, provider), FEW)
        background.finish_writes()
        monkeypatch.setattr(kernels, "_toolchain", lambda target: "a later release")
        open_session(model, provider).warm_up({"x": (FEW, 160)})
        assert len(builds) == 2
        monkeypatch.setattr(kernels, "_toolchain", lambda target: "the one after")
        run(open_session(model, provider), MANY)
        assert len(builds) == 2


def test_a_gpu_that_cannot_be_opened_leaves_no_triton_workers(model, monkeypatch, tmp_path):
    started = []

    def open_gpu(ordinal):
        eventually(lambda: builder._living)
        started.extend(builder._living)
        raise errors.EPFail("There is no driver.")

    (script := tmp_path / "worker.py").write_text("import sys; sys.stdin.read()")
    monkeypatch.setattr(builder, "_SCRIPT", script)
    monkeypatch.setattr(background, "QUIET_SECONDS", 600)
    monkeypatch.setattr(machine, "logical_cores", lambda: 8)
    monkeypatch.setattr(gpu, "open_gpu", open_gpu)
    read_while_gpu_opens(OnnxFile(model, Store.open()), 0, CompilePolicy())
    assert started
    assert not builder._living


def test_a_model_that_needs_an_example_is_not_logged_as_compiling_before_it_has_one(capsys):
    options = SessionOptions()
    options.log_severity_level = 1
    text = "f (float[n, m] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }"
    session = InferenceSession(parse_model(text), options)
    assert "Compiling" not in capsys.readouterr().err
    session.run(None, {"x": noise(2, 3), "axes": np.array([0])})
    assert capsys.readouterr().err.count("Compiling") == 1


SCRIPT = """
import json, os, sys, threading, time
import numpy as np
import preheat
from preheat import background, jit

built, build = [], jit.build_kernel
jit.build_kernel = lambda kernel, target: built.append(kernel.name) or build(kernel, target)
background.QUIET_SECONDS = 0.5 if "slow" in sys.argv else 30

def total(session, rows):
    return float(session.run(None, {"x": np.ones((rows, 160), np.float32)})[0].mean())
"""
MEAN = pytest.approx(np.tanh(WEIGHT.sum(0)).mean(), abs=1e-4)
REPORT = """
mean = total(preheat.InferenceSession(sys.argv[1]), 1)
print(json.dumps([mean, bool(built), "preheat.compiler" in sys.modules]))
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.integration
@pytest.mark.parametrize(
    "first",
    [
        "total(preheat.InferenceSession(sys.argv[1]), 1)",
        "total(preheat.InferenceSession(sys.argv[1]), 1); raise KeyboardInterrupt",
        pytest.param(
            "import multiprocessing\n"
            "work = lambda: total(preheat.InferenceSession(sys.argv[1]), 1)\n"
            "multiprocessing.get_context('fork').Process(target=work).start()",
            marks=needs_fork,
        ),
    ],
    ids=["exit", "ctrl-c", "multiprocessing"],
)
def test_a_script_that_exits_at_once_starts_quickly_the_next_time(model, first):
    python(SCRIPT + first, model).communicate(timeout=300)
    assert printed_json(python(SCRIPT + REPORT, model)) == [MEAN, False, False]


@pytest.mark.integration
@needs_fork
def test_a_child_that_is_forked_in_the_middle_of_a_build_serves_every_size(model):
    program = """
parent, begun, forked = os.getpid(), threading.Event(), threading.Event()

def held(kernel, target):
    if os.getpid() == parent:
        begun.set()
        forked.wait()
    return build(kernel, target)

jit.build_kernel = held
session = preheat.InferenceSession(sys.argv[1])
begun.wait()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    forked.set()
means = [total(session, rows) for rows in (1, 2, 300)]
print(json.dumps(means))
assert max(means) - min(means) < 1e-4
"""
    assert printed_json(python(SCRIPT + program, model, "slow")) == [MEAN] * 3


@pytest.mark.integration
@needs_fork
@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_triton_workers_neither_delay_an_exit_nor_outlive_it(tmp_path, monkeypatch, ending):
    """One worker never answers, as if its kernel took for ever. The parent has also forked."""
    (script := tmp_path / "worker.py").write_text("import sys; sys.stdin.read()")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = f"""
import json, os, sys, time
from preheat.background import Job, Priority
from preheat.compiler.codegen.triton import builder
from preheat.plan import GpuTarget, Kernel

builder._SCRIPT = sys.argv[1]
kernel, target = Kernel("k", "", ()), GpuTarget.named("sm_90")
job = Job(lambda: builder.build_kernel(kernel, target), Priority.NEEDED)
while not builder._living:
    time.sleep(0.01)
if not (child := os.fork()):
    os.close(1)
    time.sleep(300)
print(json.dumps([child, *(x._process.pid for x in builder._living)]), flush=True)
{ending}
"""
    child, worker = printed_json(python(program, script))
    try:
        eventually(lambda: has_ended(worker))
    finally:
        psutil.Process(child).kill()
    assert ending != "pass" or not list(tmp_path.glob("preheat-*"))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
