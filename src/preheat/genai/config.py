"""genai_config.json: as users may change it, and as the rest of the package reads it."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from preheat.errors import Misuse
from preheat.genai.folder import CONFIG, check_folder, parse_object, read_json

_T = TypeVar("_T")


class Config:
    """A folder's configuration. Changes apply to the models that are made from it afterwards."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_folder(Path(path))
        self._folder = Path(path).absolute()
        self._json = read_json(self._folder, CONFIG)
        listed = self._session_options.get("provider_options", [])
        self._provider_options: dict[str, dict[str, str]] = {
            _provider_name(name): dict(options) for x in listed for name, options in x.items()
        }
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
        self._json = _merged(self._json, changes)
        path = "model.decoder.session_options.provider_options"
        for entry in _look_up(changes, path) or []:
            for name, options in entry.items():
                self.append_provider(name)
                self._provider_options.setdefault(_provider_name(name), {}).update(options)

    @property
    def _session_options(self) -> Mapping[str, Any]:
        return _look_up(self._json, "model.decoder.session_options") or {}


@dataclass(frozen=True)
class Wiring:
    """The names of the decoder's inputs and outputs, and the sizes that its graph leaves free."""

    ids: str
    mask: str
    positions: str
    logits: str
    pasts: tuple[str, ...]
    presents: tuple[str, ...]
    kv_heads: int
    head_size: int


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
    wiring: Wiring
    search: Mapping[str, Any]

    @classmethod
    def of(cls, config: Config) -> Description:
        def field(path: str, kind: type[_T], default: _T | None = None) -> _T:
            found = _look_up(config._json, path)
            if not isinstance(value := default if found is None else found, kind):
                fault = "lacks" if found is None else f"has {found!r} for"
                raise Misuse(
                    f"{config._folder / CONFIG} {fault} {path}, which must be {kind.__name__}."
                )
            return value

        def caches(role: str, prefix: str) -> tuple[str, ...]:
            parts = ("key", "value")
            patterns = [
                field(f"model.decoder.{role}_{x}_names", str, f"{prefix}.%d.{x}") for x in parts
            ]
            layers = range(field("model.decoder.num_hidden_layers", int))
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
        heads = field("model.decoder.num_attention_heads", int, 1)
        wiring = Wiring(
            ids=field("model.decoder.inputs.input_ids", str, "input_ids"),
            mask=field("model.decoder.inputs.attention_mask", str, "attention_mask"),
            positions=field("model.decoder.inputs.position_ids", str, "position_ids"),
            logits=field("model.decoder.outputs.logits", str, "logits"),
            pasts=caches("inputs.past", "past_key_values"),
            presents=caches("outputs.present", "present"),
            kv_heads=field("model.decoder.num_key_value_heads", int, heads),
            head_size=field("model.decoder.head_size", int),
        )
        return cls(
            config._folder,
            kind,
            filename=field("model.decoder.filename", str),
            vocabulary=field("model.vocab_size", int),
            context_length=field("model.context_length", int),
            bos=field("model.bos_token_id", int, 0),
            eos=eos,
            pad=field("model.pad_token_id", int, eos[0]),
            wiring=wiring,
            search=copy.deepcopy(field("search", dict, {})),
        )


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
