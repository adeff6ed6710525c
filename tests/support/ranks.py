"""Real MPI processes. They are slow to start, so one job runs all of a module's scenarios.

A scenario is a function that every rank calls, and that asserts like a test.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support.paths import ROOT

_SECONDS = 300
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Open MPI, as root or with more ranks than cores.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def mpiexec(ranks, *arguments, **environment):
    """Runs Python with those arguments in each rank, and gives the finished process."""
    import pytest

    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (launcher := shutil.which("mpiexec", path=folders)):
        pytest.skip("needs mpiexec")
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    pipe, variables = subprocess.PIPE, os.environ | _ENVIRONMENT | environment
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        text=True,
        cwd=ROOT,
        env=variables,
    ) as job:
        try:
            output, errors = job.communicate(timeout=_SECONDS)
        finally:
            job.terminate()  # It passes this on to the ranks, which it could not if it were killed.
    return subprocess.CompletedProcess(command, job.returncode, output, errors)


def run_scenarios(subtests, module, ranks, *arguments, **environment):
    """Each `check_` function is a subtest. The module's `set_up`, if any, gets the arguments."""
    with tempfile.TemporaryDirectory() as folder:
        job = mpiexec(ranks, "-m", __name__, module.__name__, folder, *arguments, **environment)
        by_rank = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    for scenario in _scenarios_in(module):
        with subtests.test(scenario):
            outcomes = [found[scenario] for found in by_rank if scenario in found]
            assert not any(outcomes), "\n".join(filter(None, outcomes))
            assert len(outcomes) == ranks, job.stdout + job.stderr


def _scenarios_in(module):
    return [name for name in vars(module) if name.startswith("check_")]


def share_one_gpu(rank):
    """NCCL allows it only if it takes the ranks to be on different machines."""
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")


def _main(name, folder, *arguments):
    from mpi4py import MPI

    from preheat.distributed.timeouts import poll

    module, world, outcomes = importlib.import_module(name), MPI.COMM_WORLD.Dup(), {}
    getattr(module, "set_up", lambda: None)(*arguments)
    for scenario in _scenarios_in(module):
        os.environ["PREHEAT_CACHE_DIR"] = str(Path(folder, scenario))
        try:
            getattr(module, scenario)()
            outcomes[scenario] = None
        except BaseException:  # noqa: BLE001 - the test raises it
            outcomes[scenario] = f"Rank {world.rank}: {traceback.format_exc()}"
        Path(folder, f"{world.rank}.json").write_text(json.dumps(outcomes))
        # The others may be waiting for a rank that has failed.
        if not poll(world.Ibarrier().Test, 10 if outcomes[scenario] else _SECONDS):
            world.Abort(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
