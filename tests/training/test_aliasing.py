"""Gradients, results and saved tensors share no memory that eager PyTorch's would not."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.training.support import (
    Calls,
    Decoder,
    assert_same_gradients,
    eager_and_wrapped,
    tokens,
)

SUMS = {
    "one view": lambda x, *, a, b: (x + (a[None] + b)).tanh(),
    "two views": lambda x, *, a, b: (x * (a.view(40) + b.view(40)).view(5, 8)).tanh(),
    "the incoming gradient": lambda x, *, a, b: x[:1] + a[None] + b.view(5, 8),
    "a changed input": lambda x, *, a, b: (x.mul_(2) + (a[None] + b)).tanh(),
}


def storage(x):
    return x.untyped_storage().data_ptr()


@pytest.mark.parametrize("name", SUMS)
def test_each_gradient_has_its_own_memory(name):
    eager, wrapped = eager_and_wrapped(
        Calls(SUMS[name], a=torch.randn(5, 8), b=torch.randn(1, 5, 8))
    )
    x = torch.randn(3, 5, 8)
    for _ in range(2):
        result = wrapped(x.clone())
        result.backward(incoming := torch.ones_like(result))
        assert len({*map(storage, (incoming, *(p.grad for p in wrapped.parameters())))}) == 3
    (2 * eager(x).sum()).backward()
    assert_same_gradients(wrapped, eager)


def test_equal_results_have_their_own_memory():
    def equal(x, *, weight):
        y = x * weight
        made = torch.zeros(4), torch.zeros(4), torch.tensor([1.0, 2.0])
        return y, y.clone(), y * 1, x + 0, y.half(), y.half(), weight.clone(), *made

    _, wrapped = eager_and_wrapped(Calls(equal, weight=torch.randn(4)))
    x = torch.randn(3, 4)
    tensors = [x, *wrapped.parameters(), *wrapped(x), *wrapped(x)]
    assert len({*map(storage, tensors)}) == len(tensors)


@pytest.mark.parametrize("options", [{"p": 0.0}, {"training": False}])
def test_noop_dropout_gives_its_input_itself(options):
    def idle(x, *, weight):
        y = x * weight
        functional.dropout(y, **options).mul_(2)
        return y, functional.dropout(y, **options)

    eager, wrapped = eager_and_wrapped(Calls(idle, weight=torch.randn(4)))
    x = torch.randn(3, 4)
    for model in (eager, wrapped):
        first, second = model(x)
        (first.mul_(3) + second.square()).sum().backward()
    assert_same_gradients(wrapped, eager)


def attention(x, mask, *, weight):
    q = (x.sin() * weight)[:, None]
    return functional.scaled_dot_product_attention(q, q, q, mask[:, None])


READERS = {
    "arithmetic": lambda x, _, *, weight: ((x * 2 + 1) * weight).tanh(),
    "a view": lambda x, _, *, weight: (x.mT[:, 1:].sin().mT * weight[1:]).tanh(),
    "a mask": lambda x, mask, *, weight: (x.cos() * weight).masked_fill(~mask, 0).tanh(),
    "a parameter": lambda x, _, *, weight: (x + weight).sin(),
    "a changed input": lambda x, mask, *, weight: (x * 2 + mask.logical_not_()) * weight,
    "attention's mask": attention,
    "attention's bias": lambda x, _, *, weight: attention(x, x, weight=weight),
}


@pytest.mark.parametrize("name", READERS)
def test_inputs_may_be_refilled_before_backward(name):
    eager, wrapped = eager_and_wrapped(Calls(READERS[name], weight=torch.randn(4)))
    x, mask = torch.randn(3, 4, 4), torch.rand(3, 4, 4) > 0.3
    eager(x, mask.clone()).square().sum().backward()
    loss = wrapped(x, mask).square().sum()
    x.numpy()[:] = torch.randn(3, 4, 4)
    mask.logical_not_()
    if name == "a parameter":
        wrapped.own["weight"].data.add_(1)
    loss.backward()
    assert_same_gradients(wrapped, eager)


def test_an_input_with_gaps_and_repeats_may_be_refilled():
    eager, wrapped = eager_and_wrapped(Calls(READERS["a view"], weight=torch.randn(4)))
    memory = torch.randn(5, 8)
    x = memory[:, ::2].expand(3, 5, 4)
    losses = [model(x, None).sum() for model in (eager, wrapped)]
    memory.zero_()
    sum(losses).backward()
    assert_same_gradients(wrapped, eager)


def test_results_may_be_changed_before_backward():
    eager, wrapped = eager_and_wrapped(Decoder())
    ids = tokens()
    changes = lambda x: x.detach().numpy().fill(0), lambda x: x.div_(2)
    for model, change in itertools.product((eager, wrapped), changes):
        given = model(ids, labels=ids)
        change(given["logits"])
        given["loss"].backward()
    assert_same_gradients(wrapped, eager)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_what_eager_saves_is_not_copied(checkpointed):
    class Layer(nn.Linear):
        def forward(self, x):
            if checkpointed:
                return torch.utils.checkpoint.checkpoint(self.layer, x, use_reentrant=False)
            return self.layer(x)

        def layer(self, x):
            return functional.linear(x, self.weight).sin()

    _, wrapped = eager_and_wrapped(Layer(4, 4, bias=False))
    x = torch.randn(3, 4, requires_grad=True)
    with torch.autocast("cpu", enabled=checkpointed):
        result = wrapped(x)
    assert {storage(x), storage(wrapped.weight)} <= {*map(storage, result.grad_fn.saved_tensors)}
