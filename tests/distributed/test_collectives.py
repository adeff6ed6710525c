"""`Communicator`, our kernels and their tuner, in real MPI processes."""

import importlib.util
import re

import pytest

from preheat.compiler.codegen import triton
from preheat.distributed.algorithms import Algorithm
from preheat.distributed.kernels import kernel_for
from preheat.dtypes import DType
from preheat.plan import GpuTarget
from tests.distributed.scenarios import gpu, host, streams
from tests.support.ranks import mpiexec, run_scenarios

pytestmark = pytest.mark.integration

if not importlib.util.find_spec("mpi4py"):
    pytest.skip("needs mpi4py", allow_module_level=True)


def test_tensors_on_the_cpu(subtests):
    run_scenarios(subtests, host, 4)


@pytest.mark.long
def test_tensors_on_three_fake_gpus(subtests):
    run_scenarios(subtests, gpu, 3, "fake")


@pytest.mark.gpu
def test_two_processes_through_nccl_and_cuda_ipc(subtests):
    run_scenarios(subtests, gpu, 2, "real")


@pytest.mark.gpu
def test_pytorch_tensors_and_graphs(subtests):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    run_scenarios(
        subtests, importlib.import_module("tests.distributed.scenarios.pytorch"), 2, "real"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["2", "4", "8"])
def test_ten_thousand_calls_among_concurrent_streams(subtests, ranks):
    # With fewer queues than streams, a rank could wait behind the one that waits for it.
    run_scenarios(subtests, streams, 1, RANKS=ranks, CUDA_DEVICE_MAX_CONNECTIONS="32")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("sys.exit()", "RuntimeException: Rank 1 exited"),
        ("1 / 0", "RuntimeException: Rank 1 failed with ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("time.sleep(1000)", "RuntimeException: Rank 0 waited 1 s for rank 1"),
    ],
    ids=["exits", "raises", "is killed", "hangs"],
)
def test_a_job_ends_with_the_cause_when_a_rank(ending, cause):
    script = f"""
import os, sys, time
from preheat.distributed import Communicator
comm = Communicator()
if comm.rank:
    {ending}
comm._group.world.timeout = {1 if "sleep" in ending else 100}
comm.barrier()"""
    job = mpiexec(2, "-c", script)
    assert job.returncode
    assert cause in job.stdout + job.stderr


def test_a_job_ends_when_a_rank_exits_before_it_starts_mpi():
    script = """
import os
if "0" in (os.getenv("PMI_RANK"), os.getenv("OMPI_COMM_WORLD_RANK")):
    from preheat.distributed import Communicator
    Communicator(timeout=1)"""
    job = mpiexec(2, "-c", script)
    assert job.returncode
    # Open MPI's launcher notices by itself.
    assert re.search(r"_wait_for_every_rank_to_start_mpi|without calling.*init", job.stderr)


def test_kernels_build_with_wide_accesses_that_bypass_the_caches():
    pytest.importorskip("triton")
    packets = kernel_for(Algorithm.TWO_SHOT, 256, DType.BFLOAT16, 3)
    plain = kernel_for(Algorithm.TWO_SHOT_PLAIN, 256, DType.FLOAT16, 2)
    built = triton.build([packets, plain], GpuTarget.named("sm_70"))
    found = {
        kernel: set(re.findall(r"\b(?:ld|st|fence)\.\S+", x.ptx)) for kernel, x in built.items()
    }
    assert {"st.global.wt.v2.b64", "ld.volatile.global.v2.b64"} <= found[packets]
    assert {"st.global.v4.b32", "ld.global.cg.v4.b32", "fence.acq_rel.sys;"} <= found[plain]
