"""Tensors reach a plan wherever they lie, and CUDA graphs follow those that move."""

import pytest
import torch

from preheat.training import ORTModule
from preheat.training.segments import SegmentRunner
from tests.training.support import TOLERANCE, Calls, Decoder, distance, eager_and_wrapped, tokens


@pytest.fixture
def run(interpreted, bound):
    """Launches a matmul and a softmax of 8 by 8, from one address to another."""
    ORTModule(Calls(lambda x: (x @ x.mT).softmax(-1)), strict=True)(torch.randn(8, 8))
    ((stage, sizes),) = bound
    scratch = torch.empty(1 << 16, dtype=torch.uint8)
    stage._device._bytes = lambda count: scratch
    return stage._load(stage._engine.variants[0])(sizes)


def test_results_that_alternate_have_a_graph_each(interpreted, run):
    x, results = torch.empty(8, 8), [torch.empty(8, 8), torch.empty(8, 8)]
    for result in results * 3:
        run([x.normal_().data_ptr()], [result.data_ptr()])
        assert distance(result, (x @ x.mT).softmax(-1)) < TOLERANCE
    assert (interpreted.graphs, interpreted.replays) == (2, 5)


def test_a_graph_follows_a_result_that_moves_at_every_step(interpreted, run):
    x, kept = torch.empty(8, 8), []
    for _ in range(6):
        kept.append((torch.empty(8, 8), (x.normal_() @ x.mT).softmax(-1)))
        run([x.data_ptr()], [kept[-1][0].data_ptr()])
    assert all(distance(*pair) < TOLERANCE for pair in kept)
    # Of the two kernels, only the softmax has to be updated.
    assert (interpreted.graphs, interpreted.replays, interpreted.updates) == (1, 5, 4)


def test_a_loop_may_keep_its_results_and_run_ahead_of_the_device(either_device):
    eager, wrapped = eager_and_wrapped(Decoder().to(either_device))
    batches = [tokens(device=either_device) for _ in range(6)]
    kept = []
    for model in (eager, wrapped):
        kept.append([])
        for ids in batches:
            model.zero_grad()
            (loss := model(ids, labels=ids)["loss"]).backward()
            kept[-1] += [loss.detach(), model.out.bias.grad]
    assert all(distance(*pair) < TOLERANCE for pair in zip(*kept[::-1], strict=True))


def test_a_later_call_may_bring_a_tensor_that_lies_otherwise(monkeypatch):
    runs, at = [], SegmentRunner.at
    monkeypatch.setattr(SegmentRunner, "at", lambda *given: runs.append(at(*given)) or runs[-1])
    ORTModule(Calls(lambda x: x.tanh()), strict=True)(torch.randn(4, 8))
    (run,) = runs
    for x in torch.randn(4, 8), torch.randn(8, 4).T, torch.randn(33)[1:].view(4, 8):
        assert distance(*run(x), x.tanh()) < TOLERANCE
