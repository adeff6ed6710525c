"""Cases exported from PyTorch checkpoints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from corpus.export import export, export_function
from corpus.layout import Array, Feeds
from corpus.reference import reference_outputs
from corpus.samples import SENTENCES, photos, token_feeds, voices


def resnet50(path: Path) -> list[Feeds]:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = [{"pixel_values": photos((batch, 224, 224))} for batch in (1, 8, 3)]
    export(model, path, inputs[2], ["logits"], ["batch"])
    return inputs


def vit_base(path: Path) -> list[Feeds]:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    half = (0.5, 0.5, 0.5)
    inputs = [{"pixel_values": photos((batch, 224, 224), half, half)} for batch in (1, 8, 3)]
    export(model, path, inputs[2], ["logits"], ["batch"])
    return inputs


def bert_base(path: Path) -> list[Feeds]:
    from transformers import AutoModel

    repo = "google-bert/bert-base-uncased"
    inputs = token_feeds(repo, ["input_ids", "attention_mask", "token_type_ids"])
    outputs = ["last_hidden_state", "pooler_output"]
    export(AutoModel.from_pretrained(repo), path, inputs[1], outputs, ["batch", "sequence"])
    return inputs


def distilbert_sst2(path: Path) -> list[Feeds]:
    from transformers import AutoModelForSequenceClassification

    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    inputs = token_feeds(repo, ["input_ids", "attention_mask"])
    model = AutoModelForSequenceClassification.from_pretrained(repo)
    export(model, path, inputs[1], ["logits"], ["batch", "sequence"], torchscript_opset=14)
    return inputs


def whisper_tiny_encoder(path: Path) -> list[Feeds]:
    from transformers import AutoFeatureExtractor, AutoModel

    repo = "openai/whisper-tiny"
    extractor = AutoFeatureExtractor.from_pretrained(repo)
    inputs = []
    for batch, seconds in ((1, 30), (4, 11), (2, 3)):
        clips = list(voices(batch, 16000 * seconds))
        features = extractor(clips, sampling_rate=16000, return_tensors="np")["input_features"]
        inputs.append({"input_features": features.astype(np.float32)})
    encoder = AutoModel.from_pretrained(repo).get_encoder()
    export(encoder, path, inputs[2], ["last_hidden_state"], ["batch"])
    return inputs


def distilgpt2(path: Path) -> list[Feeds]:
    """One graph for prefill and decode. Each prefill is followed by a step on its real KV cache."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    repo = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(repo)
    layers, heads = model.config.n_layer, model.config.n_head
    slots = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    past_names = [f"past_key_values.{slot}" for slot in slots]

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def blank_cache(batch: int, length: int) -> list[Array]:
        shape = batch, heads, length, model.config.n_embd // heads
        return [np.zeros(shape, np.float32) for _ in slots]

    def step(ids: Array, past: list[Array]) -> Feeds:
        start, (batch, length) = past[0].shape[2], ids.shape
        return {
            "input_ids": ids,
            "attention_mask": np.ones((batch, start + length), np.int64),
            "position_ids": np.tile(np.arange(start, start + length), (batch, 1)),
            **dict(zip(past_names, past, strict=True)),
        }

    free = {name: {0: "batch", 2: "past"} for name in past_names}
    free |= {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids")}
    free["attention_mask"] = {0: "batch", 1: "total"}
    example = step(np.ones((2, 3), np.int64), blank_cache(2, 5))
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    export_function(model, forward, path, example, outputs, free)

    text = np.array(AutoTokenizer.from_pretrained(repo)(" ".join(SENTENCES * 2))["input_ids"])
    prefills = [
        step(text[: batch * length].reshape(batch, length), blank_cache(batch, 0))
        for batch, length in ((1, 128), (2, 19))
    ]
    inputs = []
    for prefill, (logits, *cache) in zip(prefills, reference_outputs(path, prefills), strict=True):
        inputs += [prefill, step(logits[:, -1:].argmax(-1), cache)]
    return inputs
