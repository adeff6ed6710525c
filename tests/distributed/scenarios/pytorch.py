"""PyTorch's tensors, streams and graphs, on a real GPU."""

import torch

from preheat.distributed.algorithms import Algorithm, Choice
from preheat.distributed.choices import TunedChoice
from preheat.dtypes import DType
from preheat.plan import CollectiveKind
from tests.distributed.scenarios.gpu import communicator, set_up

__all__ = ["set_up"]


def check_results_follow_the_work_that_made_the_tensor():
    with communicator() as comm, torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
        rows = (x @ x)[:4] * (comm.rank + 1)
        total = torch.from_dlpack(comm.all_reduce(rows))
        assert total.dtype == torch.bfloat16
        assert (total == 4096 * 3).all()


def check_pytorch_captures_our_kernels_and_nccl():
    tuned = (
        CollectiveKind.ALL_REDUCE,
        DType.FLOAT16,
        TunedChoice(6144, Choice(Algorithm.ONE_SHOT, 3, 256)),
    )
    x = torch.ones(3072, device="cuda", dtype=torch.float16)
    gathered, graph = torch.cat([x, x]), torch.cuda.CUDAGraph()
    x * 2  # Its kernel loads now, and not while the other rank waits.
    with communicator([tuned]) as comm:
        comm.all_gather(x, out=gathered)
        with torch.cuda.graph(graph):
            stream, doubled = torch.cuda.current_stream().cuda_stream, x * 2
            comm.all_reduce(doubled, out=doubled, stream=stream)
            comm.all_gather(doubled, out=gathered, stream=stream)
        for iteration in range(3):
            x.fill_(iteration + comm.rank)
            graph.replay()
            comm.synchronize()
            assert (gathered == 2 * (2 * iteration + 1)).all()
        del graph
