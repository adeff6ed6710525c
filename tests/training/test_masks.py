"""Attention under additive masks, against PyTorch's plain formula."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.training.support import Calls, assert_same_gradients, distance, eager_and_wrapped


def attention(x, mask, *, weight, relative):
    q, k, v = (x @ weight).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v, mask + relative)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)], ids=str
)
def test_left_padding_under_any_mask_value(either_device, dtype, tolerance):
    model = Calls(attention, weight=torch.randn(16, 48) / 4, relative=torch.randn(2, 8, 8))
    eager, wrapped = eager_and_wrapped(model.to(either_device, dtype))
    x = torch.randn(2, 8, 16).to(either_device, dtype)
    hidden = torch.ones(2, 1, 8, 8, dtype=torch.bool, device=either_device).triu(1)
    hidden[0, ..., :4] = True
    for level in (torch.finfo(dtype).min, -1e30, -1e9, -30, -torch.inf):
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, level)
        ours = wrapped(x, mask)
        with sdpa_kernel(SDPBackend.MATH):
            theirs = eager(x, mask)
        assert distance(ours, theirs) < tolerance, level
        (ours.square().sum() + theirs.square().sum()).backward()
        assert_same_gradients(wrapped, eager, tolerance)
        eager.zero_grad()
        wrapped.zero_grad()
