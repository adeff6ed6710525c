"""Reading what an encoder-decoder is to translate, summarise or transcribe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from preheat.dtypes import Array
from preheat.errors import Misuse
from preheat.genai.core.sequence import Source
from preheat.genai.folder.config import ModelConfig
from preheat.genai.prompts import Prompt, read_prompt
from preheat.genai.tokenizer import as_ids

IDS, DECODER_IDS, MASK = "input_ids", "decoder_input_ids", "attention_mask"
FEATURES = ("audio_features", "input_features")
"""onnxruntime-genai's name, and Transformers'."""
_FLOAT16_EXPONENT = 0x7C00


class Inputs(NamedTuple):
    """The start of a batch's generation."""

    prompt: Prompt
    """For the decoder."""
    sources: list[Source]
    """One for each row, or none if the model is only a decoder."""


def input_names(model_config: ModelConfig) -> tuple[str, ...]:
    if (source := model_config.source) is None:
        return (IDS,)
    return (IDS, DECODER_IDS, *FEATURES) if source.is_audio else (IDS, DECODER_IDS, MASK)


def check_names(names: Mapping[str, Any], model_config: ModelConfig) -> None:
    known = input_names(model_config)
    if unknown := [name for name in names if name not in known]:
        raise Misuse(f"The model takes only {', '.join(known)}, and no input {unknown[0]!r}.")


def read_inputs(given: Mapping[str, Any], batch: int, model_config: ModelConfig) -> Inputs:
    """`input_ids` are the source if that is a text, and otherwise the decoder's prompt."""
    check_names(given, model_config)
    source, ids, prompt = model_config.source, given.get(IDS), given.get(DECODER_IDS)
    if source and source.is_audio:
        ids = ids if prompt is None else prompt
    if ids is None:
        raise Misuse(f"The inputs have no {IDS}.")
    if source is None:
        return Inputs(read_prompt(ids, batch, model_config), [])
    if source.is_audio:
        if (features := next((given[x] for x in FEATURES if x in given), None)) is None:
            raise Misuse(f"The model needs {FEATURES[0]}. Give set_inputs what its processor made.")
        if len(sources := read_features(features, model_config)) != batch:
            raise Misuse(
                f"There are features for {len(sources)} recordings, but batch_size is {batch}. "
                "Set that to their number, with set_search_options."
            )
        return Inputs(read_prompt(ids, batch, model_config), sources)
    prompt = np.full((batch, 1), source.decoder_start) if prompt is None else prompt
    sources = read_texts(ids, batch, model_config, given.get(MASK))
    return Inputs(read_prompt(prompt, batch, model_config), sources)


def read_texts(
    tokens: Any, batch: int, model_config: ModelConfig, mask: Any = None
) -> list[Source]:
    """Each row of a batch of tokens, without its padding."""
    assert model_config.source
    ids, is_padding = read_prompt(tokens, batch, model_config)
    if mask is not None:
        if (mask := as_ids(mask)).size != ids.size or not mask.reshape(ids.shape).any(1).all():
            raise Misuse(f"{MASK} must have the shape of {IDS}, and a 1 in every row.")
        is_padding = mask.reshape(ids.shape) == 0
    rows = [row[~padding] for row, padding in zip(ids, is_padding, strict=True)]
    if (longest := max(map(len, rows))) > (most := model_config.source.max_length):
        raise Misuse(f"The text has {longest} tokens, but the model reads {most}. Shorten it.")
    return [Source(row, len(row)) for row in rows]


def read_features(features: Any, model_config: ModelConfig) -> list[Source]:
    """Each row of `[recordings, channels, frames]`, copied."""
    if not (model_config.source and model_config.source.is_audio):
        raise Misuse(f"{model_config.folder} is a {model_config.kind} model, which takes no audio.")
    array = np.asarray(features)
    if array.ndim != 3 or not array.size or array.dtype.kind != "f":
        raise Misuse(
            "Audio features must be floats of shape (recordings, channels, frames), "
            f"not {array.dtype} of shape {array.shape}."
        )
    if not all(map(_is_finite, array)):
        raise Misuse("The audio features hold NaN or infinity.")
    return [Source.of_features(row.copy()) for row in array]


def _is_finite(x: Array) -> bool:
    if x.dtype == np.float16:  # NumPy tests these one at a time, but integers a vector at a time.
        return bool((x.view(np.uint16) & _FLOAT16_EXPONENT).max() < _FLOAT16_EXPONENT)
    return bool(np.isfinite(x).all())
