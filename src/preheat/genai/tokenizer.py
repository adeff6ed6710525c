"""Text to tokens and back, with the folder's tokenizer.json."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from preheat.dtypes import Array
from preheat.errors import Misuse
from preheat.genai.config import Config, Description
from preheat.genai.folder import member

if TYPE_CHECKING:
    from preheat.genai.model import Model
    from preheat.genai.templates import ChatTemplates


class Tensor:
    def __init__(self, array: Any) -> None:
        self._array = np.asarray(array)

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)


class Tokenizer:
    def __init__(self, model: Model | Config | str | os.PathLike[str]) -> None:
        given = Config(model) if isinstance(model, str | os.PathLike) else model
        self._description = (
            Description.of(given) if isinstance(given, Config) else given._description
        )
        path, library = (
            member(self._description.folder, "tokenizer.json"),
            _from_extra("tokenizers"),
        )
        try:
            self._inner = library.Tokenizer.from_file(str(path))
        except Exception as error:  # noqa: BLE001 - the library has no class of its own
            raise Misuse(f"Cannot read {path}: {error}. Download it again.") from None
        self._inner.no_padding()
        self._inner.no_truncation()
        self._options = {"add_special_tokens": False, "skip_special_tokens": True}

    @property
    def bos_token_id(self) -> int:
        return self._description.bos

    @property
    def eos_token_ids(self) -> Array:
        return np.array(self._description.eos, np.int32)

    @property
    def pad_token_id(self) -> int:
        return self._description.pad

    def update_options(self, **options: object) -> None:
        """`add_special_tokens` and `skip_special_tokens`, each "true" or "false"."""
        for name, value in options.items():
            if name not in self._options or str(value).lower() not in ("true", "false", "1", "0"):
                known = " and ".join(self._options)
                raise Misuse(f"Cannot set {name} to {value!r}. {known} are 'true' or 'false'.")
            self._options[name] = str(value).lower() in ("true", "1")

    def encode(self, text: str) -> Array:
        encoded = self._inner.encode(text, add_special_tokens=self._options["add_special_tokens"])
        return np.array(encoded.ids, np.int32)

    def encode_batch(self, texts: Sequence[str]) -> Tensor:
        """Padded on the right."""
        rows = list(map(self.encode, texts))
        padded = np.full((len(rows), max(map(len, rows), default=0)), self.pad_token_id, np.int32)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        return Tensor(padded)

    def decode(self, tokens: Any) -> str:
        if ((ids := as_ids(tokens).ravel()) < 0).any():
            raise Misuse(f"The token {ids.min()} is not in the vocabulary.")
        return str(self._inner.decode(ids.tolist(), self._options["skip_special_tokens"]))

    def decode_batch(self, tokens: Tensor | Iterable[Any]) -> list[str]:
        rows = np.atleast_2d(tokens.as_numpy()) if isinstance(tokens, Tensor) else tokens
        return list(map(self.decode, rows))

    def to_token_id(self, text: str) -> int:
        if (token := self._inner.token_to_id(text)) is not None:
            return int(token)
        if len(ids := self._inner.encode(text, add_special_tokens=False).ids) != 1:
            raise Misuse(f"{text!r} is {len(ids)} tokens, and not one.")
        return int(ids[0])

    def apply_chat_template(
        self,
        messages: str | Sequence[Any],
        *,
        template_str: str | None = None,
        tools: str | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """`messages` and `tools` are JSON text. The messages may also be a list."""
        return self._templates.render(messages, template_str, tools, add_generation_prompt)

    def create_stream(self) -> TokenizerStream:
        return TokenizerStream(self)

    @cached_property
    def _templates(self) -> ChatTemplates:
        _from_extra("jinja2")
        from preheat.genai.templates import ChatTemplates

        return ChatTemplates(self._description.folder)


class TokenizerStream:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._inner, self._skips = tokenizer._inner, tokenizer._options["skip_special_tokens"]
        self._restart()

    def decode(self, token: int) -> str:
        """The text that this token adds, which is none in the middle of a character."""
        if (token := int(token)) < 0:
            raise Misuse(f"The token {token} is not in the vocabulary.")
        try:
            return self._step(self._inner, token) or ""
        except Exception:  # noqa: BLE001 - bytes that are not UTF-8 have spoiled what went before
            self._restart()
            return "\N{REPLACEMENT CHARACTER}" + (self._step(self._inner, token) or "")

    def _restart(self) -> None:
        from tokenizers.decoders import DecodeStream

        self._step = DecodeStream(skip_special_tokens=self._skips).step


def as_ids(tokens: Any) -> Array:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise Misuse(
            "The rows of tokens differ in length. Pad them, as encode_batch does."
        ) from None
    if ids.size and ids.dtype.kind not in "iu":
        raise Misuse(f"Tokens must be integers, not {ids.dtype}. Tokenizer.encode makes them.")
    return np.atleast_1d(ids).astype(np.int64)


def _from_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Misuse(
            f"{module} is not installed. Install preheat with its `genai` extra."
        ) from None
