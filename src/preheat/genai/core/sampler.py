"""Chooses a token from each row of logits, on the device, by that row's own parameters.

The sampler is a fixed set of small programs (`graphs/sampler.py`). A step chains those that its
rows need, and every parameter is an input.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections import abc
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from preheat.dtypes import Array, DType
from preheat.engine import Backend, Engine, IrFunction
from preheat.errors import Misuse
from preheat.genai.core.logits_processors import Edit, Edits, Run
from preheat.genai.core.network import finish_building, invoke
from preheat.genai.core.sequence import CANDIDATE, Chunk, Logprobs, Sequence, int32s
from preheat.genai.folder.config import ModelConfig
from preheat.plan import Declaration
from preheat.runtime.buffers import Buffer
from preheat.runtime.program import Invocation

if TYPE_CHECKING:
    from preheat.compiler.ir import Value

_FEW = 64
"""Top-k has a program for up to so many candidates, and a slower one for any number."""
_LEAST_EDITS = 1024
_GPU_RUN = 2048
"""The logits of a row that one block sums."""
_GREEDY = (1.0, 1.0, 0.0, 1.0, 0.0)

_INPUTS: dict[str, tuple[str, ...]] = {
    "normalize": ("logits", "is_normalized"),
    "process": ("logits", "places", "amounts"),
    "constrain": ("logits", "allowed"),
    "pool": ("logits", "firsts"),
    "greedy": ("logits",),
    "top_k": ("logits", "settings", "ranks"),
    "draw": ("logits", "settings", "others"),
    "nucleus": ("logits", "settings", "others"),
    "logprobs": ("logits", "others", "is_normalized", "ranks"),
}
_EDITORS = ("normalize", "process", "constrain", "pool")
"""The programs that change logits, in the order that they run."""
_OUTPUTS = {
    **dict.fromkeys(_EDITORS, (DType.FLOAT32,)),
    "logprobs": (DType.FLOAT32, DType.FLOAT32, DType.INT64),
}


class Stages(NamedTuple):
    """Which programs a step runs, and at what sizes. 0 leaves one out."""

    edits: int = 0
    top_k: int = 1
    """1 is greedy search."""
    draws_from_all: bool = False
    has_nucleus: bool = False
    logprobs: int = 0
    is_guided: bool = False
    normalizes: bool = False
    pools: bool = False

    @property
    def editors(self) -> list[str]:
        runs = self.normalizes, self.edits, self.is_guided, self.pools
        return list(itertools.compress(_EDITORS, runs))


class Rows(NamedTuple):
    """What the host has to say about each row of a step's logits."""

    stages: Stages
    settings: list[tuple[float, ...]]
    """top_k, top_p, min_p, the temperature and a uniform draw."""
    edits: tuple[list[Edit], list[Edit]]
    """Penalties and biases, whose tokens count on through all the rows."""
    allowed: dict[int, Array]
    """For each row that has a grammar, a bit for each token."""
    normalized: list[int]
    """The rows that are made log-probabilities before their edits, and not after."""
    pooled_from: dict[int, int]


_ALL_GREEDY = Rows(Stages(), [], ([], []), {}, [], {})


class Sampler:
    def __init__(self, backend: Backend, vocabulary: int) -> None:
        self._backend, self.vocabulary = backend, vocabulary
        self._programs: dict[tuple[str, int], Engine] = {}

    def warm_up(self, model_config: ModelConfig) -> None:
        """Compiles or loads the programs that the model may need, so that no request waits."""
        source = model_config.source
        is_needed = {"normalize": model_config.generation, "pool": source and source.is_audio}
        for name, inputs in _INPUTS.items():
            if not is_needed.get(name, True):
                continue
            for candidates in (1, self.vocabulary) if "ranks" in inputs else (1,):
                self.program(name, candidates)
        for program in self._programs.values():
            finish_building(program, self._backend)

    def program(self, name: str, candidates: int = 1) -> Engine:
        most = min(_FEW, self.vocabulary) if candidates <= _FEW else self.vocabulary
        if (name, most) not in self._programs:
            run = self.vocabulary if self._backend.ordinal is None else _GPU_RUN
            function = _function(name, self.vocabulary, most, run)
            self._programs[name, most] = Engine(function, self._backend)
        return self._programs[name, most]

    def describe(self, chunks: abc.Sequence[Chunk]) -> Rows:
        """It may come before the chunks' tokens are known, unless some of them `needs_tokens`."""
        if all(x.sequence.params.is_plain_greedy for x in chunks):
            return _ALL_GREEDY
        settings: list[tuple[float, ...]] = []
        edits, normalized, pooled_from = Edits(self.vocabulary), list[int](), dict[int, int]()
        allowed: dict[int, Array] = {}
        top_k, logprobs, draws_from_all, has_nucleus = 0, 0, False, False
        for run in _runs(chunks):
            first, length, sequences, texts = run
            params, rows = sequences[0].params, range(first, first + len(texts))
            top_k = max(top_k, params.top_k)
            if not params.top_k:
                draws_from_all, has_nucleus = True, has_nucleus or params.top_p < 1
            if params.candidates or params.logprobs is not None:
                logprobs = max(logprobs, params.candidates or params.logprobs or 1)
            is_forced = params.has_processors and edits.add(run)
            if not (params.renormalizes or is_forced):
                normalized += rows
            if params.pooled_from:
                pooled_from |= dict.fromkeys(rows, params.pooled_from)
            if params.guide:
                allowed |= zip(rows, map(self._allowed, sequences, texts), strict=True)
            if params.top_k == 1:
                settings += [_GREEDY] * (rows.stop - len(settings))
            else:
                settings += [_GREEDY] * (first - len(settings))
                shared = params.top_k, params.top_p, params.min_p, params.temperature
                settings += [(*shared, _uniform(x.seed, length)) for x in sequences]
        kinds = edits.penalties, edits.biases()
        count = max(sum(len(x.tokens) for x in kind) for kind in kinds)
        if not (count or allowed or pooled_from):
            normalized = []  # With no edit between them, the order makes no difference.
        stages = Stages(
            count and power_of_two(max(count, _LEAST_EDITS)),
            min(power_of_two(top_k), self.vocabulary) if top_k else int(not draws_from_all),
            draws_from_all,
            has_nucleus,
            logprobs and min(power_of_two(logprobs), self.vocabulary),
            bool(allowed),
            bool(normalized),
            bool(pooled_from),
        )
        return Rows(stages, settings, kinds, allowed, normalized, pooled_from)

    def _allowed(self, sequence: Sequence, text: array[int]) -> Array:
        assert sequence.params.guide
        try:
            return sequence.params.guide.allowed(text[sequence.prompt_length :].tolist())
        except Misuse as error:  # The other sequences of the step go on.
            if text is sequence.tokens:  # A draft may never get there.
                sequence.error = error
            return np.zeros(_words(self.vocabulary), np.int32)


class SamplerCall:
    """The programs of some `Stages`, with their arrays on the host.

    Args:
        logits: The model's, and then up to two buffers that the editors write in turn.
    """

    def __init__(self, sampler: Sampler, stages: Stages, logits: abc.Sequence[Buffer]) -> None:
        rows, later = logits[0].shape[0], itertools.cycle(logits[1:])
        self.invocations: list[Invocation] = []
        self._settings = np.tile(np.array(_GREEDY, np.float32), (rows, 1))
        self._places = np.zeros((2, stages.edits), np.int32)
        self._amounts = np.zeros((2, stages.edits), np.float32)
        self._allowed = np.zeros((rows * stages.is_guided, _words(sampler.vocabulary)), np.int32)
        self._is_normalized, self._firsts = np.zeros((rows, 1), bool), np.zeros((rows, 1), np.int32)
        self.tokens = np.zeros((rows, 1), np.int64)
        top = rows, stages.logprobs
        self._logprobs = np.zeros((rows, 1), "f4"), np.zeros(top, "f4"), np.zeros(top, np.int64)
        self._filled: Rows | None = None
        self._is_greedy = stages.top_k == 1 and not stages.draws_from_all
        given = {"logits": logits[0], "places": self._places, "amounts": self._amounts}
        given |= {
            "allowed": self._allowed,
            "settings": self._settings,
            "is_normalized": self._is_normalized,
            "firsts": self._firsts,
            "others": np.zeros_like(self.tokens),
        }

        def run(name: str, *outputs: Buffer, candidates: int = 1) -> None:
            given["ranks"] = np.zeros(candidates, np.uint8)
            self.invocations.append(invoke(sampler.program(name, candidates), given, outputs))

        for name in stages.editors:
            run(name, changed := next(later))
            given["logits"] = changed
        if stages.top_k:
            chosen = given["others"] if stages.draws_from_all else self.tokens
            run("top_k" if stages.top_k > 1 else "greedy", chosen, candidates=stages.top_k)
        if stages.draws_from_all:
            run("nucleus" if stages.has_nucleus else "draw", self.tokens)
        if stages.logprobs:
            given["others"] = self.tokens
            run("logprobs", *self._logprobs, candidates=stages.logprobs)

    def fill(self, rows: Rows) -> None:
        if rows is self._filled:
            return
        if not self._is_greedy:
            self._settings[: len(rows.settings)] = rows.settings
        if rows.allowed:
            self._allowed.fill(-1)
            for row, words in rows.allowed.items():
                self._allowed[row] = words[: self._allowed.shape[1]]
        if rows.normalized:
            self._is_normalized.fill(False)
            self._is_normalized[rows.normalized] = True
        if rows.pooled_from:
            self._firsts.fill(0)
            self._firsts[list(rows.pooled_from), 0] = list(rows.pooled_from.values())
        if rows.stages.edits:
            self._fill_edits(rows.edits)
        self._filled = rows

    def _fill_edits(self, kinds: tuple[list[Edit], list[Edit]]) -> None:
        # A penalty may be repeated and a bias may be 0, so that is how the lists are padded.
        for kind, edits in enumerate(kinds):
            places, amounts, end = self._places[kind], self._amounts[kind], 0
            for tokens, amount in edits:
                start, end = end, end + len(tokens)
                places[start:end], amounts[start:end] = tokens, amount
            padding = (0, 0) if kind else (places[0], amounts[0]) if end else (0, 1)
            places[end:], amounts[end:] = padding

    def breaks_grammar(self, row: int) -> bool:
        """Only if the grammar has failed, or bans have left it nothing."""
        word, bit = divmod(int(self.tokens[row, 0]), 32)
        return bool(len(self._allowed)) and not self._allowed[row, word] >> bit & 1

    def candidates(self, count: int) -> list[bytes]:
        """So many of each row's best tokens in the latest run, as an array of `CANDIDATE`."""
        logprobs, tokens = (x[:, :count] for x in self._logprobs[1:])
        found = np.empty(tokens.shape, CANDIDATE)
        found["logprob"], found["token"] = logprobs, tokens
        rows: list[bytes] = found.view(f"V{found.strides[0]}").ravel().tolist()
        return rows

    def logprobs(self, row: int, count: int) -> Logprobs:
        chosen, logprobs, tokens = self._logprobs
        best = zip(tokens[row, :count].tolist(), logprobs[row].tolist(), strict=False)
        return Logprobs(chosen.item(row), {token: x for token, x in best if x != -math.inf})


def _runs(chunks: abc.Sequence[Chunk]) -> list[Run]:
    """Of the rows that give a token."""
    runs: list[Run] = []
    end, params, lengths = 0, None, (0, 0)
    for sequence, _, stop, samples, rows, draft in chunks:
        end, tokens, prompt = end + rows, sequence.tokens, sequence.prompt_length
        if not samples:
            params = None
        elif rows == 1 and sequence.params is params and (stop, prompt) == lengths:
            runs[-1].sequences.append(sequence)
            runs[-1].texts.append(tokens)
        else:
            runs.append(Run(end - len(draft) - 1, stop - len(draft), [sequence], [tokens]))
            for guessed in range(1, len(draft) + 1):
                text = tokens + int32s(draft[:guessed])
                runs.append(Run(runs[-1].first + 1, len(text), [sequence], [text]))
            params, lengths = sequence.params, (stop, prompt)
    return runs


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def next_seed(seed: int, stream: int = 0) -> int:
    """A seed whose draws are independent of this one's, and of its other streams."""
    return xxhash.xxh3_64_intdigest(b"stream %d" % stream, seed)


def _words(bits: int) -> int:
    return -(-bits // 32)


def _uniform(seed: int, position: int) -> float:
    """Counter-based, so that no batch, preemption or draft changes what a position draws."""
    return (xxhash.xxh3_64_intdigest(position.to_bytes(8), seed) >> 40) * 2.0**-24


def _function(name: str, vocabulary: int, most: int, run: int) -> IrFunction:
    def apply(*inputs: Value) -> abc.Sequence[Value]:
        from preheat.genai.graphs import sampler

        sizes = {"normalize": [run], "top_k": [most], "logprobs": [most, run]}.get(name, [])
        results: abc.Sequence[Value] = getattr(sampler, name)(*inputs, *sizes)
        return results

    declared: dict[str, tuple[DType, tuple[int | str, ...]]] = {
        "logits": (DType.FLOAT32, ("rows", vocabulary)),
        "places": (DType.INT32, (2, "edits")),
        "amounts": (DType.FLOAT32, (2, "edits")),
        "allowed": (DType.INT32, ("rows", _words(vocabulary))),
        "settings": (DType.FLOAT32, ("rows", len(_GREEDY))),
        "is_normalized": (DType.BOOL, ("rows", 1)),
        "firsts": (DType.INT32, ("rows", 1)),
        "others": (DType.INT64, ("rows", 1)),
        "ranks": (DType.UINT8, ("candidates",)),
    }
    inputs = [Declaration(x, *declared[x]) for x in _INPUTS[name]]
    types = _OUTPUTS.get(name, (DType.INT64,))
    outputs = [Declaration(f"result {n}", dtype, None) for n, dtype in enumerate(types)]
    guesses = {"rows": 2, "edits": _LEAST_EDITS, "candidates": most}
    return IrFunction(f"the sampler's {name}, of {most}", apply, inputs, outputs, guesses)
