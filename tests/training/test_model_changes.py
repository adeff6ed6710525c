"""A model that is changed after its first step goes on to do what it would in eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

from preheat.training import ORTModule, backend
from tests.training.support import TOLERANCE, distance


def network():
    """Its classes are new, so a test may change them."""

    class Activation(nn.Module):
        gain = 1.0

        def __init__(self):
            super().__init__()
            self.scale, self.shift = nn.Parameter(torch.ones(4)), nn.Buffer(torch.ones(4))

        def forward(self, x, power=1):
            return x.tanh() ** power * self.gain * self.scale + self.shift

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.act, self.last = nn.Linear(4, 4), Activation(), nn.Linear(4, 4)
            self.pool = nn.Identity()
            self.first.bias.requires_grad_(False)

        def forward(self, x):
            return self.last(self.pool(self.act(self.first(x))))

    torch.manual_seed(0)
    return Network()


def double_last(_module, *arguments):
    """A hook of any sort but a full backward one."""
    last = arguments[-1]
    return (last[0] * 2,) if isinstance(last, tuple) else last * 2


def double_gradient(_module, grads, _):
    return tuple(None if x is None else x * 2 for x in grads)


def hook_on_result(_module, _inputs, result):
    result.register_hook(lambda grad: grad * 3)


HOOKS = {
    "forward": lambda m: m.act.register_forward_hook(double_last),
    "forward pre": lambda m: m.act.register_forward_pre_hook(double_last),
    "with keywords": lambda m: m.act.register_forward_hook(double_last, with_kwargs=True),
    "backward": lambda m: m.act.register_full_backward_hook(double_gradient),
    "backward pre": lambda m: m.act.register_full_backward_pre_hook(double_last),
    "global forward": lambda _: every_module.register_module_forward_hook(double_last),
    "global forward pre": lambda _: every_module.register_module_forward_pre_hook(double_last),
    "global backward": lambda _: every_module.register_module_full_backward_hook(double_gradient),
    "activation": lambda m: m.act.register_forward_hook(hook_on_result),
    "parameter": lambda m: m.first.weight.register_hook(lambda grad: grad * 2),
}
CHANGES = {
    "unfreeze": lambda m: m.first.bias.requires_grad_(),
    "freeze": lambda m: m.last.weight.requires_grad_(False),
    "parameter's shape": lambda m: setattr(m.last.bias, "data", torch.ones(1)),
    "parameter's strides": lambda m: setattr(m.last.weight, "data", m.last.weight.data.t()),
    "parameter's type": lambda m: setattr(m.act.scale, "data", m.act.scale.data.half()),
    "buffer's shape": lambda m: m.act.shift.unsqueeze_(0).unsqueeze_(0).unsqueeze_(0),
    "default argument": lambda m: setattr(type(m.act).forward, "__defaults__", (2,)),
    "attribute": lambda m: setattr(m.act, "gain", 2.0),
    "submodule": lambda m: setattr(m, "act", nn.GELU()),
    "tie": lambda m: setattr(m.last, "weight", m.first.weight),
    "prune": lambda m: prune.l1_unstructured(m.first, "weight", 0.5),
    "parametrize": lambda m: parametrize.register_parametrization(m.first, "weight", nn.Tanh()),
    "submodule's forward": lambda m: setattr(m.act, "forward", torch.sin),
    "submodule's class": lambda m: setattr(type(m.act), "forward", lambda _, x: x.sin()),
    "submodule's type": lambda m: setattr(m.pool, "__class__", nn.Tanh),
    "submodule's call": lambda m: setattr(type(m.act), "__call__", lambda _, x: x.sin()),
    "model's forward": lambda m: setattr(m, "forward", m.first.forward),
    "model's class": lambda m: setattr(type(m), "forward", lambda self, x: self.first(x)),
}


def step(model):
    model.zero_grad()
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    (result := model(x)).square().sum().backward()
    return [result, x.grad, *(p.grad for p in model.parameters())]


def assert_same_step(compiled, model):
    for ours, theirs in zip(step(compiled), step(model), strict=True):
        assert ours is None if theirs is None else distance(ours, theirs) < TOLERANCE


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_is_added_and_removed(name, monkeypatch):
    # PyTorch remembers which sort of global backward hook was last used.
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    wrapped = ORTModule(model := network(), strict=True)
    step(wrapped)
    with HOOKS[name](model):
        assert_same_step(wrapped, model)
    assert_same_step(wrapped, model)


def test_a_hook_is_replaced_by_one_that_runs_first():
    wrapped = ORTModule(model := network(), strict=True)
    model.act.register_forward_hook(double_last)

    def shift(_module, _inputs, result):
        return result + 1

    for prepend in (False, True):
        with model.act.register_forward_hook(shift, prepend=prepend):
            assert_same_step(wrapped, model)


@pytest.mark.parametrize("name", CHANGES)
def test_the_model_is_changed(name):
    wrapped = ORTModule(model := network(), strict=True)
    for _ in range(2):  # Guards take their short cuts from the second check on.
        step(wrapped)
    CHANGES[name](model)
    assert_same_step(wrapped, model)


@pytest.mark.parametrize("name", ["forward", "unfreeze", "buffer's shape", "submodule's type"])
def test_the_back_end_notices_a_change_too(name):
    compiled = torch.compile(model := network(), backend=backend.preheat, options={"strict": True})
    for _ in range(2):
        step(compiled)
    (HOOKS | CHANGES)[name](model)
    assert_same_step(compiled, model)
