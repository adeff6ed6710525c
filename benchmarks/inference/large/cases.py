"""The cases: published architectures in float16, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inference.unseen.architectures import from_diffusers, from_transformers
from benchmarks.inference.unseen.export import randomise
from corpus.export import export_function
from corpus.layout import Feeds, write_case

_VOCABULARY = 1000


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[[], Any]
    draw: Callable[[np.random.Generator], Feeds]
    free_axes: tuple[str, ...] = ()
    """The leading axes of every input that the export leaves free. The peer is always static."""

    @property
    def feeds(self) -> Feeds:
        return self.draw(np.random.default_rng(0))

    def inputs(self, dtype: Any) -> dict[str, Any]:
        """The feeds as PyTorch's tensors, on the device."""
        import torch

        tensors = {name: torch.from_numpy(x).to(device()) for name, x in self.feeds.items()}
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}

    def module(self) -> Any:
        """In float16, and the same in every process."""
        import torch

        torch.manual_seed(0)
        with torch.device(device()), torch.no_grad():
            module = self.build().eval()
            hooks = randomise(module)
            module(**self.inputs(torch.float32))
        for hook in hooks:
            hook.remove()
        return module.half().requires_grad_(False)

    def export(self, folder: Path) -> None:
        def write(path: Path) -> list[Feeds]:
            module, feeds = self.module().cpu(), self.feeds
            free = {name: dict(enumerate(self.free_axes)) for name in feeds}

            def forward(*inputs: Any) -> tuple[Any]:
                return (module(**dict(zip(feeds, inputs, strict=True)))[0],)

            export_function(module, forward, path, feeds, ["output"], free, external_data=True)
            return []

        if not folder.exists():
            write_case(folder, write)


def device() -> str:
    """Without a GPU, the benchmark is a dry run on the CPU."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _noise(rng: np.random.Generator, *shape: int) -> Any:
    return rng.standard_normal(shape, np.float32).astype(np.float16)


def _images(batch: int, rng: np.random.Generator) -> Feeds:
    return {"pixel_values": _noise(rng, batch, 3, 224, 224)}


def _tokens(batch: int, length: int, rng: np.random.Generator) -> Feeds:
    return {"input_ids": rng.integers(5, _VOCABULARY, (batch, length))}


def _padded_tokens(batch: int, length: int, rng: np.random.Generator) -> Feeds:
    """Little is padding, so that skipping it earns nothing."""
    mask = np.arange(length) < length - rng.integers(1, 16, (batch, 1))
    return _tokens(batch, length, rng) | {"attention_mask": mask.astype(np.int64)}


def _latents(rng: np.random.Generator) -> Feeds:
    return {
        "sample": _noise(rng, 2, 4, 64, 64),
        "timestep": np.array([500], np.float16),
        "encoder_hidden_states": _noise(rng, 2, 77, 768),
    }


_resnet = from_transformers("ResNetForImageClassification", num_labels=1000)
_LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
_bert = from_transformers("BertModel")
_bert_large = from_transformers("BertModel", **_LARGE)
_gpt2 = from_transformers("GPT2Model", use_cache=False)
_llama = from_transformers(
    "LlamaModel",
    vocab_size=_VOCABULARY,
    num_hidden_layers=3,
    num_key_value_heads=8,
    intermediate_size=14336,
    use_cache=False,
)
_unet = from_diffusers("UNet2DConditionModel", sample_size=64, cross_attention_dim=768)

HEADLINE = {
    "resnet50-1": Case("ResNet-50, batch 1", _resnet, partial(_images, 1)),
    "resnet50-32": Case("ResNet-50, batch 32", _resnet, partial(_images, 32)),
    "resnet50-256": Case("ResNet-50, batch 256", _resnet, partial(_images, 256)),
    "bert-base-1x128": Case("BERT-base, 1x128", _bert, partial(_padded_tokens, 1, 128)),
    "bert-base-32x128": Case("BERT-base, 32x128", _bert, partial(_padded_tokens, 32, 128)),
    "bert-large-32x512": Case("BERT-large, 32x512", _bert_large, partial(_padded_tokens, 32, 512)),
    "llama-4x2048": Case("Three layers of Llama-8B, 4x2048", _llama, partial(_tokens, 4, 2048)),
    "unet-2": Case("Stable Diffusion 1.5's UNet, batch 2", _unet, _latents),
}
"""The cases of the geometric mean."""

_TEXT_AXES = "batch", "length"
CASES = HEADLINE | {
    "free-bert-large": Case(
        "BERT-large, with free batch and length",
        _bert_large,
        partial(_padded_tokens, 32, 512),
        _TEXT_AXES,
    ),
    "free-llama": Case(
        "Llama, with free batch and length, and a padding mask",
        _llama,
        partial(_padded_tokens, 4, 2048),
        _TEXT_AXES,
    ),
    "gpt2-8x1024": Case("GPT-2, 8x1024", _gpt2, partial(_tokens, 8, 1024)),
}
