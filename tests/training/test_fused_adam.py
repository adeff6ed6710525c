"""FusedAdam beside PyTorch's optimizers. Without a GPU, its kernels are interpreted."""

import contextlib
import copy
import io

import pytest
import torch

from preheat.training import AdamWMode, FusedAdam, adam, adam_steps
from tests.conftest import NO_GPU

TORCH = {"adam_w_mode": AdamWMode.ADAMW_TORCH}


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu" or not NO_GPU:
        return request.param
    driver = request.getfixturevalue("fake_driver")
    monkeypatch.setattr(driver, "_check", lambda *_, **__: None)  # The memory is PyTorch's.
    monkeypatch.setattr(adam_steps.triton, "build", lambda kernels, target: dict.fromkeys(kernels))
    stream, tables = driver.create_stream(), []

    class Interpreted(adam_steps.GpuStep):
        _current = contextlib.nullcontext

        def _upload(self, table):
            tables.append(table)
            return table, stream

        def __call__(self, *arguments):
            super().__call__(*arguments)
            driver.synchronize(stream)

    monkeypatch.setattr(driver, "foreign_stream", lambda given: given)
    monkeypatch.setattr(
        adam, "step_for", lambda at, kind: Interpreted(at, adam_steps.OWN_TYPES[kind])
    )
    return "cpu"


def parameters(device, dtype=torch.float32):
    """Scalar, empty, longer than a block, transposed, and not aligned."""
    torch.manual_seed(0)
    made = [
        torch.randn(shape, dtype=dtype).to(device)
        for shape in ((), (0, 3), (4500,), (5, 7), (2100,))
    ]
    return [torch.nn.Parameter(x) for x in (*made[:3], made[3].T, made[4][1:])]


def grouped(some):
    return [{"params": some[:3]}, {"params": some[3:], "lr": 0.03, "weight_decay": 0, "eps": 0.1}]


def give_gradients(optimizer, iteration, factor=1):
    """One parameter goes without at each iteration."""
    random = torch.Generator().manual_seed(iteration)
    for number, x in enumerate(every(optimizer)):
        grad = torch.randn(x.shape, generator=random).to(x) * factor
        x.grad = None if number == (iteration + 2) % 5 else grad


def every(optimizer):
    return [x for group in optimizer.param_groups for x in group["params"]]


def train(optimizer, iterations):
    for iteration in iterations:
        give_gradients(optimizer, iteration)
        optimizer.step()
    return every(optimizer)


@pytest.mark.parametrize(("mode", "peer"), [(0, torch.optim.Adam), (2, torch.optim.AdamW)])
def test_groups_schedules_and_missing_gradients_match_pytorch(device, mode, peer):
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}
    ours = FusedAdam(grouped(parameters(device)), adam_w_mode=mode, **options)
    theirs = peer(grouped(parameters(device)), **options)
    for optimizer in (ours, theirs):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for iteration in range(4):
            train(optimizer, [iteration])
            schedule.step()
    torch.testing.assert_close(every(ours), every(theirs))
    states = (x.state_dict()["state"] for x in (ours, theirs))
    torch.testing.assert_close(*states, check_device=False)


@pytest.mark.parametrize("corrects", [True, False])
def test_the_default_mode_adds_eps_first_and_decays_last(device, corrects):
    x = torch.nn.Parameter(torch.tensor([1.0], dtype=torch.float64, device=device))
    optimizer = FusedAdam([x], 0.5, corrects, (0.5, 0.75), eps=1.0, weight_decay=0.2)
    x.grad = torch.full_like(x, 4)
    optimizer.step()
    mean, square = 2, 4
    rate = 0.5 * (0.25**0.5 / 0.5 if corrects else 1)
    assert x.item() == pytest.approx((1 - rate * mean / (square**0.5 + 1)) * 0.9, 1e-12)
    optimizer.step()
    before, mean, square = (1 - rate * 2 / 3) * 0.9, 3, 7
    rate = 0.5 * ((1 - 0.75**2) ** 0.5 / 0.75 if corrects else 1)
    assert x.item() == pytest.approx((before - rate * mean / (square**0.5 + 1)) * 0.9, 1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_parameters_are_rounded_once(device, dtype):
    ours = FusedAdam(parameters(device, dtype), lr=0.1, **TORCH)
    wide = [torch.nn.Parameter(x.detach().float()) for x in every(ours)]
    train(ours, [1])
    for x, narrow in zip(wide, every(ours), strict=True):
        x.grad = None if narrow.grad is None else narrow.grad.float()
    torch.optim.AdamW(wide, lr=0.1, eps=1e-6, weight_decay=0).step()
    found, wanted = (torch.cat([x.flatten() for x in some]) for some in (every(ours), wide))
    torch.testing.assert_close(found, wanted.to(dtype))
    # A last bit of float32 decides a rounding only where that is nearly a tie.
    assert (found != wanted.to(dtype)).float().mean() < 0.005


def test_a_grad_scaler_unscales_and_skips_overflows(device):
    ours = FusedAdam(parameters(device), weight_decay=0.1, adam_w_mode=0, eps=0.1)
    theirs = torch.optim.Adam(parameters(device), weight_decay=0.1, eps=0.1)
    for optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler(device, init_scale=64)
        for iteration in range(4):
            scale = scaler.scale(torch.ones((), device=device))
            give_gradients(optimizer, iteration, scale * (torch.inf if iteration == 1 else 1))
            if iteration == 3:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
    torch.testing.assert_close(every(ours), every(theirs))
    steps = ([float(x.state[p]["step"]) for p in every(x)] for x in (ours, theirs))
    assert next(steps) == next(steps)


@pytest.mark.parametrize(
    ("first", "second"),
    [(FusedAdam, FusedAdam), (torch.optim.AdamW, FusedAdam), (FusedAdam, torch.optim.AdamW)],
)
def test_training_resumes_from_a_checkpoint(first, second):
    def make(kind, some):
        return kind(some, lr=0.1, weight_decay=0.1, **(TORCH if kind is FusedAdam else {}))

    straight = make(first, parameters("cpu"))
    resumed = make(second, copy.deepcopy(train(straight, range(2))))
    torch.save(straight.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    resumed = copy.deepcopy(resumed)
    torch.testing.assert_close(train(resumed, range(2, 4)), train(straight, range(2, 4)))


def test_state_follows_a_parameter_that_changes_type():
    x = torch.nn.Parameter(torch.ones(40))
    optimizer = FusedAdam([x], lr=0.25, **TORCH)
    for dtype in (torch.float32, torch.float64):
        x.data = x.data.to(dtype)
        x.grad = torch.ones_like(x)
        optimizer.step()
    torch.testing.assert_close(x.data, torch.full_like(x, 0.5), atol=1e-5, rtol=0)


def test_autograd_sees_the_update_and_closures_run():
    x = torch.nn.Parameter(torch.ones(3))
    optimizer, stale = FusedAdam([x], set_grad_none=False), (x * x).sum()
    assert optimizer.step(lambda: x.sum().backward() or 7) == 7
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()
    optimizer.zero_grad()
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"amsgrad": True}, "amsgrad"),
        ({"lr": -1}, "lr"),
        ({"betas": (1, 0)}, "betas"),
        ({"adam_w_mode": 3}, "AdamWMode"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        FusedAdam(parameters("cpu"), **options)


@pytest.mark.parametrize(
    ("data", "grad", "cause"),
    [
        (torch.ones(4), torch.ones(4).to_sparse(), "sparse"),
        (torch.ones(8)[::2], torch.ones(4), "gaps"),
        (torch.ones(4, dtype=torch.cfloat), torch.ones(4, dtype=torch.cfloat), "real floats"),
    ],
)
def test_bad_tensors_are_named(data, grad, cause):
    x = torch.nn.Parameter(data)
    x.grad = grad
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        FusedAdam([x]).step()
