"""How many workers build kernels. A script that only takes up memory stands in for Triton."""

import os
import sys
import textwrap

import psutil
import pytest

from preheat.compiler.codegen.triton import builder
from preheat.errors import Fail
from preheat.plan import Binary, GpuTarget, Kernel

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(os.name != "posix", reason="workers are killed by signal"),
]

HOPPER = GpuTarget.named("sm_90")
MIB = 1 << 20

# Each job claims memory in a ledger. One that takes the total past the cap is killed for it.
# After the first job, none ends until `together` of them have been running at once.
WORKER = """
    import json, os, pathlib, sys, time
    ledger = pathlib.Path({ledger!r})
    met, deadline = ledger / "met", time.monotonic() + 60
    for line in sys.stdin:
        name = json.loads(line)["name"]
        claim = ledger / f"{{os.getpid()}}.claim"
        claim.touch()
        (ledger / f"{{os.getpid()}}.seen").touch()
        while (ledger / "totals").exists() and not met.exists() and time.monotonic() < deadline:
            if len(list(ledger.glob("*.claim"))) >= {together}:
                met.touch()
            time.sleep(0.002)
        time.sleep(600 if name == "endless" else 0.05)
        total = {need} * len(list(ledger.glob("*.claim")))
        with (ledger / "totals").open("a") as totals:
            print(total, file=totals)
        claim.unlink()
        if total > {cap}:
            os.kill(os.getpid(), 9)
        if name == "crash":
            os._exit(3)
        reply = dict(image="", ptx=name, threads=32, shared_bytes=0, hidden_pointers=0)
        print(json.dumps(reply | dict(peak_bytes={need})), flush=True)
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Eight cores. Gives a function that returns the memory in use, as each job saw it."""

    def arrange(need, cap, reported=None, together=1):
        script = tmp_path / "worker.py"
        text = WORKER.format(
            ledger=str(tmp_path), need=need * MIB, cap=cap * MIB, together=together
        )
        script.write_text(textwrap.dedent(text))
        monkeypatch.setattr(builder, "_SCRIPT", script)
        monkeypatch.setattr("preheat.machine.logical_cores", lambda: 8)
        monkeypatch.setattr("preheat.machine.available_memory", lambda: (reported or cap) * MIB)
        return lambda: [int(n) // MIB for n in (tmp_path / "totals").read_text().split()]

    return arrange


def kernels(count):
    return [Kernel(f"k{number}", "", ()) for number in range(count)]


def assert_builds(count):
    built = builder.build(kernels(count), HOPPER)
    assert {kernel: binary.ptx for kernel, binary in built.items()} == {
        kernel: kernel.name for kernel in kernels(count)
    }


def test_build_that_one_worker_a_core_would_overrun_stays_under_the_cap(machine):
    totals = machine(need=700, cap=2000)
    assert_builds(16)
    assert max(totals()) <= 2000
    assert len(totals()) == 16, "no job was killed"


def test_more_workers_start_once_jobs_are_known_to_be_small(machine):
    totals = machine(need=100, cap=520, together=4)
    assert_builds(16)
    assert (totals()[0], max(totals())) == (100, 400)


def test_killed_jobs_are_retried_with_fewer_workers(machine):
    totals = machine(need=500, cap=500, reported=64_000)
    assert_builds(16)
    assert len(totals()) == 16 + sum(total > 500 for total in totals())


def test_job_that_cannot_fit_alone_blames_memory(machine):
    totals = machine(need=500, cap=400)
    with pytest.raises(Fail, match=r"k0 kernel.*Memory is probably short"):
        builder.build(kernels(1), HOPPER)
    assert totals() == [500, 500]


def test_crash_costs_only_its_own_kernel(machine):
    machine(need=1, cap=100)
    crash = Kernel("crash", "", ())
    results = dict(builder.build_each([crash, *kernels(2)], HOPPER))
    assert "status 3" in str(results.pop(crash))
    assert [type(result) for result in results.values()] == [Binary, Binary]


def test_workers_start_although_sys_path_holds_a_path_object(machine, monkeypatch, tmp_path):
    machine(need=1, cap=100)
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert_builds(1)


def test_ctrl_c_does_not_reach_the_workers(machine, tmp_path):
    machine(need=1, cap=100)
    results = builder.build_each([*kernels(1), Kernel("endless", "", ())], HOPPER)
    next(results)
    groups = [os.getpgid(int(x.stem)) for x in tmp_path.glob("*.seen")]
    results.close()
    assert groups
    assert os.getpgrp() not in groups


def test_closing_ends_the_workers(machine):
    machine(need=1, cap=100)
    before = psutil.Process().children()
    results = builder.build_each([*kernels(1), Kernel("endless", "", ())], HOPPER)
    next(results)
    results.close()
    assert psutil.Process().children() == before
