"""The engine: a loop of schedule, run and postprocess, which all of a model's clients share."""

from __future__ import annotations

import contextlib
import itertools
from collections import abc, deque

import numpy as np

from preheat import errors
from preheat.dtypes import Array
from preheat.genai.core.block_manager import BlockManager
from preheat.genai.core.fair_lock import FairLock
from preheat.genai.core.model_runner import ModelRunner, Step
from preheat.genai.core.network import Network
from preheat.genai.core.sampler import SamplerCall
from preheat.genai.core.scheduler import Scheduler, SchedulerConfig
from preheat.genai.core.sequence import Chunk, Sequence
from preheat.genai.core.speculation import DraftModel, Speculator
from preheat.genai.core.tensor_parallel import loading
from preheat.genai.sampling_params import MOST_DRAFT_TOKENS, SamplingParams

_STEP_TOKENS = {"cpu": 512, "gpu": 2048}
"""The token budget: enough to fill the device, with little scratch."""
_SPECULATIVE_TOKENS = {"cpu": 1 + MOST_DRAFT_TOKENS, "gpu": 64}
"""Beyond these, a step's time grows with its tokens."""
_SOURCE_TOKENS = {"cpu": 8192, "gpu": 65536}
"""The most keys that a step encodes, since the sequences that are running wait for them."""


class EngineCore:
    """It has no thread. Whichever client needs a token runs a step, which advances everyone.

    `submit`, `release`, `run_until` and `replay` are for any thread. The rest need `lock`.
    """

    def __init__(self, network: Network, draft_model: DraftModel | None = None) -> None:
        self.network, self.runner = network, ModelRunner(network)
        self.speculator = Speculator(draft_model)
        batching, on_gpu = network.model_config.batching, network.ordinal is not None
        config = SchedulerConfig(
            batching.max_batch_size,
            batching.max_scheduled_tokens or _STEP_TOKENS["gpu" if on_gpu else "cpu"],
            network.rope_switch,
            network.long_rope_offset,
            _SPECULATIVE_TOKENS["gpu" if on_gpu else "cpu"],
            _SOURCE_TOKENS["gpu" if on_gpu else "cpu"],
        )
        self.scheduler = Scheduler(config, BlockManager(self.runner.cache))
        self._keeps_cache = False
        """Whether a large KV cache stays when no sequence is left."""
        # Ranks must schedule alike, whenever each of them collects its garbage.
        self.runs_ahead = network.parallel is None
        self._overlaps = on_gpu and self.runs_ahead
        self._running: tuple[list[Chunk], SamplerCall] | None = None
        self._following: Step | None = None
        """It was prepared while the latest step ran. It holds if just its sequences go on."""
        self._latest: list[Chunk] = []
        """The chunks whose logits the runner still holds."""
        self._submitted: deque[Sequence] = deque()
        self._released: deque[Sequence] = deque()
        self.lock = FairLock()

    def warm_up(self) -> None:
        """Gets ready to serve: loads every variant and sampler, and keeps the KV cache for good."""
        with self.lock, loading(self.network.parallel):
            for decoder in filter(None, (self.network.decoder, self.runner.lora)):
                self.network.warm_up(decoder)
            self.runner.warm_up()
            self._keeps_cache = True
            if blocks := self.network.model_config.batching.num_blocks:
                self.runner.cache.grow(blocks)

    def submit(self, sequence: Sequence, wanted: int) -> None:
        """It joins the next step, and runs until it has `wanted` tokens."""
        sequence.wanted = wanted
        self._submitted.append(sequence)

    def release(self, sequences: abc.Iterable[Sequence]) -> None:
        """Frees their blocks. It waits for no other thread, so a finalizer may call it."""
        self._released.extend(sequences)
        if self.lock.try_acquire():
            try:
                self._update_queues()
            finally:
                self.lock.release()

    def run_until(self, sequence: Sequence, length: int) -> None:
        """Runs steps until it has that many tokens, or ends. Another thread's steps may do."""

        def is_done() -> bool:
            return len(sequence.tokens) >= length or not sequence.is_active

        while not is_done() and self.lock.acquire(unless=is_done):
            try:
                self.scheduler.add(sequence)  # Ctrl-C may have cut its submission short.
                self.step()
            finally:
                self.lock.release()
        if sequence.error and len(sequence.tokens) < length:
            raise sequence.error

    def step(self) -> None:
        """Finishes one step. On a GPU the next is prepared meanwhile, and started at once."""
        if self._running is None:
            self._start()
        following = None
        if self._overlaps and self._running and not self._released:
            self._add_submitted()
            if chunks := self.scheduler.schedule_after(self._running[0]):
                following = self.runner.prepare(chunks)
        self.settle()
        self._following = following
        # Beams wait for their client. If the rest went on without them, the batch would split.
        if self._overlaps and not any(x.sequence.params.candidates for x in self._latest):
            self._start()

    def settle(self) -> None:
        """Finishes the step that is running, if any, so that its sequences may be changed."""
        if self._running is None:
            return
        (chunks, sampled), self._running = self._running, None
        try:
            self.runner.wait()
        except errors.ALL as error:
            _fail(chunks, error)
        else:
            self._latest = chunks
            self._postprocess(chunks, sampled)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Keeps that many tokens, and stops the sequence until it is submitted again."""
        if self._running and sequence in self.scheduler.running:
            self.settle()
        sequence.wanted, sequence.has_ended, sequence.error = 0, False, None
        sequence.candidates = b""
        self.scheduler.blocks.truncate(sequence, length)
        del sequence.tokens[length:]
        sequence.logprobs.clear()
        sequence.given_draft = self._following = None
        self._forget_logits(sequence)

    def branch(
        self, beams: list[Sequence], parents: list[Sequence], tokens: list[int]
    ) -> list[Sequence]:
        """The beams that replace these: each of `parents`, and then its token.

        A parent's first child is the parent itself, and the others take over the beams that have
        none, in order. If the engine runs ahead, they are all submitted for their next step.
        """
        children, unused = parents[:], set(parents)
        childless = [x for x in beams if x not in unused]
        spare = iter(childless)
        for place, parent in enumerate(parents):
            if parent in unused:
                unused.remove(parent)
            else:
                children[place] = self._take_over(parent, next(spare))
        with contextlib.suppress(*errors.ALL_AND_MEMORY):  # The next step will try again.
            self.runner.cache.start_flush()
        if self._following:
            self._following.point_to_blocks(childless)
        running, self._latest = self.scheduler.running, []
        for child, token in zip(children, tokens, strict=True):
            child.tokens.append(token)
            child.candidates = b""
            child.wanted = child.params.max_length if self.runs_ahead else 0
            if child not in running:
                self.scheduler.add(child)
        return children

    def fork(self, parent: Sequence, length: int, params: SamplingParams) -> Sequence:
        """A sequence of the parent's first tokens, which shares their blocks."""
        self.settle()
        child = Sequence(params, parent.tokens[:length], parent.prompt_length, seed=parent.seed)
        child.source = parent.source
        self.scheduler.blocks.fork(parent, child, length)
        self.scheduler.idle[child] = None
        return child

    def sample_from(self, sequences: abc.Sequence[Sequence], logits: Array) -> None:
        """Gives each sequence a token from its row of `logits`, in place of the model's."""
        self.settle()
        self._latest = []
        sampled = self.runner.sample(sequences, logits)
        self._postprocess([Chunk(x, x.computed, x.computed) for x in sequences], sampled)
        for error in filter(None, (x.error for x in sequences)):
            raise error

    def latest_logits(self, sequence: Sequence, position: int) -> Array | None:
        """`[1, vocabulary]`, if the latest step computed them."""
        ends = itertools.accumulate(x.logit_rows for x in self._latest)
        for chunk, end in zip(self._latest, ends, strict=True):
            back = chunk.stop - position
            if chunk.sequence is sequence and 0 < back <= chunk.logit_rows:
                return self.runner.logits(end - back, end - back + 1)
        return None

    @contextlib.contextmanager
    def replay(
        self, sequence: Sequence, start: int, stop: int
    ) -> abc.Iterator[tuple[Sequence, Array]]:
        """Runs those positions again, in a fork. Gives that and their logits, under the lock."""
        with self.lock:
            own = sequence.params
            params = SamplingParams(stop + 1, chunk_size=own.chunk_size, adapter=own.adapter)
            fork = self.fork(sequence, stop, params)
            try:
                self.scheduler.blocks.truncate(fork, start)
                logits = np.empty((stop - start, self.runner.sampler.vocabulary), np.float32)
                fork.scored = start, logits
                self.submit(fork, stop + 1)
                while fork.is_active:
                    self._start()
                    self.settle()
                if fork.error:
                    raise fork.error
                yield fork, logits
            finally:
                self._released.append(fork)

    def _take_over(self, parent: Sequence, child: Sequence) -> Sequence:
        """Makes one beam a copy of another."""
        blocks, length = self.scheduler.blocks, len(parent.tokens)
        if not blocks.overwrite(parent, child, length):
            self._following = None
            blocks.truncate(child, 0)
            blocks.fork(parent, child, length)
        child.tokens = parent.tokens[:]
        return child

    def _start(self) -> None:
        step, self._following = self._following, None
        self._add_submitted()
        holds = step and all(x.sequence.is_active for x in step.chunks)
        if not holds or self.scheduler.can_admit:
            step = None
        while chunks := step.chunks if step else self._schedule():
            self._latest = []
            if not (step or self._encode(chunks)):
                continue
            try:
                self._running = chunks, self.runner.start(step or self.runner.prepare(chunks))
            except errors.Misuse:  # The caller was stopped. Another may run the step.
                raise
            except errors.ALL_AND_MEMORY as error:
                tokens = sum(x.stop - x.start for x in chunks)
                if errors.is_out_of_memory(error) and tokens > 1:
                    self.scheduler.token_budget, step = tokens // 2, None
                    continue
                _fail(chunks, error)
            return

    def _encode(self, chunks: list[Chunk]) -> bool:
        """Encodes the sources that lack their keys. False if any failed, with its sequences."""
        if (encoder := self.runner.encoder) is None:
            return True
        sources = {s: None for x in chunks if (s := x.sequence.source) and not s.is_encoded}
        batches = encoder.batches(sources)
        while batches:
            try:
                self.runner.encode(batch := batches.pop())
            except errors.Misuse:  # The caller was stopped. Another may run the step.
                raise
            except errors.ALL_AND_MEMORY as error:
                if len(batch) > 1:  # Halves need less memory, and fail fewer requests.
                    batches += batch[: len(batch) // 2], batch[len(batch) // 2 :]
                else:
                    is_users = isinstance(error, errors.InvalidArgument)
                    own = [x for x in chunks if x.sequence.source is batch[0]]
                    _fail(own, errors.Misuse(str(error)) if is_users else error)
        return all(x.is_encoded for x in sources)

    def _schedule(self) -> list[Chunk]:
        self._update_queues()
        chunks = self.scheduler.schedule()
        if room := self.scheduler.room_for_drafts(chunks):
            drafts = self.speculator.propose(room)
            return [self.scheduler.with_draft(x, drafts.get(x.sequence, ())) for x in chunks]
        return chunks

    def _postprocess(self, chunks: list[Chunk], sampled: SamplerCall) -> None:
        end, tokens = 0, list[int | None](sampled.tokens.ravel().tolist())
        candidates: dict[int, list[bytes]] = {}
        for chunk in chunks:
            end, sequence = end + chunk.logit_rows, chunk.sequence
            params = sequence.params
            if params.guide or params.logprobs is not None or sequence.scored:
                self._read_details(chunk, end, sampled, tokens)
            if (count := params.candidates) and chunk.samples and not sequence.error:
                if count not in candidates:
                    candidates[count] = sampled.candidates(count)
                sequence.candidates = candidates[count][end - 1]
        self.scheduler.postprocess(chunks, tokens)
        for chunk in chunks:
            if chunk.draft:
                self.speculator.review(chunk)

    def _read_details(
        self, chunk: Chunk, end: int, sampled: SamplerCall, tokens: list[int | None]
    ) -> None:
        """Log-probabilities, logits and a grammar's dead ends, of the rows up to `end`."""
        sequence, _, stop, samples, rows, draft = chunk
        params, own = sequence.params, range(end - len(draft) - 1, end)
        if samples and params.logprobs is not None:
            for position, row in enumerate(own, len(sequence.tokens)):
                sequence.logprobs[position] = sampled.logprobs(row, params.logprobs)
        if samples and params.guide:
            # A dead end within a draft is no error, since the text may never get there.
            for row in filter(sampled.breaks_grammar, own):
                tokens[row] = None
            if tokens[own[0]] is None and not sequence.error:
                sequence.error = errors.Misuse("Every token that the grammar allows is banned.")
        if sequence.scored and (last := stop - sequence.scored[0]) > 0:
            sequence.scored[1][last - rows : last] = self.runner.logits(end - rows, end)

    def _forget_logits(self, sequence: Sequence) -> None:
        if any(x.sequence is sequence for x in self._latest):
            self._latest = []

    def _add_submitted(self) -> None:
        while self._submitted:
            if (sequence := self._submitted.popleft()).is_active:
                self.scheduler.add(sequence)

    def _update_queues(self) -> None:
        scheduler, cache = self.scheduler, self.runner.cache
        self._add_submitted()
        while self._released:
            if (sequence := self._released.popleft()) in scheduler.running:
                self.settle()
            scheduler.remove(sequence)
            self._following = None
            self._forget_logits(sequence)
            if not (self._keeps_cache or scheduler.blocks.used) and cache.is_too_large_to_idle:
                cache.clear()
                scheduler.blocks = BlockManager(cache)


def _fail(chunks: list[Chunk], error: Exception) -> None:
    if errors.is_out_of_memory(error):
        error = errors.Misuse(f"There is too little memory to run the model. {error}")
    for chunk in chunks:
        chunk.sequence.error = error
