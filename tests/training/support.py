"""Small models, and comparisons with eager PyTorch."""

import copy

import torch
from torch import nn
from torch.nn import functional

from preheat.training import ORTModule

TOLERANCE = 1e-4
VOCABULARY = 53
MEANT_FOR_PYTORCH = {"view", "_unsafe_view", "t", "transpose", "permute", "slice", "select"}
MEANT_FOR_PYTORCH |= {"detach", "expand", "randint"}
"""Views and the drawing of seeds."""


class Calls(nn.Module):
    def __init__(self, function, **parameters):
        super().__init__()
        self.function = function
        self.own = nn.ParameterDict(parameters)

    def forward(self, *arguments):
        return self.function(*arguments, **self.own)


class Decoder(nn.Module):
    """One layer, whose embedding is also its output head."""

    def __init__(self, rate=0.0, *, checkpointed=False, width=32):
        super().__init__()
        self.rate, self.checkpointed = rate, checkpointed
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)

    def layer(self, x):
        q, k, v = self.mix(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        rate = self.rate * self.training
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        change = functional.gelu(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + functional.dropout(change, self.rate, self.training)

    def forward(self, tokens, *, labels=None):
        x = self.embedding(tokens)
        if self.checkpointed:
            x = torch.utils.checkpoint.checkpoint(self.layer, x, use_reentrant=False)
        else:
            x = self.layer(x)
        logits = functional.linear(x * 0.2, self.embedding.weight)
        if labels is None:
            return {"logits": logits}
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return {"logits": logits, "loss": loss}


def tokens(batch=3, length=7, device="cpu"):
    return torch.randint(VOCABULARY, (batch, length)).to(device)


def eager_and_wrapped(model, **options):
    """The model, and a wrapped copy of it."""
    return model, ORTModule(copy.deepcopy(model), **{"strict": True, **options})


def distance(given, expected):
    assert (given.shape, given.dtype) == (expected.shape, expected.dtype)
    gap = (given.detach().double() - expected.detach().double()).norm()
    return float(gap / expected.detach().double().norm().clamp_min(1e-30))


def assert_same_gradients(wrapped, eager, tolerance=TOLERANCE):
    pairs = zip(wrapped.named_parameters(), eager.parameters(), strict=True)
    for (name, ours), theirs in pairs:
        if theirs.grad is None:
            assert ours.grad is None, name
        else:
            assert distance(ours.grad, theirs.grad) < tolerance, name


def left_to_pytorch(wrapped):
    rows = [line for line in wrapped.explain().splitlines() if " PyTorch " in line]
    operators = {row.split()[-1] for row in rows}
    return {name for name in operators if MEANT_FOR_PYTORCH.isdisjoint(name.split("."))}


def graph_count(wrapped):
    return wrapped.explain().count("Graph ")
