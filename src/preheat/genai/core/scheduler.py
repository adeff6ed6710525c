"""Continuous batching: which sequences run in each step, and how many of their tokens."""

from __future__ import annotations

import itertools
import sys
import time
from collections import abc
from dataclasses import dataclass
from operator import attrgetter

from preheat.errors import Misuse
from preheat.genai.core.block_manager import BlockManager
from preheat.genai.core.sequence import Chunk, Sequence

_MOST_SCORED_TOKENS = 256
"""The chunk size where every token has its own row of logits."""


@dataclass(frozen=True)
class SchedulerConfig:
    max_sequences: int
    max_tokens: int
    """The token budget of a step."""
    rope_switch: int = sys.maxsize
    """LongRoPE: a longer sequence uses the RoPE table at `long_rope_offset`."""
    long_rope_offset: int = 0
    max_speculative_tokens: int = 0
    """Drafts may fill a step up to so many tokens."""
    max_source_tokens: int = sys.maxsize
    """The encoder's budget: once a step has so many keys to encode, no more sequences join it."""


class Scheduler:
    """First come, first served, with chunked prefill and preemption by recomputation.

    A sequence is `waiting` for room, `running`, or `idle` until its client wants more of it. When
    blocks run out, those of idle sequences go first, and then those of the latest to come.
    """

    def __init__(self, config: SchedulerConfig, blocks: BlockManager) -> None:
        self.config, self.blocks = config, blocks
        self.token_budget = config.max_tokens
        """The engine lowers it if a step's scratch does not fit, until no sequence is running."""
        # Each is an ordered set, oldest first.
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self.idle: dict[Sequence, None] = {}
        self.preemptions = 0

    @property
    def can_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self.config.max_sequences

    def add(self, sequence: Sequence) -> None:
        if sequence not in self.running:
            self.waiting[sequence] = None
            self.idle.pop(sequence, None)

    def remove(self, sequence: Sequence) -> None:
        sequence.wanted = 0
        self.blocks.free(sequence)
        for queue in (self.waiting, self.running, self.idle):
            queue.pop(sequence, None)

    def schedule(self) -> list[Chunk]:
        """The next step. Nothing counts as computed until `postprocess`, so it may be dropped."""
        for sequence in [x for x in self.running if not x.is_active]:
            self.idle[sequence] = self.running.pop(sequence)
        if not self.running:
            self.token_budget = self.config.max_tokens
        for sequence in list(self.running):
            while sequence in self.running and not self._allocate(sequence):
                self._preempt(next(reversed(self.running)))
        self._admit()
        return self._share_budget()

    def room_for_drafts(self, chunks: list[Chunk]) -> dict[Sequence, int]:
        """How long a draft each decoding sequence that speculates may add to this step.

        Checking drafts is nearly free only while a step is small, so there is less room under load.
        """
        config = self.config
        takers = [
            x for x in chunks if x.sequence.speculates and x.samples and x.stop == x.start + 1
        ]
        if not takers:
            return {}
        spare = min(config.max_speculative_tokens, self.token_budget)
        spare -= sum(x.stop - x.start for x in chunks)
        share = max(spare, 0) // len(takers)
        room = {}
        for sequence, _, stop, *_ in takers:
            # One step cannot use both RoPE tables.
            longest = sequence.params.max_length - 1
            longest = min(longest, config.rope_switch) if stop <= config.rope_switch else longest
            room[sequence] = max(min(share, longest - stop), 0)
        return room

    def with_draft(self, chunk: Chunk, draft: tuple[int, ...]) -> Chunk:
        """Nothing is preempted for a draft."""
        stop = chunk.stop + len(draft)
        if not (draft and self.blocks.allocate(chunk.sequence, stop)):
            return chunk
        return chunk._replace(stop=stop, logit_rows=1 + len(draft), draft=draft)

    def schedule_after(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """The step that follows one still running, if it is just one more token for each.

        It holds unless one of them turns out to have ended, or to be a beam that still waits.
        """
        if self.can_admit or len(chunks) != len(self.running):
            return None
        blocks, following = self.blocks, []
        for sequence, start, stop, samples, _, _ in chunks:
            goes_on = samples and stop == start + 1 and stop + 1 < sequence.wanted
            if not goes_on or stop == self.config.rope_switch or sequence.speculates:
                return None
            if not (blocks.owns(sequence, stop + 1) or blocks.allocate(sequence, stop + 1)):
                return None
            following.append(Chunk(sequence, stop, stop + 1))
        return following

    def postprocess(self, chunks: list[Chunk], sampled: abc.Sequence[int | None]) -> None:
        """`sampled` has each row's token, if it has one. A draft stands as far as it agrees."""
        end = 0
        for sequence, _, stop, samples, rows, draft in chunks:
            end += rows
            if sequence.candidates:  # Its client chooses its token.
                sequence.computed = stop
                continue
            tokens, row = sequence.tokens, end - len(draft) - 1
            while samples and not sequence.error and (token := sampled[row]) is not None:
                # In this order, a thread that sees the end without the lock finds its token.
                tokens.append(token)
                sequence.has_ended = token in sequence.params.eos
                if (row := row + 1) == end or sequence.has_ended or draft[row - end] != token:
                    break
            sequence.computed = stop if stop < len(tokens) else len(tokens) - 1
            if sequence.shares_prefixes:
                self.blocks.cache_full_blocks(sequence)

    def _admit(self) -> None:
        """A sequence starts only once all of its prompt has blocks, so it is seldom preempted."""
        if not self.waiting:
            return
        budget = self.token_budget - sum(map(_chunk_length, self.running))
        source_budget = self.config.max_source_tokens
        coming = itertools.islice(self.waiting, self.config.max_sequences - len(self.running))
        self.blocks.expect({x.source for x in coming if x.source and x.is_active})
        while self.waiting and budget > 0 and len(self.running) < self.config.max_sequences:
            source = (sequence := next(iter(self.waiting))).source
            to_encode = source.length if source and not source.blocks else 0
            if to_encode and source_budget <= 0:
                break
            if not sequence.is_active:
                self.idle[sequence] = self.waiting.pop(sequence)
            elif self._allocate(sequence):
                self.running[sequence] = self.waiting.pop(sequence)
                sequence.scheduled_at = sequence.scheduled_at or time.perf_counter()
                budget -= _chunk_length(sequence)
                source_budget -= to_encode
            elif self.running:
                break
            else:
                length = len(sequence.tokens) + (source.length if source else 0)
                sequence.error = Misuse(
                    f"There is too little memory for a KV cache of {length} tokens. "
                    "Use a shorter text, or allow more with engine.dynamic_batching."
                )

    def _allocate(self, sequence: Sequence) -> bool:
        """Blocks for all of its tokens. Sequences that are not running give theirs up for it."""
        config, blocks, length = self.config, self.blocks, len(sequence.tokens)
        rope_offset = config.long_rope_offset if length > config.rope_switch else 0
        if (rope_offset, sequence.params.adapter) != (sequence.rope_offset, sequence.adapter):
            blocks.truncate(sequence, 0)  # Every key came of another RoPE table or adapter.
            sequence.rope_offset, sequence.adapter = rope_offset, sequence.params.adapter
        elif sequence.computed == length:  # Its last token runs again, for the logits.
            blocks.truncate(sequence, length - 1)
        elif blocks.owns(sequence, length):
            return True
        if sequence.shares_prefixes and not sequence.blocks:
            blocks.reuse_prefix(sequence)
            if length == sequence.prompt_length:
                sequence.reused = sequence.computed
        while not blocks.allocate(sequence, length):
            others = (*self.idle, *reversed(self.waiting))
            victims = (x for x in others if x.has_blocks and x is not sequence)
            if not (victim := next(victims, None)):
                return False
            blocks.free(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.blocks.free(sequence)
        self.waiting = {sequence: self.running.pop(sequence), **self.waiting}
        self.preemptions += 1

    def _share_budget(self) -> list[Chunk]:
        """Decoding goes first, so that a long prompt holds up nobody's next token."""
        chunks: list[Chunk] = []
        prompts: list[Sequence] = []
        budget = self.token_budget
        # A source's beams are neighbours, so that cross-attention reads its keys once for all.
        for sequence in sorted(self.running, key=attrgetter("source_number")):
            if len(sequence.tokens) > (start := sequence.computed) + 1:
                prompts.append(sequence)
            elif len(chunks) < budget:
                chunks.append(Chunk(sequence, start, start + 1))
        budget -= len(chunks)
        for sequence in prompts:
            if count := min(_chunk_length(sequence), budget):
                start, stop, scored = sequence.computed, sequence.computed + count, sequence.scored
                rows = max(stop - max(start, scored[0]), 1) if scored else 1
                chunks.append(Chunk(sequence, start, stop, stop == len(sequence.tokens), rows))
                budget -= count
        return chunks


def _chunk_length(sequence: Sequence) -> int:
    count = min(len(sequence.tokens) - sequence.computed, sequence.params.chunk_size or sys.maxsize)
    return min(count, _MOST_SCORED_TOKENS) if sequence.scored else count
