"""Our kernels at full speed: each rank is a stream of one GPU, in one process."""

import contextlib
import itertools
import os

import numpy as np

from preheat.compiler.codegen import triton
from preheat.distributed.algorithms import THREADS, Algorithm, Choice
from preheat.distributed.peers import Peers
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind
from preheat.runtime import transfers
from preheat.runtime.ranks import Message
from tests.distributed.scenarios.common import assert_same_bits, expected, values

CALLS, CALLS_IN_A_GRAPH = 10_000, 100
SECONDS = 3
_DISTINCT = 211
_VARIANTS = [
    (algorithm, THREADS[(number + iteration) % 3], COLLECTIVE_TYPES[iteration])
    for number, algorithm in enumerate(list(Algorithm)[1:])
    for iteration in (range(3) if algorithm.serves(CollectiveKind.ALL_REDUCE) else [number % 3])
]


@contextlib.contextmanager
def connected(ranks, variants):
    """Each rank's `Peers` and its stream."""
    device = transfers.gpu(0)
    driver = device.driver
    driver.activate()
    with contextlib.ExitStack() as stack:
        group = [
            stack.enter_context(contextlib.closing(Peers(driver, n, ranks))) for n in range(ranks)
        ]
        streams = [driver.create_stream() for _ in group]
        wanted = [group[0].kernel(Choice(x, 1, threads), dtype) for x, threads, dtype in variants]
        built = triton.build(wanted, device.target)
        for peers, stream in zip(group, streams, strict=True):
            stack.callback(driver.destroy_stream, stream)
            peers.connect([x.address for x in group], stream)
            for kernel, binary in built.items():
                peers.load(kernel, binary)
        yield group, streams


def _upload(array):
    transfers.copy(copy := transfers.empty((array.shape, array.dtype), 0), array)
    return copy


def _distinct_calls(ranks):
    """Each is a choice, a kind, a type, and for every rank its source and what it should get."""
    random = np.random.default_rng(ranks)
    for seed in range(_DISTINCT):
        algorithm, threads, dtype = _VARIANTS[random.integers(len(_VARIANTS))]
        kind = next(kind for kind in CollectiveKind if algorithm.serves(kind))
        most = (40_000 if seed % 50 == 0 else 500) // (
            1 if kind is CollectiveKind.ALL_REDUCE else ranks
        )
        count = (
            8
            * int(random.integers(1, most))
            * (ranks if kind is CollectiveKind.REDUCE_SCATTER else 1)
        )
        inputs = [values(rank, count, dtype, seed) for rank in range(ranks)]
        results = [expected(kind, rank, inputs) for rank in range(ranks)]
        choice = Choice(algorithm, int(random.integers(1, 5)), threads)
        yield choice, kind, dtype, list(map(_upload, inputs)), results


def check_calls_back_to_back():
    """Every call has a result of its own, and nothing waits until the last has been launched."""
    driver, ranks = transfers.gpu(0).driver, int(os.environ["RANKS"])
    calls = list(itertools.islice(itertools.cycle(_distinct_calls(ranks)), CALLS))
    ends = np.cumsum([0, *(results[0].nbytes for *_, results in calls)]).tolist()
    logs = [_upload(np.full(ends[-1], 0xFF, np.uint8)) for _ in range(ranks)]
    with connected(ranks, _VARIANTS) as (group, streams):

        def graph_of(first, rank):
            def commands():
                for number in range(first, first + CALLS_IN_A_GRAPH):
                    choice, kind, dtype, sources, _ = calls[number]
                    source, result = sources[rank], logs[rank].address + ends[number]
                    message = Message(kind, dtype, source.size, source.address, result)
                    yield from group[rank].commands(choice, message, SECONDS)

            return driver.build_graph(list(commands()), streams[rank]), streams[rank]

        firsts = range(0, CALLS, CALLS_IN_A_GRAPH)
        graphs = [graph_of(first, rank) for first in firsts for rank in range(ranks)]
        driver.synchronize_all()
        for graph, stream in graphs:
            driver.replay(graph, stream)
        driver.synchronize_all()
        for graph, _ in graphs:
            driver.destroy_graph(graph)
        assert [peers.failure() for peers in group] == [None] * ranks
    for rank, log in enumerate(logs):
        wanted = np.concatenate([results[rank].view(np.uint8) for *_, results in calls])
        assert_same_bits(transfers.to_host(log), wanted, rank)
