"""Runs the stages that come before the decoder, which write sources into the paged KV cache."""

from __future__ import annotations

from collections import abc
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from preheat.dtypes import Array
from preheat.engine import Engine, OnnxModel
from preheat.genai import contract
from preheat.genai.core.network import Network, bind, blank, finish_building
from preheat.genai.core.sequence import Source
from preheat.genai.stages import SOURCE, SOURCE_MASK, DecoderIO, Stage
from preheat.lru import LruCache
from preheat.runtime.buffers import Buffer, Layout
from preheat.runtime.program import FixedCall, Invocation
from preheat.sources import ModelSource

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import ParsedModel

_BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
"""The most keys of a batch, with its padding: enough to fill the device, with little scratch."""
_FREE_PADDING = {"cpu": 32, "gpu": 1024}
"""So many tokens cost about as much as another pass over the weights."""
_TYPICAL_TOKENS, _TYPICAL_FEATURES = 64, (80, 3000)
_MOST_CALLS = 4
"""Each holds its batch's inputs and states. Recordings come in few shapes."""

_HostInputs: TypeAlias = list[tuple[str, Array]]
"""Buffers that a call reads, each with the name of what it is to hold."""


class Encoder:
    """The stages of a batch of sources are one call, so their states never leave the device.

    Batches of one shape share that call, which on a GPU becomes a CUDA graph.
    """

    def __init__(self, network: Network) -> None:
        self._network, model_config = network, network.model_config
        self._block_size = model_config.batching.block_size
        self._stages: list[tuple[Stage, Engine]] = []
        for stage in model_config.stages.values():
            edits = stage, model_config.io, self._block_size, network.cache_type
            file = network.open(stage.filename, partial(_read_stage, *edits), repr(edits))
            self._stages.append((stage, Engine(OnnxModel(file), network.backend, lazy=True)))
        facts = (x.interface.metadata.custom_metadata_map for _, x in self._stages)
        kind = "cpu" if network.ordinal is None else "gpu"
        mixes_rows = any(contract.MIXES_ROWS in x for x in facts)
        self._batch_tokens = 0 if mixes_rows else _BATCH_TOKENS[kind]
        self._free_padding = _FREE_PADDING[kind]
        self._calls: LruCache[tuple[int, ...], tuple[FixedCall, _HostInputs]]
        self._calls = LruCache(_MOST_CALLS)
        network.device.holders.add(self)

    def warm_up(self) -> None:
        """Loads the variants for one source and for several, and waits for every kernel."""
        source = self._typical_source()
        cache = list(map(blank, self._network.typical_cache))
        for count in (2, 1):
            self._bind([source] * count, cache, blank)
        for _, engine in self._stages:
            finish_building(engine, self._network.backend)

    def batches(self, sources: abc.Iterable[Source]) -> list[list[Source]]:
        """Sources of about one length go together. Features have no mask, and so no padding."""
        found: list[list[Source]] = []
        padding = 0
        for source in sorted(sources, key=lambda x: -x.length):
            if found:
                first, count = found[-1][0], len(found[-1]) + 1
                padding += first.length - source.length
                can_pad = source.values.ndim == 1 or source.values.shape == first.values.shape
                is_cheap = padding <= self._free_padding
                if can_pad and is_cheap and count * first.length <= self._batch_tokens:
                    found[-1].append(source)
                    continue
            found.append([source])
            padding = 0
        return found

    def encode(self, batch: list[Source], cache: abc.Sequence[Buffer]) -> None:
        """Fills the blocks of a batch whose longest source is first."""
        shape = len(batch), *batch[0].values.shape
        # A call that fails is not kept, since the batch's halves may need its memory.
        if (bound := self._calls.pop(shape)) is None:
            invocations, inputs = self._bind(batch, cache, self._network.device.temporary)
            bound = FixedCall.chain(invocations), inputs
        call, inputs = bound
        self._fill(inputs, batch)
        call()
        self._calls.put(shape, bound)
        for source in batch:
            source.is_encoded = True

    def shrink(self) -> None:
        """Drops every call. They hold their states, and refer to the cache's tensors."""
        self._calls.trim()

    def _bind(
        self,
        batch: list[Source],
        cache: abc.Sequence[Buffer],
        allocate: abc.Callable[[Layout], Buffer],
    ) -> tuple[list[Invocation], _HostInputs]:
        keys = len(batch), batch[0].length
        shapes = {SOURCE: (len(batch), *batch[0].values.shape), SOURCE_MASK: keys}
        shapes[contract.SOURCE_SLOTS] = keys
        inputs: _HostInputs = []
        states: dict[str, Buffer] = {}
        invocations = []
        for stage, engine in self._stages:
            types = {x.name: x.dtype.numpy for x in engine.interface.inputs}
            names, feeds = dict(stage.inputs), dict[str, Buffer]()
            if stage.cached:
                names[contract.SOURCE_SLOTS] = contract.SOURCE_SLOTS
                feeds.update(zip(self._network.cache_names, cache, strict=True))
            for state, name in names.items():
                if state in shapes:
                    feeds[name] = buffer = np.zeros(shapes[state], types[name])
                    inputs.append((state, buffer))
                else:
                    feeds[name] = states[state]
            variant, sizes = bind(engine, {name: (x.shape, x.dtype) for name, x in feeds.items()})
            layouts = variant.program.bind(sizes).outputs
            states |= {x: allocate(y) for x, y in zip(stage.outputs, layouts, strict=False)}
            outputs = [*(states[x] for x in stage.outputs), *(cache if stage.cached else ())]
            invocations.append(Invocation(variant.program, sizes, feeds, outputs))
        return invocations, inputs

    def _fill(self, inputs: _HostInputs, batch: list[Source]) -> None:
        """The sources, padded on the right, with their mask and their slot mapping."""
        size, slots = self._block_size, np.full((len(batch), batch[0].length), -1, np.int32)
        for row, source in zip(slots, batch, strict=True):
            own = np.add.outer(np.array(source.blocks) * size, np.arange(size)).ravel()
            row[: source.length] = own[: source.length]
        for state, buffer in inputs:
            if state == SOURCE:
                for row, source in zip(buffer, batch, strict=True):
                    row[: len(source.values)], row[len(source.values) :] = source.values, 0
            else:
                buffer[...] = slots >= 0 if state == SOURCE_MASK else slots

    def _typical_source(self) -> Source:
        (stage, engine), source = self._stages[0], self._network.model_config.source
        assert source
        if not source.is_audio:
            return Source(np.zeros(count := min(_TYPICAL_TOKENS, source.max_length), int), count)
        [declared] = (x.shape for x in engine.interface.inputs if x.name == stage.inputs[SOURCE])
        pairs = zip((declared or (1, *_TYPICAL_FEATURES))[1:], _TYPICAL_FEATURES, strict=True)
        return Source.of_features(np.zeros([x if isinstance(x, int) else y for x, y in pairs], "f"))


def _read_stage(
    stage: Stage, io: DecoderIO, block_size: int, cache_type: np.dtype[Any], source: ModelSource
) -> ParsedModel:
    from preheat.genai.graphs.stage import read_stage

    inputs, outputs = list(stage.inputs.values()), list(stage.outputs.values())
    return read_stage(source, io, block_size, cache_type, inputs, outputs, stage.cached)
