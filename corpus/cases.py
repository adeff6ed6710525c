"""The cases, and where they are kept."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from corpus import exported, language, optimized, published, quantized, tabular
from corpus.layout import MODEL, Builder, write_case

NETWORKS: dict[str, Builder] = {
    "resnet50": exported.resnet50,
    "bert-base": exported.bert_base,
    "distilbert-sst2": exported.distilbert_sst2,
    "vit-base": exported.vit_base,
    "distilgpt2": exported.distilgpt2,
    "whisper-tiny-encoder": exported.whisper_tiny_encoder,
    "minilm": published.minilm,
    "ppocr-det": published.ppocr_det,
    "ppocr-rec": published.ppocr_rec,
    "silero-vad": published.silero_vad,
    "silero-vad-sequence": published.silero_vad_sequence,
    "basic-pitch": published.basic_pitch,
}
QUANTIZED: dict[str, Builder] = {
    "minilm-int8": published.minilm_int8,
    "resnet50-qdq": lambda path: quantized.resnet50_qdq(path, fetch("resnet50") / MODEL),
}
TABULAR: dict[str, Builder] = {
    "sklearn-pipeline": tabular.sklearn_pipeline,
    "lightgbm": tabular.lightgbm,
    "xgboost": tabular.xgboost,
}
CASES = NETWORKS | QUANTIZED | TABULAR
# One bit of rounding changes their whole output, so no error limit can hold them.
CHAOTIC: dict[str, Builder] = {"kokoro": published.kokoro, "kokoro-int8": published.kokoro_int8}
# ONNX Runtime runs them only on a GPU, so they are held to PyTorch.
OPTIMIZED: dict[str, Builder] = {"unet-optimized": optimized.unet_optimized}
# GenAI folders. They are slow to build, and so are built only when named.
LANGUAGE: dict[str, Builder] = {
    "smollm2-int4": lambda path: language.smollm2(path, "cpu"),
    "smollm2-int4-cuda": lambda path: language.smollm2(path, "cuda"),
    "phi35-tiny": lambda path: language.phi35_tiny(path, "cpu"),
    "phi35-tiny-cuda": lambda path: language.phi35_tiny(path, "cuda"),
    "phi35-tiny-dml": lambda path: language.phi35_tiny(path, "dml"),
}
MIXTURES: dict[str, Builder] = {
    "gpt-oss-tiny": lambda path: language.mixture_tiny(path, "gpt_oss", "fp32"),
    "lfm2-moe-tiny": lambda path: language.mixture_tiny(path, "lfm2_moe", "fp32"),
    "lfm2-moe-tiny-int4": lambda path: language.mixture_tiny(path, "lfm2_moe", "int4"),
}
# Encoder-decoders, and Optimum's layout.
SEQ2SEQ: dict[str, Builder] = {
    "whisper-tiny-genai": language.whisper_tiny,
    **{
        f"{name}-optimum": partial(language.from_optimum, model=model)
        for name, model in {
            "whisper-tiny": "openai/whisper-tiny",
            "t5-small": "google-t5/t5-small",
            "bart-large-cnn": "facebook/bart-large-cnn",
            **{f"{x}-tiny": x for x in ("bart", "marian", "t5", "gpt2", "llama")},
        }.items()
    },
}
GENERATIVE = LANGUAGE | MIXTURES | SEQ2SEQ

_LOOSER_LIMITS = {
    "basic-pitch": 1e-3,  # The logarithm of a spectrum magnifies rounding.
    # Rounding can move an activation by a whole code. ONNX Runtime's own results with and without
    # its optimiser are 9% and 0.7% apart.
    "minilm-int8": 0.2,
    "resnet50-qdq": 0.02,
}


def error_limit(name: str) -> float:
    """The relative L2 error that a case is allowed."""
    return _LOOSER_LIMITS.get(name, 1e-4)


def location(name: str) -> Path:
    """The case's folder, whether or not it has been built."""
    root = os.environ.get("PREHEAT_CORPUS_DIR") or Path.home() / ".cache" / "preheat-corpus"
    return Path(root, name)


def fetch(name: str) -> Path:
    """The case's folder, built if it is missing. `ImportError` means that a tool is absent."""
    folder = location(name)
    if not folder.exists():
        write_case(folder, (CASES | CHAOTIC | OPTIMIZED | GENERATIVE)[name])
    return folder
