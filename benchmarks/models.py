"""Export the models that the benchmarks run, each to a folder with its inputs."""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.networks import NETWORKS, Shape, make_feeds, make_module
from benchmarks.processes import Failure, in_parallel
from corpus.export import export
from corpus.layout import Feeds, write_case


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
            from benchmarks.fused_bert import fused_bert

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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help="part of a name, such as bert")
    args = parser.parse_args()
    missing = [m for m in select(MODELS, args.names) if not (args.folder / m.name).exists()]
    jobs = [partial(write_case, args.folder / model.name, model.write) for model in missing]
    failed = False
    for model, failure in zip(missing, in_parallel(jobs, timeout=900), strict=True):
        print(f"{model.name}: {failure.reason if failure else 'written'}", flush=True)
        failed |= isinstance(failure, Failure)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
