"""Tensors reach a plan wherever they lie, and CUDA graphs follow those that move."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from preheat.runtime.gpu import stream_launcher
from preheat.runtime.gpu.discovery import open_driver
from preheat.training import ORTModule, memory_pool
from preheat.training.segments import SegmentRunner
from tests.training.support import TOLERANCE, Calls, Decoder, distance, eager_and_wrapped, tokens


@pytest.fixture
def run(interpreted, bound):
    """Launches a matmul and a softmax of 8 by 8, from one address to another."""
    ORTModule(Calls(lambda x: (x @ x.mT).softmax(-1)), strict=True)(torch.randn(8, 8))
    ((stage, sizes),) = bound
    scratch = torch.empty(1 << 16, dtype=torch.uint8)
    stage._device._bytes = lambda count: scratch
    return stage._device.load(stage._engine.variants[0])(sizes)


@pytest.mark.parametrize(("few_nodes", "graphs"), [(0, 2), (1, 1)])
def test_results_that_alternate_have_a_graph_each_unless_few_nodes_differ(
    interpreted, run, monkeypatch, few_nodes, graphs
):
    monkeypatch.setattr(stream_launcher, "_FEW_NODES", few_nodes)
    x, results = torch.empty(8, 8), [torch.empty(8, 8), torch.empty(8, 8)]
    for result in results * 3:
        run([x.normal_().data_ptr()], [result.data_ptr()])
        assert distance(result, (x @ x.mT).softmax(-1)) < TOLERANCE
    assert (interpreted.graphs, interpreted.replays) == (graphs, 5)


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


@pytest.mark.parametrize("changes_input", [False, True])
def test_small_tensors_are_pooled_unless_the_caller_gets_them(monkeypatch, changes_input):
    pooled, saved = [], []
    monkeypatch.setattr(
        memory_pool, "allocate", lambda _, make: pooled.append(make()) or pooled[-1]
    )
    monkeypatch.setattr(memory_pool, "MOST_BYTES", 1024)

    def forward(x, count, weight, bias):
        if changes_input:
            count += 1
        y = nn.functional.dropout(x @ weight + bias).softmax(-1)
        return y.square().sum(), y.detach().amax(0)[1:]

    own = {"weight": nn.Parameter(torch.randn(32, 32)), "bias": nn.Parameter(torch.randn(32))}
    model, x = ORTModule(Calls(forward, **own), strict=True), torch.randn(4, 32)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = model(x, torch.zeros(()))
    results[0].backward()

    def memory(tensors):
        return {x.untyped_storage().data_ptr() for x in tensors}

    in_pool = memory(x.detach() for x in tree_leaves(pooled))
    assert {x.dtype for x in saved} >= {torch.float32, torch.int64}, "activations and a seed"
    assert memory([*saved, own["bias"].grad]) - memory([x, *own.values()]) <= in_pool
    assert in_pool.isdisjoint(memory([*results, own["weight"].grad]))


def test_a_pool_that_cannot_grow_gives_way_to_the_usual_allocator(monkeypatch):
    pools = []

    @contextlib.contextmanager
    def use_mem_pool(pool, _device):
        pools.append(pool)
        try:
            yield
        finally:
            pools.pop()

    def make():
        if pools:
            raise torch.OutOfMemoryError
        return "made"

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "use_mem_pool", use_mem_pool)
    monkeypatch.setattr(memory_pool, "_pool", lambda _: "pool")
    assert memory_pool.allocate(torch.device("cuda"), pools.copy) == ["pool"]
    assert memory_pool.allocate(torch.device("cuda"), make) == "made"


@pytest.mark.gpu
def test_kept_losses_move_few_nodes(monkeypatch):
    driver, updates, builds = type(open_driver(0)), [], []
    update, build = driver.update_graph, driver.build_graph
    monkeypatch.setattr(driver, "update_graph", lambda *x: updates.append(len(x[2])) or update(*x))
    monkeypatch.setattr(driver, "build_graph", lambda *x, **y: builds.append(x) or build(*x, **y))
    layers = [x for _ in range(12) for x in (nn.Linear(64, 64), nn.Dropout(), nn.LayerNorm(64))]
    model = nn.Sequential(*layers, Calls(lambda x: x.tanh().mean())).cuda()
    model, x, kept = ORTModule(model, strict=True), torch.randn(16, 64, device="cuda"), []
    for step in range(40):
        if step == 8:
            assert builds
            del updates[:], builds[:]
        (loss := model(x)).backward()
        model.zero_grad()
        kept += [loss.detach(), loss.detach().clone()]
    assert torch.stack(kept).isfinite().all()
    # Those that write the loss or read its tangent, out of about a hundred.
    assert 0 < max(updates) <= 8
    assert not builds


def test_a_later_call_may_bring_a_tensor_that_lies_otherwise(monkeypatch):
    runs, at = [], SegmentRunner.at
    monkeypatch.setattr(SegmentRunner, "at", lambda *given: runs.append(at(*given)) or runs[-1])
    ORTModule(Calls(lambda x: x.tanh()), strict=True)(torch.randn(4, 8))
    (run,) = runs
    for x in torch.randn(4, 8), torch.randn(8, 4).T, torch.randn(33)[1:].view(4, 8):
        assert distance(*run(x), x.tanh()) < TOLERANCE
