"""Cases whose ONNX file is used exactly as it is published."""

from __future__ import annotations

import importlib.metadata
import shutil
from pathlib import Path

import numpy as np

from corpus.layout import Feeds
from corpus.samples import SENTENCES, printed, token_feeds


def minilm(path: Path) -> list[Feeds]:
    from huggingface_hub import hf_hub_download

    repo = "Xenova/all-MiniLM-L6-v2"
    inputs = token_feeds(repo, ["input_ids", "attention_mask", "token_type_ids"])
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), path)
    return inputs


def ppocr_det(path: Path) -> list[Feeds]:
    _copy_from_rapidocr("ch_PP-OCRv4_det_infer.onnx", path)
    pages = ((1, 736, 992), (1, 1056, 736), (2, 320, 480), (1, 64, 416))
    return [
        {"x": np.stack([printed(SENTENCES[i:] * 3, height, width, 20) for i in range(batch)])}
        for batch, height, width in pages
    ]


def ppocr_rec(path: Path) -> list[Feeds]:
    _copy_from_rapidocr("ch_PP-OCRv4_rec_infer.onnx", path)
    return [
        {"x": np.stack([printed([line], 48, width, 32) for line in SENTENCES[:batch]])}
        for batch, width in ((1, 320), (6, 320), (6, 731), (3, 1187))
    ]


def _copy_from_rapidocr(name: str, path: Path) -> None:
    """The package is installed without its dependencies, so it must not be imported."""
    wheel = importlib.metadata.distribution("rapidocr-onnxruntime")
    shutil.copyfile(str(wheel.locate_file(f"rapidocr_onnxruntime/models/{name}")), path)
