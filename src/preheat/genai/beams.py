"""Beam search. The device ranks the continuations, and the host tracks the hypotheses."""

from __future__ import annotations

from typing import NamedTuple

from preheat.dtypes import Array
from preheat.genai.contract import SamplerConfig
from preheat.genai.search import Search
from preheat.genai.token_mask import needs_mask

_INACTIVE_SCORE = -1e9
"""The first score of all of a prompt's beams but one, so that they do not all choose alike."""


class _Hypothesis(NamedTuple):
    score: float
    tokens: Array


class _Continuation(NamedTuple):
    parent: int
    token: int
    score: float


class BeamSearch(Search):
    """A beam stays in its parent's row, so the KV cache is copied only where a beam forks."""

    def restart(self) -> None:
        super().restart()
        batch, beams = self._options.batch_size, self._options.num_beams
        self._scores = self._sampler.numbers
        self._scores[:] = ([0] + [_INACTIVE_SCORE] * (beams - 1)) * batch
        self._rows = [list(range(n * beams, (n + 1) * beams)) for n in range(batch)]
        """For each prompt, the rows of its beams, best first."""
        self._ended: list[list[_Hypothesis]] = [[] for _ in range(batch)]
        self._is_settled = [False] * batch

    def advance(self) -> None:
        self._run_sampler()
        tokens, moves = self.next_tokens.copy(), []
        for prompt, rows in enumerate(self._rows):
            if self._is_settled[prompt]:
                tokens[rows] = self._pad
                continue
            live = self._continuations(prompt)
            free_rows = sorted(set(rows) - {x.parent for x in live})
            rows.clear()
            for parent, token, score in live:
                if (row := free_rows.pop() if parent in rows else parent) != parent:
                    moves.append((row, parent))
                rows.append(row)
                tokens[row], self._scores[row] = token, score
        self._sequence.copy_rows(moves)
        self._sequence.push(tokens)
        if moves and self._mask:
            self._mask.reset()
        self.next_tokens[:] = tokens[[row for rows in self._rows for row in rows]]
        self.has_ended = all(self._is_settled)

    def sequence(self, index: int) -> Array:
        prompt, rank = divmod(index, self._options.num_return_sequences)
        found = self._ended[prompt]
        if not self._is_settled[prompt]:
            found = self._best(
                found, *(self._hypothesis(x, self._scores[x]) for x in self._rows[prompt])
            )
        return found[rank].tokens.copy()

    def _sampler_config(self) -> SamplerConfig:
        beams, vocabulary = self._options.num_beams, self._vocabulary
        # Enough to leave a continuation for each beam, however many of the best are ends.
        candidates = beams * min(1 + len(self._eos), vocabulary)
        return SamplerConfig(vocabulary, needs_mask(self._options), beams, candidates)

    def _continuations(self, prompt: int) -> list[_Continuation]:
        """A prompt's best live continuations. Those that end become finished hypotheses."""
        beams, live = self._options.num_beams, list[_Continuation]()
        places, scores = (x[prompt].tolist() for x in (self._sampler.chosen, self._sampler.scores))
        for rank, (place, score) in enumerate(zip(places, scores, strict=True)):
            parent, token = divmod(prompt * beams * self._vocabulary + place, self._vocabulary)
            if token not in self._eos:
                live.append(_Continuation(parent, token, score))
            elif rank < beams:
                self._ended[prompt] = self._best(
                    self._ended[prompt], self._hypothesis(parent, score)
                )
            if len(live) == beams:
                break
        if len(ended := self._ended[prompt]) == beams:
            can_improve = ended[-1].score < self._per_length(scores[0])
            self._is_settled[prompt] = self._options.early_stopping or not can_improve
        return live

    def _hypothesis(self, row: int, score: float) -> _Hypothesis:
        return _Hypothesis(self._per_length(score), super().sequence(row))

    def _per_length(self, score: float) -> float:
        return float(score / self._sequence.length**self._options.length_penalty)

    def _best(self, known: list[_Hypothesis], *new: _Hypothesis) -> list[_Hypothesis]:
        return sorted([*known, *new], key=lambda x: -x.score)[: self._options.num_beams]
