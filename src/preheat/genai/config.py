"""genai_config.json: as users may change it, and as the rest of the package reads it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from preheat.api.option_text import OptionText
from preheat.errors import Misuse
from preheat.genai.folder import CONFIG, check_folder, parse_object, read_json

_T = TypeVar("_T")
_SESSION = "model.decoder.session_options"
ROPE_OFFSET_OPTIONS = ("multiRotaryCacheConcatOffset", "multi_rotary_cache_concat_offset")
"""WebGPU's and TensorRT-RTX's names for `DecoderIO.long_rope_offset`."""
_MOST_LAYERS, _MOST_HEADS, _WIDEST_HEAD, _MOST_THREADS, _MOST_TOKENS = (
    4096,
    4096,
    4096,
    4096,
    2**31 - 1,
)


class Config:
    """A folder's configuration. Changes apply to the models that are made from it afterwards."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_folder(Path(path))
        self._folder = Path(path).absolute()
        self._json = read_json(self._folder, CONFIG)
        self._provider_options = _provider_options(self._json, str(self._folder / CONFIG))
        self._providers: list[str] = []
        """Those that the user has named. What the folder was built for decides nothing."""

    def clear_providers(self) -> None:
        """As in onnxruntime-genai, this leaves the CPU."""
        self._providers = ["cpu"]

    def append_provider(self, name: str) -> None:
        name = _provider_name(name)
        self._providers = [*(x for x in self._providers if x not in ("cpu", name)), name]

    def set_provider_option(self, provider: str, key: str, value: str) -> None:
        self._provider_options.setdefault(_provider_name(provider), {})[key] = value
        if _provider_name(provider) not in self._providers:
            self.append_provider(provider)

    def overlay(self, json_text: str) -> None:
        """Merge this JSON into the configuration."""
        changes = parse_object(json_text, "The overlay")
        for name, options in _provider_options(changes, "The overlay").items():
            self.append_provider(name)
            self._provider_options.setdefault(name, {}).update(options)
        self._json = _merged(self._json, changes)


@dataclass(frozen=True)
class DecoderIO:
    """The names of the decoder's inputs and outputs, and the sizes that its graph leaves free."""

    ids: str
    mask: str
    positions: str
    logits: str
    pasts: tuple[str, ...]
    presents: tuple[str, ...]
    kv_heads: int
    head_size: int
    long_rope_offset: int = 0
    """Where the long RoPE table starts, if the graph leaves the choice of table to a provider."""


@dataclass(frozen=True)
class Description:
    """A configuration, checked and frozen."""

    folder: Path
    kind: str
    filename: str
    vocabulary: int
    context_length: int
    bos: int
    eos: tuple[int, ...]
    pad: int
    wiring: DecoderIO
    search: Mapping[str, Any]
    session: Mapping[str, Any]
    threads: int
    """Of the CPU. 0 leaves the choice to preheat."""

    @classmethod
    def of(cls, config: Config) -> Description:
        def refusal(found: object, path: str, rule: str) -> Misuse:
            fault = "lacks" if found is None else f"has {found!r:.60} for"
            return Misuse(f"{config._folder / CONFIG} {fault} {path}, which must be {rule}.")

        def field(path: str, kind: type[_T], default: _T | None = None) -> _T:
            found = _look_up(config._json, path)
            if not isinstance(value := default if found is None else found, kind):
                raise refusal(found, path, kind.__name__)
            return value

        def number(path: str, least: int, most: int, default: int | None = None) -> int:
            if not least <= (value := field(path, int, default)) <= most:
                raise refusal(value, path, f"from {least} to {most}")
            return int(value)

        def name(path: str, default: str) -> str:
            if not (value := field(f"model.decoder.{path}", str, default)):
                raise refusal(value, f"model.decoder.{path}", "the name of a tensor")
            return value

        def caches(role: str, prefix: str) -> tuple[str, ...]:
            parts = ("key", "value")
            patterns = [name(f"{role}_{x}_names", f"{prefix}.%d.{x}") for x in parts]
            layers = range(number("model.decoder.num_hidden_layers", 1, _MOST_LAYERS))
            return tuple(x.replace("%d", str(layer)) for layer in layers for x in patterns)

        kind = field("model.type", str)
        if extra := sorted(
            {"embedding", "encoder", "speech", "vision"} & config._json["model"].keys()
        ):
            raise Misuse(
                f"{config._folder} is a {kind} model, with a part for {extra[0]}. "
                "preheat.genai runs only models that are a single decoder of text."
            )
        listed = _look_up(config._json, "model.eos_token_id")
        eos = (
            tuple(listed)
            if isinstance(listed, list) and listed
            else (field("model.eos_token_id", int),)
        )
        if not all(type(x) is int and abs(x) <= _MOST_TOKENS for x in eos):
            raise refusal(listed, "model.eos_token_id", "the number of a token, or a list of them")
        filename = field("model.decoder.filename", str)
        # Another name could be a bundle's, and nothing in a folder is trusted to run.
        if not (filename.lower().endswith(".onnx") and filename.isprintable()):
            raise refusal(filename, "model.decoder.filename", "the name of an .onnx file")
        heads = number("model.decoder.num_attention_heads", 1, _MOST_HEADS, 1)
        wiring = DecoderIO(
            ids=name("inputs.input_ids", "input_ids"),
            # A model need not have these two, so their names may be blank.
            mask=field("model.decoder.inputs.attention_mask", str, "") or "attention_mask",
            positions=field("model.decoder.inputs.position_ids", str, "") or "position_ids",
            logits=name("outputs.logits", "logits"),
            pasts=caches("inputs.past", "past_key_values"),
            presents=caches("outputs.present", "present"),
            kv_heads=number("model.decoder.num_key_value_heads", 1, _MOST_HEADS, heads),
            head_size=number("model.decoder.head_size", 1, _WIDEST_HEAD),
            long_rope_offset=_long_rope_offset(config._provider_options),
        )
        inputs = (wiring.ids, wiring.mask, wiring.positions, *wiring.pasts)
        [(commonest, uses)] = Counter([*inputs, wiring.logits, *wiring.presents]).most_common(1)
        if uses > 1:
            raise Misuse(f"{config._folder / CONFIG} gives the name {commonest!r} to two tensors.")
        return cls(
            config._folder,
            kind,
            filename=filename,
            vocabulary=number("model.vocab_size", 1, _MOST_TOKENS),
            context_length=number("model.context_length", 1, _MOST_TOKENS),
            bos=number("model.bos_token_id", -_MOST_TOKENS, _MOST_TOKENS, 0),
            eos=eos,
            pad=number("model.pad_token_id", -_MOST_TOKENS, _MOST_TOKENS, eos[0]),
            wiring=wiring,
            search=dict(field("search", dict, {})),
            session=dict(field(_SESSION, dict, {})),
            threads=number(f"{_SESSION}.intra_op_num_threads", 0, _MOST_THREADS, 0),
        )


def _provider_options(tree: Any, subject: str) -> dict[str, dict[str, str]]:
    listed = _look_up(tree, path := f"{_SESSION}.provider_options") or []
    if not isinstance(listed, list) or not all(
        isinstance(entry, dict) and all(isinstance(x, dict) for x in entry.values())
        for entry in listed
    ):
        example = '[{"cuda": {"device_id": "0"}}]'
        raise Misuse(f"{subject} has {listed!r:.60} for {path}, which must be like {example}.")
    return {_provider_name(name): dict(x) for entry in listed for name, x in entry.items()}


def _long_rope_offset(by_provider: Mapping[str, Mapping[str, str]]) -> int:
    """It describes the graph, so it holds whichever provider runs the model."""
    for provider, given in by_provider.items():
        for key in ROPE_OFFSET_OPTIONS:
            if offset := OptionText(provider, given).count(key):
                return offset
    return 0


def _provider_name(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _look_up(tree: Any, path: str) -> Any:
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
