"""Embeds each line of a folder's text files on a Ray cluster, and writes Parquet files.

    pip install ".[ray]" tokenizers
    hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
    ray start --head
    python examples/embed_folder.py minilm/onnx/model.onnx minilm/tokenizer.json notes/ vectors/

On several machines, all must see the two folders. Only this one needs the model and the tokenizer.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray
from tokenizers import Tokenizer

from preheat.distributed import Predictor

MOST_TOKENS = 256


class Embedder(Predictor):
    def __init__(self, bundle: Any, tokenizer: Tokenizer) -> None:
        super().__init__(bundle)
        self.tokenizer = tokenizer
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        lines = self.tokenizer.encode_batch(list(batch["text"]))
        ids = np.array([line.ids for line in lines], np.int64)
        mask = np.array([line.attention_mask for line in lines], np.int64)
        columns = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = super().__call__(columns)["last_hidden_state"]
        total = (states * mask[..., None].astype(states.dtype)).sum(axis=1)
        return {**batch, "embedding": total / np.linalg.norm(total, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "tokenizer", "texts", "vectors"):
        parser.add_argument(name, type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", metavar="sm_90", help="give each worker a GPU of this kind")
    options = parser.parse_args()

    if not ray.is_initialized():
        ray.init(address="auto")
    bundle = Predictor.compile(options.model, targets=[options.gpu] if options.gpu else None)
    ray.data.read_text(options.texts, include_paths=True).map_batches(
        Embedder,
        fn_constructor_args=[bundle, Tokenizer.from_file(options.tokenizer)],
        batch_size=64,
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_gpus=1 if options.gpu else 0,
    ).write_parquet(options.vectors)


if __name__ == "__main__":
    main()
