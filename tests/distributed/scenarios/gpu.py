"""Tensors on GPUs, in separate processes. The ranks share a real GPU, or each has a fake one."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

from preheat import OrtValue, cli
from preheat.cache import Store
from preheat.distributed import Communicator, algorithms, kernels, nccl, region
from preheat.distributed.algorithms import NCCL, Algorithm, Choice
from preheat.distributed.choices import StoredChoices, TunedChoice
from preheat.distributed.process_group import ProcessGroup
from preheat.dtypes import DType
from preheat.errors import RuntimeException
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind
from preheat.runtime import transfers
from preheat.runtime.gpu.commands import KernelLaunch, LibraryCall
from preheat.runtime.ranks import Message
from tests.distributed.scenarios.common import assert_same_bits, case, method, raises
from tests.support.ranks import share_one_gpu

OURS = [x for x in Algorithm if x is not Algorithm.NCCL]
SECONDS = 3
_found = {}


def set_up(device):
    from mpi4py import MPI

    _found.update(rank=MPI.COMM_WORLD.rank, is_fake=device == "fake")
    if device == "fake":
        from tests.support.fakes import ranks

        ranks.install(_found["rank"])
    else:
        share_one_gpu(_found["rank"])
    with ProcessGroup() as group:
        _found["hardware"] = group.gpu(0).hardware


def _kind_of(algorithm):
    return next(kind for kind in CollectiveKind if algorithm.serves(kind))


def _stored():
    return StoredChoices(Store.open(), _found["hardware"])


@contextlib.contextmanager
def communicator(choices=()):
    """Each of the choices is a kind, a type and an entry."""
    for each in choices if _found["rank"] == 0 else ():
        _stored().add(*each)
    with Communicator() as comm:
        comm._group.gpu(0)
        comm.barrier()
        if not _found["is_fake"]:
            comm._group.world.timeout = SECONDS  # Nothing may spin for long on a real card.
        yield comm


def _on_gpu(array, skew=0):
    """With `skew`, that many elements past an aligned address."""
    whole = transfers.empty(((array.size + skew,), array.dtype), 0)
    part = dataclasses.replace(
        whole, address=whole.address + skew * array.itemsize, shape=array.shape
    )
    transfers.copy(part, array)
    return OrtValue(part)


def check_nccl_serves_until_something_is_tuned():
    with communicator() as comm:
        for kind, dtype, length in itertools.product(
            CollectiveKind, COLLECTIVE_TYPES, (0, 1, 1001)
        ):
            given, wanted = case(comm, kind, length, dtype, whole=True)
            result = method(comm, kind)(_on_gpu(given))
            assert result.device_name() == "cuda"
            assert_same_bits(result.numpy(), wanted, (kind, dtype, length))
        assert comm._group.gpu(0).node._peers is None


def check_our_kernels_give_the_ordered_sum_at_awkward_lengths():
    # With these capacities, the longest messages go in pieces.
    with mock.patch.multiple(region, SLOT_DATA=4 << 10, AREA=24 << 10), communicator() as comm:
        gpu, stream = comm._group.gpu(0), transfers.gpu(0).driver.foreign_stream(1)
        shapes = itertools.cycle([(1, 0), (3, 1), (2, 0), (5, 0)])
        cases = list(itertools.product(OURS, COLLECTIVE_TYPES))
        assert not gpu.node.prepare([(Choice(x, 1, 256), dtype) for x, dtype in cases])
        for algorithm, dtype in cases:
            pieces = gpu.node.peers._capacity(algorithm) // dtype.itemsize + 8
            for length in {DType.FLOAT32: (1, pieces), DType.FLOAT16: (pieces + 1,)}.get(
                dtype, (1000,)
            ):
                (blocks, skew), kind = next(shapes), _kind_of(algorithm)
                given, wanted = case(comm, kind, length, dtype)
                source = _on_gpu(given, skew * comm.rank)
                result = (
                    source if kind is CollectiveKind.ALL_REDUCE else _on_gpu(np.zeros_like(wanted))
                )
                message = Message(kind, dtype, given.size, source.data_ptr(), result.data_ptr())
                comm.barrier()
                choice = Choice(algorithm, blocks, 256)
                gpu.driver.enqueue(gpu.commands_as(choice, message, gpu.world.timeout), stream)
                gpu.wait(stream)
                assert_same_bits(result.numpy(), wanted, (algorithm, dtype, length))


def check_a_graph_of_tuned_calls_can_be_replayed():
    dtype, kind = DType.FLOAT16, CollectiveKind.ALL_REDUCE
    table = {
        64: Choice(Algorithm.ONE_SHOT, 1, 256),
        512: NCCL,
        4096: Choice(Algorithm.TWO_SHOT, 2, 256),
    }
    with communicator([(kind, dtype, TunedChoice(*x)) for x in table.items()]) as comm:
        driver, lengths = transfers.gpu(0).driver, [size // 2 for size in table]
        stream = driver.create_stream()
        if _found["is_fake"]:
            driver.foreign_streams[int(stream)] = stream
        tensors = [_on_gpu(np.zeros(length, np.float16)) for length in lengths]
        comm.all_reduce(tensors[1])  # NCCL connects now, and not in the capture.

        def as_a_user_captures(captured):
            if _found["is_fake"]:
                driver.foreign_streams[int(captured)] = captured
            for x in tensors:
                comm.all_reduce(x, x, stream=int(captured))

        with mock.patch.object(driver, "enqueue", wraps=driver.enqueue) as enqueue:
            graph = driver.build_graph([LibraryCall(as_a_user_captures)], stream)
        commands = [x for call in enqueue.call_args_list for x in call.args[0]]
        assert [x.blocks for x in commands if isinstance(x, KernelLaunch)] == [1, 2]
        for seed in range(3):
            cases = [case(comm, kind, n, dtype, seed=seed, whole=True) for n in lengths]
            for tensor, (given, _) in zip(tensors, cases, strict=True):
                tensor.update_inplace(given)
            driver.replay(graph, stream)
            comm.synchronize(int(stream))
            for tensor, (_, wanted) in zip(tensors, cases, strict=True):
                assert_same_bits(tensor.numpy(), wanted, seed)
        driver.destroy_graph(graph)
        driver.destroy_stream(stream)


def _command(*arguments):
    """What rank 0 prints, and the message or status that it exits with."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            cli.main(["tune-collectives", "--dtype", "float32", *map(str, arguments)])
        except SystemExit as exit_:
            return " ".join(output.getvalue().split()), exit_.code


def check_the_tuner_rejects_a_wrong_algorithm_and_goes_by_the_slowest_rank():
    rank, path = _found["rank"], Path(os.environ["PREHEAT_CACHE_DIR"] + ".tuned")
    if _found["is_fake"]:
        by_warps = {0: 9e-6, 8: 20e-6 if rank == 1 else 2e-6, 16: 5e-6}
        transfers.gpu(0).driver.seconds_for = lambda kernel, blocks: (
            1e-6 if kernel.name == "one_shot" else by_warps[kernel.warps]
        )
    planted = kernels._BODIES[Algorithm.ONE_SHOT].replace(
        "add(words)", "add(words) ^ (rank == 1).to(tl.int32) << 22"
    )
    with (
        mock.patch.dict(kernels._BODIES, {Algorithm.ONE_SHOT: planted}),
        mock.patch.object(algorithms, "THREADS", (256, 512)),
    ):
        output, status = _command("--collective", "allreduce", "--size", "1K", "--export", path)
    assert not status, status
    if rank:
        assert not output
        return
    assert "Dropped one-shot, 1 x 256 at 1024 bytes: On rank 1, element 0 is" in output, output
    (entry,) = _stored().entries(CollectiveKind.ALL_REDUCE, DType.FLOAT32)
    (profile,) = json.loads(path.read_text())["profiles"]
    (saved,) = profile["collectives"]["allreduce"]
    assert (saved["message_size"], saved["algorithm"]) == (1024, entry.choice.algorithm)
    assert entry.choice.algorithm is not Algorithm.ONE_SHOT
    assert 0 < entry.microseconds <= entry.nccl_microseconds
    if _found["is_fake"]:
        assert entry == TunedChoice(1024, Choice(Algorithm.TWO_SHOT, 1, 512), 5, 9)


def check_a_file_from_mscclpp_is_adopted_as_far_as_it_can_be():
    path = Path(os.environ["PREHEAT_CACHE_DIR"] + ".tuned")
    entries = [
        {
            "message_size": 512,
            "algorithm": "default_allreduce_packet",
            "nblocks": 2,
            "nthreads": 768,
        },
        {"message_size": 2048, "algorithm": "default_allreduce_nvls_packet"},
    ]
    for scale in (64, _found["hardware"].ranks):
        if _found["rank"] == 0:
            path.write_text(
                json.dumps(
                    {
                        "profiles": [
                            {"scale": scale, "collectives": {"allreduce": entries, "alltoall": []}}
                        ]
                    }
                )
            )
        output, status = _command("--import", path)
        if scale == 64:
            assert (
                status == 1
                if _found["rank"]
                else "It has: allreduce, alltoall for scale 64." in status
            )
    assert not status, status
    if _found["rank"] == 0:
        assert "preheat has no default_allreduce_nvls_packet" in output
        assert "preheat has no collective named alltoall" in output
        assert "two-shot, 2 x 512 is the nearest launch" in output
        stored = _stored().entries(CollectiveKind.ALL_REDUCE, DType.FLOAT32)
        assert stored == [
            TunedChoice(512, Choice(Algorithm.TWO_SHOT, 2, 512)),
            TunedChoice(2048, NCCL),
        ]


def check_nccl_serves_if_one_rank_cannot_map_the_others():
    driver, choice = transfers.gpu(0).driver, Choice(Algorithm.ONE_SHOT, 1, 256)
    refusal = RuntimeException("No peer access.") if _found["rank"] == 1 else None
    with (
        mock.patch.object(driver, "import_memory", wraps=driver.import_memory, side_effect=refusal),
        mock.patch("warnings.warn") as warn,
        communicator([(CollectiveKind.ALL_REDUCE, DType.FLOAT32, TunedChoice(64, choice))]) as comm,
    ):
        assert "cannot share memory. On rank 1, No peer access." in warn.call_args.args[0]
        given, wanted = case(comm, CollectiveKind.ALL_REDUCE, 16, DType.FLOAT32, whole=True)
        assert_same_bits(comm.all_reduce(_on_gpu(given)).numpy(), wanted)


def _unannounced(comm, length):
    """An all-reduce that the ranks have not agreed on, as in a graph. Gives its tensor."""
    gpu, tensor = comm._group.gpu(0), _on_gpu(np.ones(length, np.float32))
    message = Message(
        CollectiveKind.ALL_REDUCE, DType.FLOAT32, length, tensor.data_ptr(), tensor.data_ptr()
    )
    for _ in range(3):
        gpu.driver.enqueue(gpu.commands(message), gpu.driver.foreign_stream(1))
    return tensor


_ONE_SHOT = [
    (CollectiveKind.ALL_REDUCE, DType.FLOAT32, TunedChoice(64, Choice(Algorithm.ONE_SHOT, 1, 256)))
]


def check_our_kernels_notice_another_size():
    with communicator(_ONE_SHOT) as comm:
        tensor = _unannounced(comm, 12 if comm.rank == 1 else 16)
        assert np.isnan(tensor.numpy()).all()
        with raises(RuntimeException, r"rank \d (called with another size|had already failed)"):
            comm.all_reduce(_on_gpu(np.ones(16, np.float32)))


def _outlast_rank_1(choices, cause):
    with contextlib.suppress(ZeroDivisionError), communicator(choices) as comm:
        comm.all_reduce(_on_gpu(np.ones(16, np.float32)))
        comm._group.world.timeout = 1.5
        if comm.rank == 1:
            raise ZeroDivisionError("planted")
        if _found["is_fake"]:
            nccl.library().stalls = True
        _unannounced(comm, 16)
        with raises(RuntimeException, f"{cause}.* Rank 1 failed with ZeroDivisionError: planted"):
            comm.synchronize()


def check_our_kernels_give_up_on_a_rank_that_has_failed():
    with mock.patch.object(nccl.library(), "stalls", False, create=True):
        _outlast_rank_1(_ONE_SHOT, "rank 1 sent nothing in time")


def check_nccl_is_stopped_when_a_rank_has_failed():
    _outlast_rank_1([], "(did not finish it in time|NCCL reports)")
