"""Autograd sees the gradient between two results of one graph, as it does in eager PyTorch."""

import gc
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from preheat.training import backward
from tests.training.support import (
    TOLERANCE,
    Calls,
    Decoder,
    assert_same_gradients,
    distance,
    eager_and_wrapped,
    graph_count,
    tokens,
)


def residual(x, *, a, b):
    first = (x @ a).tanh()
    second = first + (first * b).sin() + x
    aside = (first @ a).cos()
    return first, aside, x > 0, second, (second * first * b).mean()


def running_mean(x, *, a, b):
    results = residual(x.clone(), a=a, b=b)
    x.detach().mul_(0.5)
    return results


def changed_input(x, *, a, b):
    y = (x.clone() @ a).tanh()
    x.mul_(y)
    return y, (x * b).sin().sum()


def views(x, *, a, b):
    hidden = (x[None] @ a).view(3, 2, 2)
    pooled = hidden[:, 0]
    later = (pooled.sum() + hidden.flatten(1) * b).sin()
    return pooled, hidden, later[1:], later[:1], x[0], later[1:].square().sum()


def views_of_a_result(x, *, a, b):
    y = ((first := x @ a) * b).sin()
    row = y[0]
    return first, y, row, (row * b).sum() + y.square().sum()


def chunks(x, *, a, b):
    y = (x @ a) * b
    left, right = y.chunk(2, 1)
    return y, left, right, (left * right).sum()


def repeated(x, *, a, b):
    y = ((first := x @ a) * b).sin()
    aside = first.cos()
    return first, y, functional.dropout(y, 0.0), aside, aside.float(), y.square().sum()


def complex_numbers(x, *, a, b):
    spectrum = torch.fft.fft(y := x @ a)
    filtered = spectrum * b
    return y, spectrum, filtered, filtered.abs().sum() + spectrum.abs().sum()


def checkpointed(x, *, a, b):
    first, second = checkpoint(lambda x: (y := x @ a, (y * b).sin()), x, use_reentrant=False)
    return first, second, (first * second).sum()


def side_effect(x, *, a, b):
    torch.ops.aten._print("")
    return residual(x, a=a, b=b)


def hooked_inside(x, *, a, b):
    y = x @ a
    y.register_hook(lambda grad: grad * 3)
    y.register_hook(lambda grad: grad + b.detach())
    (z := y * b).register_hook(lambda grad: grad.flip(0))
    (loss := z.sin().sum()).register_hook(lambda grad: grad - 4)
    return y.float(), loss


def hooked_and_changed(x, *, a, b):
    (y := x @ a).register_hook(lambda grad: grad + 1)
    y += b
    y.register_hook(lambda grad: grad * 3)
    return y, (y * b).sin().sum()


MODELS = [
    residual,
    running_mean,
    changed_input,
    views,
    views_of_a_result,
    chunks,
    repeated,
    complex_numbers,
    checkpointed,
    side_effect,
    hooked_inside,
]


def run(model):
    """The input's leaf, and each differentiable tensor that the caller holds, the loss last."""
    model.zero_grad()
    leaf = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    results = model(x := leaf * 2)
    return leaf, [x, *(y for y in results if y.requires_grad)]


def penalty(tensors):
    return sum((n + 1) * x.abs().square().sum() for n, x in enumerate(tensors))


def by_grad(tensors):
    first = torch.autograd.grad(tensors[-1], tensors, allow_unused=True, retain_graph=True)
    second = torch.autograd.grad(penalty(tensors), tensors, retain_graph=True)
    tensors[-1].backward()
    return [*first, *second]


def by_retain_grad(tensors):
    for x in tensors:
        x.retain_grad()
    penalty(tensors).backward()
    return [x.grad for x in tensors]


def by_hooks(tensors):
    seen = {}
    for n, x in enumerate(tensors):
        x.register_hook(lambda grad, n=n: seen.setdefault(n, grad) * (n + 2))
    tensors[-1].backward()
    return [*map(seen.get, range(len(tensors)))]


def by_one_hook(tensors):
    tensors[1].register_hook(lambda grad: grad.flip(0))
    penalty(tensors[2:]).backward()
    return []


def assert_same(ours, theirs):
    for n, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        assert (x is None) == (y is None), n
        if y is not None:
            torch.testing.assert_close(x, y, rtol=TOLERANCE, atol=TOLERANCE, msg=str(n))


@pytest.mark.parametrize("function", MODELS)
def test_every_way_to_see_a_gradient_gives_eagers(function):
    eager, wrapped = eager_and_wrapped(Calls(function, a=torch.randn(4, 4), b=torch.randn(4)))
    for observe in (by_grad, by_retain_grad, by_hooks, by_one_hook):
        seen = []
        for model in (wrapped, eager):
            leaf, tensors = run(model)
            seen.append([*tensors, *observe(tensors), leaf.grad])
        assert_same(*seen)
        assert_same_gradients(wrapped, eager)
    assert graph_count(wrapped)


def test_logits_and_their_loss(either_device):
    eager, wrapped = eager_and_wrapped(Decoder().to(either_device))
    ids, seen = tokens(device=either_device), []
    for model in (wrapped, eager):
        logits, loss = model(ids, labels=ids).values()
        (grad,) = torch.autograd.grad(loss + logits.square().mean(), logits)
        logits.backward(grad)
        seen.append(grad)
    assert distance(*seen) < TOLERANCE
    assert_same_gradients(wrapped, eager)


def test_the_usual_step_is_not_split_and_holds_no_logits(monkeypatch):
    monkeypatch.delattr(backward.aten, "split")
    eager, wrapped = eager_and_wrapped(Decoder())
    ids = tokens()
    for model in (wrapped, eager):
        logits, loss = model(ids, labels=ids).values()
        logits.register_hook(print).remove()
        loss.register_hook(lambda grad: grad * 2)
        held = weakref.ref(logits)
        del logits
        assert held() is None
        loss.backward()
    assert_same_gradients(wrapped, eager)


def test_a_hook_outlives_its_tensor_and_a_stored_graph_keeps_its_levels():
    model, ids = Decoder(), tokens()
    for _ in range(2):
        torch.compiler.reset()
        model.zero_grad()
        eager, wrapped = eager_and_wrapped(model)
        for each in (wrapped, eager):
            given = each(ids, labels=ids)
            given.pop("logits").register_hook(lambda grad: grad.clamp(min=0))
            given["loss"].backward()
        assert_same_gradients(wrapped, eager)


@pytest.mark.parametrize("function", [residual, running_mean])
def test_the_model_may_be_inside_a_checkpoint(function):
    eager, wrapped = eager_and_wrapped(Calls(function, a=torch.randn(4, 4), b=torch.randn(4)))
    x = torch.randn(3, 4)
    for model in (wrapped, eager):
        first, *_, loss = checkpoint(lambda y, m=model: m(y.clone()), x, use_reentrant=False)
        first.register_hook(lambda grad: grad * 2)
        loss.backward()
    assert_same_gradients(wrapped, eager)


@pytest.mark.parametrize("function", [residual, running_mean])
def test_a_call_is_freed_without_the_garbage_collector(function):
    _, wrapped = eager_and_wrapped(Calls(function, a=torch.randn(4, 4), b=torch.randn(4)))
    run(wrapped)
    gc.disable()
    try:
        _, tensors = run(wrapped)
        call = weakref.ref(tensors[-1].grad_fn.node.call)
        torch.autograd.grad(tensors[-1], tensors[1])
        assert not call()._passes
        del tensors
        assert call() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:preheat could not compile")
def test_a_result_is_hooked_and_changed_inside_the_model():
    model = Calls(hooked_and_changed, a=torch.randn(4, 4), b=torch.randn(4))
    eager, wrapped = eager_and_wrapped(model, strict=False)
    assert_same(*(by_hooks(run(each)[1]) for each in (wrapped, eager)))
    assert_same_gradients(wrapped, eager)


@pytest.mark.parametrize("function", [residual, running_mean])
def test_a_hook_on_a_result_that_the_caller_has_changed(function):
    eager, wrapped = eager_and_wrapped(Calls(function, a=torch.randn(4, 4), b=torch.randn(4)))
    for model in (wrapped, eager):
        aside = run(model)[1][2]
        aside /= 4
        aside.register_hook(lambda grad: grad + 1)
        aside.sum().backward()
    assert_same_gradients(wrapped, eager)


def test_views_still_share_their_history():
    eager, wrapped = eager_and_wrapped(
        Calls(views_of_a_result, a=torch.randn(4, 4), b=torch.randn(4))
    )
    for model in (wrapped, eager):
        _, (_, _, y, row, _) = run(model)
        row.mul_(3)
        y.square().sum().backward()
    assert_same_gradients(wrapped, eager)


def test_a_tangent_may_have_other_strides_than_a_view_needs():
    layer = Calls(lambda x, *, w: functional.conv1d(x, w).view(2, 2, 3, 5), w=torch.randn(6, 1, 1))
    eager, wrapped = eager_and_wrapped(layer)
    x, grad = torch.randn(2, 1, 5), torch.randn(2, 3, 2, 5).transpose(1, 2)
    for model in (wrapped, eager):
        model(x).backward(grad)
    assert_same_gradients(wrapped, eager)
