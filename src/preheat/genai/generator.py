"""`Generator`: the prefill and decode loop that users drive, a token at a time."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np

from preheat.api.providers import CPU, CUDA
from preheat.dtypes import Array
from preheat.errors import Misuse
from preheat.genai.beams import BeamSearch
from preheat.genai.loading import LoadedModel
from preheat.genai.params import GeneratorParams
from preheat.genai.prompts import read_prompt
from preheat.genai.search import Sampling, Search
from preheat.genai.sequence import TokenSequence
from preheat.genai.tokenizer import as_ids
from preheat.runtime.hooks import RunHooks


class Generator:
    """One generation, for one thread at a time. Any number of generators may share a model."""

    def __init__(self, model: LoadedModel, params: GeneratorParams) -> None:
        self._model_config, options = model._model_config, params._options
        prompt = params.input_ids
        if prompt is not None and (ids := as_ids(prompt)).ndim == 2:
            options = options.changed({"batch_size": len(ids)})
        options.check(self._model_config.context_length)
        if parallel := model._network.parallel:
            options = parallel.with_one_seed(options)
        self._options, self._sequence = options, TokenSequence(model._decoders, options)
        self._device, self._profile = model._network.device, model._profile
        self._is_sharded = model._network.parallel is not None
        self._search: Search | None = None
        self._rewound_token: Array | None = None
        """The token after a rewind's last, which comes back unless others are appended."""
        self._ends_on_rewound_token = False
        """Whether that token reaches max_length, and so is all that the next step can give."""
        self._is_terminated = False
        if prompt is not None:
            self.append_tokens(prompt)

    def append_tokens(self, tokens: Any) -> None:
        """Add a prompt, or more of one, and prefill it."""
        options, sequence = self._options, self._sequence
        ids, is_padding = read_prompt(tokens, options.batch_size, self._model_config)
        if sequence.rows > 1 and sequence.length:
            raise Misuse(
                "A batch or a beam search takes one prompt. Call rewind_to(0) to start again."
            )
        if (total := sequence.length + ids.shape[1]) > options.max_length:
            context = self._model_config.context_length
            limit = f"the model's context is {context}. Shorten the text"
            if total <= context:
                limit = f"max_length is {options.max_length}. Raise that, or shorten the text"
            raise Misuse(f"The prompt would make {total} tokens, but {limit}.")
        before = sequence.length
        sequence.extend(*(x.repeat(options.num_beams, axis=0) for x in (ids, is_padding)))
        try:
            with self._hooks():
                sequence.compute()
        except BaseException:
            sequence.rewind(before)
            raise
        self._rewound_token, self._ends_on_rewound_token = None, False
        if self._search:
            self._search.restart()
        else:
            kind = BeamSearch if options.num_beams > 1 else Sampling
            self._search = kind(sequence, options, self._model_config)
        self._search.next_tokens[:] = sequence.tokens[:, total - 1]

    def generate_next_token(self) -> None:
        search, sequence = self._started(), self._sequence
        if sequence.length < self._options.max_length:
            if self._profile:
                with self._hooks():
                    search.advance()
            else:
                search.advance()
        elif self._ends_on_rewound_token:
            search.next_tokens[:] = sequence.tokens[:, -1]
            self._ends_on_rewound_token = False
        else:
            raise Misuse(f"The text has reached max_length, which is {self._options.max_length}.")

    def is_done(self) -> bool:
        has_ended = self._search is not None and self._search.has_ended
        return has_ended or self._sequence.length >= self._options.max_length or self._is_terminated

    def get_next_tokens(self) -> Array:
        """The latest token of each row. The one that ends the last row is in no sequence."""
        if self._search is None:
            raise _no_prompt()
        return self._search.next_tokens.copy()

    def get_sequence(self, index: int) -> Array:
        """With its prompt. A beam search has `num_return_sequences` for each prompt, best first."""
        count = self._options.batch_size * self._options.num_return_sequences
        if not 0 <= index < count:
            raise Misuse(f"There is no sequence {index}: they are numbered from 0 to {count - 1}.")
        return self._search.sequence(index) if self._search else np.empty(0, np.int32)

    def token_count(self) -> int:
        return self._sequence.length

    def get_logits(self) -> Array:
        """For the next token, before any penalty: float32 of shape (rows, 1, vocabulary)."""
        self._started()
        self._sequence.compute()
        return self._device.read(self._sequence.decoder.logits)[:, None].copy()

    def set_logits(self, logits: Any) -> None:
        """The next token is chosen from these."""
        self._started()
        target, given = self._sequence.decoder.logits, np.asarray(logits, np.float32)
        if given.size != target.size:
            raise Misuse(f"The logits have shape {given.shape}, but {target.shape} are needed.")
        self._sequence.compute()
        self._device.write(target, given.reshape(target.shape))

    def rewind_to(self, new_length: int) -> None:
        """Keep that many tokens. Unless others are appended, generating restores the next one."""
        sequence, length = self._sequence, operator.index(new_length)
        if not 0 <= length <= sequence.length:
            raise Misuse(f"Cannot rewind to {length} tokens: there are {sequence.length}.")
        if sequence.rows > 1 and 0 < length < sequence.length:
            raise Misuse("A batch or a beam search can only be rewound to 0.")
        if self._search and length < sequence.length:
            self._rewound_token = sequence.tokens[:, length].copy() if length else None
            self._ends_on_rewound_token = length + 1 == self._options.max_length
            sequence.rewind(length)
            self._search.restart()

    def get_input(self, name: str) -> Array:
        """The tokens so far, or one of the KV cache's tensors."""
        io = self._model_config.io
        if name == io.ids:
            return self._sequence.tokens[:, : self._sequence.length].astype(np.int64)
        return self._cached(name, io.pasts, io.ids)

    def get_output(self, name: str) -> Array:
        """An output of the model's latest pass: its logits, or a KV cache tensor.

        The logits are `[rows, tokens, vocabulary]`, for the tokens that were new in that pass.
        """
        io = self._model_config.io
        if name == io.logits:
            self._started()
            try:
                return self._sequence.latest_logits()
            except MemoryError as error:
                raise Misuse(
                    f"There is too little memory for the logits of every token. {error} "
                    "Append the text in pieces, and read the logits after each."
                ) from None
        return self._cached(name, io.presents, io.logits)

    def set_runtime_option(self, key: str, value: str) -> None:
        if key != "terminate_session" or value not in ("0", "1"):
            raise Misuse("The only runtime option is terminate_session, which is '0' or '1'.")
        self._is_terminated = value == "1"

    def compute_logits(self) -> None:
        """Older programs call this before each token. The logits are computed when needed."""
        self._started()
        self._sequence.begin_pass()

    def set_model_input(self, *arguments: object) -> NoReturn:
        raise Misuse("preheat.genai takes only tokens: no other inputs, and no adapters.")

    set_inputs = set_active_adapter = set_model_input

    def _started(self) -> Search:
        if self._search is None or not self._sequence.length:
            raise _no_prompt()
        self._check_not_terminated()
        if self._rewound_token is not None:
            self._sequence.push(self._rewound_token)
            self._rewound_token = None
        return self._search

    def _check_not_terminated(self) -> None:
        if self._is_terminated:
            raise Misuse("The generator is terminated. Set terminate_session to '0' to go on.")

    def _hooks(self) -> AbstractContextManager[None]:
        """They let another thread stop a long prompt, but not a rank that others would wait for."""
        check = (lambda: None) if self._is_sharded else self._check_not_terminated
        provider = CPU if self._device.ordinal is None else CUDA
        return self._profile.recording(provider, check) if self._profile else RunHooks(check).on()

    def _cached(self, name: str, names: tuple[str, ...], other: str) -> Array:
        if name not in names:
            raise Misuse(f"Cannot give {name!r}, only {other!r} and the likes of {names[0]!r}.")
        self._started()
        length = self._sequence.latest_pass().stop
        tensor = self._sequence.decoder.cache.tensors[names.index(name)]
        return self._device.read(tensor)[:, :, :length].copy()


def _no_prompt() -> Misuse:
    return Misuse("The generator has no prompt. Call append_tokens first.")
