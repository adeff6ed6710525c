"""Tensors on the CPU, among four ranks."""

import itertools
import time
from unittest import mock

import numpy as np

from preheat import OrtValue
from preheat.distributed import Communicator, host
from preheat.dtypes import DType
from preheat.errors import InvalidArgument, RuntimeException
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind
from tests.distributed.scenarios.common import assert_same_bits, case, method, raises


def _first(ranks):
    """A communicator of the first ranks, and for the others one of the rest."""
    from mpi4py import MPI

    return Communicator(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank < ranks))


def _ones(*shape):
    return np.ones(shape, np.float32)


def check_each_collective_type_and_length_among_one_to_four_ranks():
    for ranks in (2, 3, 4):
        with _first(ranks) as comm:
            for kind, dtype, length in itertools.product(
                CollectiveKind, COLLECTIVE_TYPES, (0, 1, 7, 10_007)
            ):
                given, wanted = case(comm, kind, length, dtype)
                assert_same_bits(method(comm, kind)(given), wanted, (ranks, kind, dtype, length))


def check_long_messages_go_in_pieces():
    with Communicator() as comm, mock.patch.object(host, "_PIECE", 40_000):
        for kind in CollectiveKind:
            given, wanted = case(comm, kind, 20_003, DType.FLOAT32)
            assert_same_bits(method(comm, kind)(given), wanted, kind)
        given, wanted = case(comm, CollectiveKind.ALL_REDUCE, 20_003, DType.FLOAT16)
        assert comm.all_reduce(given, out=given) is given
        assert_same_bits(given, wanted)


def check_shapes_layouts_and_dlpack():
    with Communicator() as comm:
        assert (comm.size, comm.local_rank) == (4, comm.rank)
        grid = np.arange(24, dtype=np.float32).reshape(3, 8)
        assert_same_bits(comm.all_reduce(grid.T), np.ascontiguousarray(4 * grid.T))
        assert_same_bits(comm.all_reduce(grid.astype(">f4")), 4 * grid)
        assert_same_bits(comm.all_gather(grid), np.tile(grid, (4, 1)))
        assert_same_bits(comm.reduce_scatter(grid.T), np.split(4 * grid.T, 4)[comm.rank])
        assert comm.all_gather(np.float16(comm.rank)).tolist() == [0, 1, 2, 3]

        given, wanted = case(comm, CollectiveKind.ALL_REDUCE, 9, DType.BFLOAT16)
        wrapped = OrtValue.ortvalue_from_numpy(given)
        assert comm.all_reduce(wrapped, out=wrapped) is wrapped
        assert_same_bits(given, wanted)


def check_sums_are_rounded_once_and_keep_what_is_not_finite():
    with Communicator() as comm:
        columns = [[6e4, 6e4, -6e4, -6e4], [6e4] * 4, [np.inf, 0, -np.inf, 0], [-0.0] * 4]
        total = comm.all_reduce(np.array(columns, np.float16)[:, comm.rank])
        np.testing.assert_array_equal(total, [0, np.inf, np.nan, 0])
        assert np.signbit(total[3])


def check_another_call_fails_on_every_rank_and_does_no_harm():
    with Communicator() as comm:
        with raises(InvalidArgument, r"ranks 0, 1 and 3: all_reduce .*\(5,\).*rank 2: .*\(6,\)"):
            comm.all_reduce(_ones(6 if comm.rank == 2 else 5))
        with raises(InvalidArgument, "rank 0: barrier.*ranks 1, 2 and 3: all_gather of float32"):
            comm.all_gather(_ones(5)) if comm.rank else comm.barrier()
        assert comm.all_reduce(_ones(1)) == 4


def check_a_bad_argument_on_one_rank_fails_on_all():
    with Communicator() as comm:
        error = InvalidArgument if comm.rank == 1 else RuntimeException
        memory, frozen = _ones(12), np.broadcast_to(_ones(8), 8)
        for given, options, cause in [
            (np.ones(8), {}, "is float64, and must be float32"),
            (_ones(8), {"out": _ones(9)}, r"must be float32 of shape \(8,\)"),
            (_ones(8), {"out": frozen}, "contiguous and writable"),
            (memory[:8], {"out": memory[4:]}, "must not overlap"),
            (_ones(8), {"stream": 0}, "needs a tensor on a GPU"),
        ]:
            with raises(error, cause if comm.rank == 1 else f"^Rank 1 failed with .*{cause}"):
                comm.all_reduce(given, **options) if comm.rank == 1 else comm.all_reduce(_ones(8))
        with raises(InvalidArgument, r"4 equal parts.*\(6,\)"):
            comm.reduce_scatter(_ones(6))
        assert comm.all_reduce(_ones(1)) == 4


def check_a_rank_that_raises_tells_the_others_why():
    comm = Communicator()
    if comm.rank == 3:
        with raises(KeyError, "lost"), comm:
            raise KeyError("lost " * 200)
        return
    with raises(RuntimeException, "^Rank 3 failed with KeyError: 'lost lost"):
        comm.all_reduce(_ones(5))
    with raises(RuntimeException, "can no longer be used. Rank 3 failed"):
        comm.barrier()
    comm.close()


def check_closing_outwaits_a_rank_that_has_more_to_do():
    with Communicator() as comm:
        comm._group.world.timeout = 0.05
        time.sleep(0.3 * (comm.rank == 0))  # As when it alone saves the results.
    assert not comm._group.world.has_given_up


def check_a_rank_that_never_comes_is_named_in_time():
    comm = Communicator()
    comm._group.world.timeout = 2  # Only now, as the ranks may be slow to get here.
    if comm.rank != 2:
        with raises(RuntimeException, "waited 2 s for rank 2 to join it in this call: all_reduce"):
            comm.all_reduce(_ones(5))
