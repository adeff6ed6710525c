"""Copies between PyTorch's tensors and NumPy's arrays, bfloat16 included."""

from __future__ import annotations

import numpy as np
import torch

from preheat.dtypes import Array, DType

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
TORCH_TYPES = {DType[name.upper()]: getattr(torch, name) for name in _NAMES.split()}
OWN_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def to_array(tensor: torch.Tensor) -> Array:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    array: Array = flat.view(torch.uint8).numpy().view(OWN_TYPES[tensor.dtype].numpy)
    return array.reshape(tuple(tensor.shape))


def to_tensor(array: Array, device: str) -> torch.Tensor:
    dtype = TORCH_TYPES[DType.of(array)]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    flat = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return flat.view(dtype).view(array.shape).to(device)
