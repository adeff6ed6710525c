"""Runs a step on the device: the decoder over the scheduler's chunks, and then the sampler."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import abc
from typing import NamedTuple

import numpy as np

from preheat import errors
from preheat.dtypes import Array
from preheat.genai import contract
from preheat.genai.core.encoder import Encoder
from preheat.genai.core.kv_cache import KVCache
from preheat.genai.core.network import Decoder, Network, StepShape, invoke
from preheat.genai.core.sampler import Rows, Sampler, SamplerCall, Stages, power_of_two
from preheat.genai.core.sequence import Chunk, Sequence, Source, int32s
from preheat.lru import LruCache
from preheat.runtime.buffers import Buffer, rows_of
from preheat.runtime.program import FixedCall, Pending

_MOST_SHAPES, _MOST_SAMPLERS = 128, 8
_LEAST_TABLE_TOKENS = 256
_LEAST_GPU_TABLE_TOKENS = 4096
"""A wider block table costs almost nothing, and each new width costs a CUDA graph."""


class _Buffers:
    """The decoder's inputs at one shape, and its calls with each kind of sampler."""

    def __init__(self, shape: StepShape) -> None:
        self.feeds = {name: np.zeros(x, np.int32) for name, x in shape.of_inputs().items()}
        planes = self.feeds[contract.PER_TOKEN].reshape(len(contract.PLANES), -1)
        self.tokens, self.last_keys, self.positions, self.slots = _row_views(planes)
        self.block_tables = _row_views(self.feeds[contract.BLOCK_TABLE])
        self.source_tables = _row_views(self.feeds[contract.SOURCE_TABLE])
        self.source_last_keys = self.feeds[contract.SOURCE_LAST_KEYS].ravel()
        self.adapters = self.feeds[contract.ADAPTERS].ravel()
        self.calls: LruCache[tuple[Stages, bool], tuple[FixedCall, SamplerCall]] = LruCache(
            _MOST_SAMPLERS
        )


class Step(NamedTuple):
    """Chunks whose inputs are in place, but for their tokens, which are read as it starts."""

    chunks: list[Chunk]
    shape: StepShape
    buffers: _Buffers
    tables: dict[Sequence, memoryview]
    has_adapters: bool
    rows: Rows | None
    """What the sampler is to do, unless that depends on the tokens."""

    def point_to_blocks(self, sequences: abc.Iterable[Sequence]) -> None:
        """Writes the block tables of those that are in it, as is needed if their blocks change."""
        for sequence in sequences:
            if table := self.tables.get(sequence):
                table[: len(sequence.blocks)] = sequence.blocks


class ModelRunner:
    """Steps of one shape share buffers, so on a GPU each is one CUDA graph.

    There, shapes are rounded up to buckets, and the padding attends to nothing and is not cached.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._device = network, network.device
        self._on_gpu = network.ordinal is not None
        self.sampler = Sampler(network.backend, network.model_config.vocabulary)
        self.encoder = Encoder(network) if network.model_config.stages else None
        self._buffers: LruCache[StepShape, _Buffers] = LruCache(_MOST_SHAPES)
        self._pending: list[Pending] = []
        """The step that is running, if any."""
        self._logits: dict[int, Buffer] = {}
        """The model's, and two that the sampler's editors write in turn. All shapes share them."""
        self.lora: Decoder | None = None
        """The decoder for steps in which some sequence has an adapter."""
        # Neither refers back to the runner, so dropping a model frees its memory at once.
        pending, buffers, encoder = self._pending, self._buffers, self.encoder
        self.cache = KVCache(network, lambda: _wait(pending), lambda: _forget(buffers, encoder))
        least = _LEAST_GPU_TABLE_TOKENS if self._on_gpu else _LEAST_TABLE_TOKENS
        self._least_width = -(-least // self.cache.block_size)

    def warm_up(self) -> None:
        self.sampler.warm_up(self._network.model_config)
        if self._on_gpu:
            self.cache.copies.warm_up()
        if self.encoder:
            self.encoder.warm_up()

    def encode(self, batch: list[Source]) -> None:
        """No step may be running."""
        assert self.encoder
        self.cache.flush()
        self.encoder.encode(batch, self.cache.tensors)

    def use_lora(self, decoder: Decoder) -> None:
        self.lora = decoder
        _forget(self._buffers)

    def prepare(self, chunks: list[Chunk]) -> Step:
        """It may be called while the step before is running."""
        size, shape = self.cache.block_size, self._shape_of(chunks)
        buffers = self._buffers.get(shape) or self._buffers.put(shape, _Buffers(shape))
        last_keys, positions, slots, at = buffers.last_keys, buffers.positions, buffers.slots, 0
        for sequence, start, stop, _, _, _ in chunks:
            for key in range(start, stop):
                last_keys[at], positions[at] = key, key + sequence.rope_offset
                slots[at] = sequence.blocks[key // size] * size + key % size
                at += 1
        for padding in range(at, len(slots)):
            last_keys[padding] = slots[padding] = -1
        if self.encoder:
            _point_to_sources(chunks, buffers)
        if shape.tokens > 1:
            ends = list(itertools.accumulate(x.stop - x.start for x in chunks))
            wanted = (range(end - x.logit_rows, end) for x, end in zip(chunks, ends, strict=True))
            # The last sequence takes the padding.
            _fill(buffers.feeds[contract.CU_SEQLENS], [0, *ends[:-1]], shape.tokens)
            _fill(buffers.feeds[contract.LOGIT_INDICES], [*itertools.chain(*wanted)], 0)
        if has_adapters := bool(self.lora) and any(x.sequence.params.adapter for x in chunks):
            each = ([x.sequence.params.adapter] * (x.stop - x.start) for x in chunks)
            _fill(buffers.adapters, [*itertools.chain(*each)], 0)
        needs_tokens = any(x.sequence.params.needs_tokens for x in chunks)
        rows = None if needs_tokens else self.sampler.describe(chunks)
        if rows and (bound := buffers.calls.get((rows.stages, has_adapters))):
            bound[1].fill(rows)
        tables = dict(zip((x.sequence for x in chunks), buffers.block_tables, strict=False))
        step = Step(chunks, shape, buffers, tables, has_adapters, rows)
        step.point_to_blocks(tables)
        return step

    def start(self, step: Step) -> SamplerCall:
        """A GPU goes on with it meanwhile. The tokens are in the result after `wait`."""
        chunks, shape, buffers, _, has_adapters, rows = step
        if shape.tokens == 1:
            tokens = int32s([x.sequence.tokens[x.start] for x in chunks])
        else:
            tokens = int32s()
            for sequence, start, stop, _, _, draft in chunks:
                tokens += sequence.tokens[start:stop] + int32s(draft)
        buffers.tokens[: len(tokens)] = tokens
        rows = rows or self.sampler.describe(chunks)
        call, sampler = buffers.calls.get((rows.stages, has_adapters)) or self._bind(
            step, rows.stages
        )
        sampler.fill(rows)
        if parallel := self._network.parallel:
            parallel.check_same_step(tokens.tobytes(), chunks)
        self.cache.flush()
        self._pending[:] = [call.start()]
        return sampler

    def wait(self) -> None:
        try:
            for run in self._pending:
                run.wait()
        finally:
            self._pending.clear()

    def sample(self, sequences: abc.Sequence[Sequence], logits: Array) -> SamplerCall:
        """Runs the sampler alone, on a row of logits from the host for each sequence."""
        rows = self.sampler.describe([Chunk(x, len(x.tokens), len(x.tokens)) for x in sequences])
        target, sampler = self._sampler_call(len(logits), rows.stages)
        self._device.write(target, logits)
        sampler.fill(rows)
        FixedCall.chain(sampler.invocations)()
        return sampler

    def logits(self, start: int, stop: int) -> Array:
        """Rows of the latest step's."""
        return np.array(self._device.read(rows_of(self._logits[0], start, stop)))

    def _shape_of(self, chunks: list[Chunk]) -> StepShape:
        count, tokens, logits, width = len(chunks), 0, 0, self._least_width
        for sequence, start, stop, _, logit_rows, _ in chunks:
            tokens, logits = tokens + stop - start, logits + logit_rows
            if len(sequence.blocks) > width:
                width = len(sequence.blocks)
        width, source_width = power_of_two(width), self._least_width
        if self.encoder:
            widths = (len(source.blocks) for x in chunks if (source := x.sequence.source))
            source_width = power_of_two(max(source_width, *widths))
        if tokens == count:
            beams = _beams(chunks) if self._on_gpu and self.encoder else 1
            count = _bucket(count) if self._on_gpu else count
            return StepShape(count, 1, count, width, count, source_width, beams)
        if self._on_gpu:
            tokens, count, logits = _bucket(tokens), power_of_two(count), _bucket(logits)
        return StepShape(1, tokens, count, width, logits, source_width)

    def _bind(self, step: Step, stages: Stages) -> tuple[FixedCall, SamplerCall]:
        network, tensors = self._network, self.cache.tensors
        engine, bank = self.lora if self.lora and step.has_adapters else network.decoder
        logits, sampler = self._sampler_call(step.shape.logits, stages)
        feeds = {
            **step.buffers.feeds,
            **bank,
            **dict(zip(network.cache_names, tensors, strict=True)),
        }
        decoder = invoke(engine, feeds, [logits, *tensors])
        call = FixedCall.chain([decoder, *sampler.invocations], network.transport)
        return step.buffers.calls.put((stages, step.has_adapters), (call, sampler))

    def _sampler_call(self, rows: int, stages: Stages) -> tuple[Buffer, SamplerCall]:
        count = 1 + min(len(stages.editors), 2)
        logits = [self._logits_buffer(number, rows) for number in range(count)]
        return logits[0], SamplerCall(self.sampler, stages, logits)

    def _logits_buffer(self, number: int, rows: int) -> Buffer:
        if number not in self._logits or self._logits[number].shape[0] < rows:
            _forget(self._buffers)
            layout = (power_of_two(rows), self.sampler.vocabulary), np.dtype(np.float32)
            self._logits[number] = self._device.empty(layout)
        return rows_of(self._logits[number], 0, rows)


def _beams(chunks: list[Chunk]) -> int:
    """The longest runs into which the rows can be cut, so that each has one source."""
    runs = itertools.groupby(x.sequence.source for x in chunks)
    common = math.gcd(*(len(list(run)) for _, run in runs))
    return next(n for n in range(contract.MOST_BEAMS, 0, -1) if common % n == 0)


def _point_to_sources(chunks: list[Chunk], buffers: _Buffers) -> None:
    last_keys: list[int] = []
    for table, chunk in zip(buffers.source_tables, chunks, strict=False):
        source = chunk.sequence.source
        assert source
        table[: len(source.blocks)] = source.blocks
        last_keys += [source.length - 1] * (chunk.stop - chunk.start)
    _fill(buffers.source_last_keys, last_keys, -1)


def _row_views(table: Array) -> list[memoryview]:
    """They take a few numbers several times as quickly as an array does.

    On Windows, NumPy calls its int32 a `long`, which a memoryview will not mix with an `int`.
    """
    return [row.data.cast("B").cast("i") for row in table]


def _wait(pending: list[Pending]) -> None:
    with contextlib.suppress(*errors.ALL):  # `ModelRunner.wait` will report it.
        for run in pending:
            run.wait()


def _forget(buffers: LruCache[StepShape, _Buffers], encoder: Encoder | None = None) -> None:
    for each in buffers.values():
        each.calls.trim()
    if encoder:
        encoder.shrink()


def _bucket(count: int) -> int:
    """1, 2, 4, 8, then multiples of 8, and from 128 on eight sizes to each power of two."""
    step = max(8, power_of_two(count) // 16)
    return power_of_two(count) if count <= 8 else count + -count % step


def _fill(target: Array, numbers: abc.Sequence[int], padding: int) -> None:
    target[: len(numbers)], target[len(numbers) :] = numbers, padding
