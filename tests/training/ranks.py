"""Run by torchrun: `-m tests.training.ranks FOLDER DEVICE`. Each rank saves its final weights."""

import os
import sys
from pathlib import Path

import torch

from preheat.training import ORTModule
from tests.training.support import Decoder, tokens

STEPS = 3


def train(wrap, share, device):
    torch.manual_seed(0)
    model = Decoder(width=384).to(device)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for iteration in range(STEPS):
        ids = tokens(4, 7 + iteration, device)[share].clone()
        optimizer.zero_grad()
        wrapped(ids, labels=ids)["loss"].backward()
        optimizer.step()
    return model.state_dict()


if __name__ == "__main__":
    folder, device, rank = *sys.argv[1:], int(os.environ["RANK"])
    os.environ["NCCL_HOSTID"] = f"node-{rank}"  # NCCL lets two hosts, not two ranks, share a GPU.
    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl")

    def wrap(model):
        # With buckets this small, Dynamo cuts the graph so that their sums overlap it.
        parallel = torch.nn.parallel.DistributedDataParallel
        return parallel(ORTModule(model, strict=True), bucket_cap_mb=1)

    torch.save(train(wrap, slice(2 * rank, 2 * rank + 2), device), Path(folder, f"{rank}.pt"))
    torch.distributed.destroy_process_group()
