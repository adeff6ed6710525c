"""The networks that are measured, with seeded random weights so that nothing is downloaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corpus.layout import Feeds

Shape = tuple[int, ...]
"""The free sizes of a call: the batch, and for text the sequence length."""


@dataclass(frozen=True)
class Network:
    architecture: str
    """A class in Transformers. Its default configuration is the full-size model."""
    output: str
    axes: tuple[str, ...]
    timed: tuple[Shape, ...]
    awkward: Shape
    """A shape that fills no tile: the exporter's example, and a case for accuracy."""


NETWORKS = {
    "resnet50": Network("ResNetForImageClassification", "logits", ("batch",), ((1,), (32,)), (3,)),
    "bert": Network(
        "BertModel", "pooler_output", ("batch", "sequence"), ((1, 128), (32, 128)), (3, 91)
    ),
    "vit-base": Network("ViTForImageClassification", "logits", ("batch",), ((1,), (8,)), (3,)),
}


def make_feeds(network: str, shape: Shape, dtype: str = "float32", padded: bool = False) -> Feeds:
    """Seeded inputs, alike in every `dtype`. With `padded`, rows of text get ever shorter."""
    rng = np.random.default_rng(shape)
    if "sequence" not in NETWORKS[network].axes:
        pixels = rng.standard_normal((*shape, 3, 224, 224), np.float32)
        return {"pixel_values": pixels.astype(dtype)}
    batch, sequence = shape
    lengths = sequence - padded * np.arange(batch) * sequence // batch
    mask = np.arange(sequence) < lengths[:, None]
    return {"input_ids": rng.integers(0, 30000, shape), "attention_mask": mask.astype(np.int64)}


def make_module(network: str, dtype: str, **config: Any) -> Any:
    """The PyTorch module. Every `dtype` holds the same weights, rounded."""
    import torch
    import transformers

    torch.manual_seed(0)
    architecture = getattr(transformers, NETWORKS[network].architecture)
    module = architecture(architecture.config_class(num_labels=1000, **config)).eval()
    with torch.no_grad():
        # Fresh biases are 0 and gains are 1. Exporters drop those, and errors in them go unseen.
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.02 * torch.randn_like(parameter))
    return module.to(getattr(torch, dtype))
