"""The GPU benchmarks' models: each network in each float type, as an ONNX file with inputs."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpus.export import export
from corpus.layout import Feeds
from corpus.synthetic.networks import NETWORKS, Shape, make_feeds, make_module


@dataclass(frozen=True)
class Model:
    network: str
    dtype: str
    fused: bool = False

    @property
    def name(self) -> str:
        return f"{self.network}-{self.dtype}" + "-fused" * self.fused

    def feeds(self, shape: Shape, padded: bool = False) -> Feeds:
        feeds = make_feeds(self.network, shape, self.dtype, padded)
        return {name: x.astype(np.int32) for name, x in feeds.items()} if self.fused else feeds

    def write(self, path: Path, **config: Any) -> list[Feeds]:
        """Write the ONNX file and return its inputs. `config` departs from the full size."""
        network = NETWORKS[self.network]
        module = make_module(self.network, self.dtype, **config)
        example = self.feeds(network.awkward, padded=True)
        if self.fused:
            from corpus.synthetic.fused_bert import fused_bert

            weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
            layers, heads = module.config.num_hidden_layers, module.config.num_attention_heads
            path.write_bytes(fused_bert(weights, layers, heads).SerializeToString())
        else:
            export(module, path, example, [network.output], network.axes)
        return [*map(self.feeds, network.timed), example]


TIMED = [Model(name, dtype) for name in ("resnet50", "bert") for dtype in ("float32", "float16")]
FUSED = [Model("bert", dtype, fused=True) for dtype in ("float32", "float16")]
MODELS = [*TIMED, *FUSED, Model("vit-base", "float32")]


def select(models: list[Model], words: list[str]) -> list[Model]:
    """The models whose name holds one of `words`, or all of them if there are no words."""
    for word in words:
        if not any(word in model.name for model in models):
            sys.exit(f"No model matches {word!r}. Choose from {[model.name for model in models]}.")
    return [model for model in models if not words or any(word in model.name for word in words)]
