"""The cases, and where they are kept."""

from __future__ import annotations

import os
from pathlib import Path

from corpus import exported, published
from corpus.layout import Builder, write_case

CASES: dict[str, Builder] = {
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


def error_limit(name: str) -> float:
    """In relative L2. basic-pitch takes the logarithm of a spectrum, which magnifies rounding."""
    return 1e-3 if name == "basic-pitch" else 1e-4


def fetch(name: str) -> Path:
    """The case's folder, built if it is missing. `ImportError` means that a tool is absent."""
    root = os.environ.get("PREHEAT_CORPUS_DIR") or Path.home() / ".cache" / "preheat-corpus"
    folder = Path(root, name)
    if not folder.exists():
        write_case(folder, CASES[name])
    return folder
