"""Masks are made again in the backward pass, and have to be the forward pass's."""

import pytest
import torch
from torch.nn import functional as f

from preheat.training import ORTModule
from tests.training.support import (
    TOLERANCE,
    Calls,
    Decoder,
    assert_same_gradients,
    distance,
    tokens,
)

RATE = 0.3


def is_near(share, expected, count):
    return abs(share - expected) < 5 * (expected * (1 - expected) / count) ** 0.5


def test_the_rate_holds_and_the_gradient_has_the_same_mask(either_device):
    wrapped = ORTModule(Calls(lambda x: (f.dropout(x, RATE), f.dropout(x, RATE))), strict=True)
    x = torch.ones(64, 500, device=either_device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        first, second = wrapped(x)
    later, _ = wrapped(x)
    assert sum(t.numel() for t in saved) == 2, "a seed for each, and no mask"
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - RATE)])
    assert is_near((first == 0).float().mean(), RATE, x.numel())
    for other in (second, later, first.roll(1, 0), first.roll(1, 1)):
        assert is_near(((first == 0) & (other == 0)).float().mean(), RATE**2, x.numel())
    (first + 2 * second).sum().backward()
    assert distance(x.grad, first + 2 * second) < TOLERANCE


def test_attention_drops_the_same_weights_in_both_passes(either_device):
    def attend(q, k, v):
        return f.scaled_dot_product_attention(q, k, v, dropout_p=RATE) * 1

    q, k = (torch.randn(2, 3, 32, 32).to(either_device).requires_grad_() for _ in range(2))
    v = torch.eye(32, device=either_device).repeat(2, 3, 1, 1).requires_grad_()
    weights = ORTModule(Calls(attend), strict=True)(q, k, v)  # With these values, it gives them.
    assert is_near((weights == 0).float().mean(), RATE, weights.numel())
    expected = ((q @ k.mT / 32**0.5).softmax(-1) * (weights != 0) / (1 - RATE)) @ v
    assert distance(weights, expected) < TOLERANCE
    tangent = torch.randn_like(expected)
    grads = (torch.autograd.grad(x, (q, k, v), tangent) for x in (weights, expected))
    assert max(distance(*pair) for pair in zip(*grads, strict=True)) < TOLERANCE


def test_a_seed_decides_the_masks_and_checkpointing_keeps_them(best_device):
    ids, models, losses = tokens(device=best_device), [], []
    for checkpointed in (False, True):
        torch.manual_seed(1)
        model = ORTModule(Decoder(RATE, checkpointed=checkpointed).to(best_device), strict=True)
        (loss := model(ids, labels=ids)["loss"]).backward()
        models.append(model)
        losses.append(loss)
    assert distance(*losses) < TOLERANCE
    assert_same_gradients(*models)
    assert models[0](ids, labels=ids)["loss"] != losses[0]
