"""A folder's compiled decoder."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from preheat import errors
from preheat.api.config_entries import CACHE_WEIGHTS, switch
from preheat.cache import digest
from preheat.dtypes import DType
from preheat.engine import Backend, Engine, OnnxFile, OnnxModel
from preheat.engine.backends import PlanVariant
from preheat.genai import contract
from preheat.genai.folder.config import ModelConfig
from preheat.genai.folder.files import member
from preheat.genai.stages import DecoderIO
from preheat.options import CompileMode, Overrides
from preheat.plan import GpuTarget, PartitionedModel, Target
from preheat.runtime.buffers import Buffer, Layout
from preheat.runtime.program import Invocation
from preheat.runtime.ranks import Transport
from preheat.sources import ModelSource

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Lowered, ParsedModel
    from preheat.genai.core.tensor_parallel import TensorParallel

_TYPICAL_BLOCKS = 8


class StepShape(NamedTuple):
    """The sizes of the decoder's inputs. See `contract`."""

    rows: int
    tokens: int
    sequences: int
    table_width: int
    logits: int
    source_width: int = 16
    beams: int = 1

    def of_inputs(self) -> dict[str, tuple[int, ...]]:
        return {
            contract.PER_TOKEN: (len(contract.PLANES), self.rows, self.tokens),
            contract.BLOCK_TABLE: (self.sequences, self.table_width),
            contract.SOURCE_TABLE: (self.sequences, self.source_width),
            contract.SOURCE_LAST_KEYS: (self.rows, self.tokens),
            contract.BEAMS: (self.beams,),
            contract.CU_SEQLENS: (self.sequences + 1,),
            contract.LOGIT_INDICES: (self.logits,),
            contract.ADAPTERS: (self.rows, self.tokens, 1),
        }


_ONE_TOKEN, _DECODING = StepShape(1, 1, 1, 8, 1), StepShape(4, 1, 4, 8, 4)
_PACKED = StepShape(1, 128, 2, 8, 2)


class Decoder(NamedTuple):
    engine: Engine
    feeds: Mapping[str, Buffer]
    """Its inputs beyond a step's and the KV cache: any bank of adapters."""


class Network:
    """One model on one device."""

    def __init__(
        self,
        model_config: ModelConfig,
        backend: Backend,
        parallel: TensorParallel | None,
        data: Mapping[str, bytes],
    ) -> None:
        """`data` has the contents of any files that are not to be read from the folder."""
        self.model_config = parallel.own_shard(model_config, backend) if parallel else model_config
        self.backend, self.device, self.ordinal = backend, backend.device, backend.ordinal
        self.parallel = parallel
        self.cache_names = [contract.paged_name(name) for name in model_config.io.pasts]

        if model_config.io.has_float8_cache and not _reads_float8(target := backend.target):
            raise errors.Misuse(f"A KV cache in float8 needs sm_89 or later, and this is {target}.")
        ranks = parallel.group.size if parallel else 1
        if parallel and model_config.stages:
            raise errors.Misuse("An encoder-decoder cannot be sharded. Give it no communicator.")
        names = {model_config.filename, *(x.filename for x in model_config.stages.values())}
        self._origins = {name: _locate(model_config.folder, name, data) for name in names}
        self.device.check_room(sum(size for _, size in self._origins.values()) // ranks)
        self._shard = (parallel.group.rank, ranks) if parallel else None
        self._whole_io, self._overrides = model_config.io, None
        if data:
            files = {name: x for name, x in data.items() if name not in names}
            beside = (model_config.folder / model_config.filename).parent
            self._overrides = Overrides(files=files, data_folder=beside)

        model = self._open(lora_kinds=())
        model.preload(f"generation on {backend.target}")
        self.cache_type = model.interface.inputs[-1].dtype.numpy
        self._facts = facts = model.interface.metadata.custom_metadata_map
        self.is_pruned = contract.IS_PRUNED in facts
        self.max_positions = int(facts.get(contract.MAX_POSITIONS, sys.maxsize))
        self.rope_switch = int(facts.get(contract.ROPE_SWITCH, sys.maxsize))
        self.long_rope_offset = int(facts.get(contract.LONG_ROPE_OFFSET, 0))
        self._forms = [_PACKED, _ONE_TOKEN]
        """The variants that are loaded ahead, so that no first or second token waits for one."""
        self.decoder = self._load(model, {})
        self.digest = _digest_of(model.file.source)

    @cached_property
    def lora_targets(self) -> dict[str, contract.LoraTarget]:
        found = json.loads(self._facts[contract.LORA_TARGETS])
        return {name: contract.LoraTarget(*x) for name, x in found.items()}

    @cached_property
    def transport(self) -> Transport | None:
        return self.parallel.group.transport(self.ordinal) if self.parallel else None

    @property
    def typical_cache(self) -> list[Layout]:
        io, block_size = self.model_config.io, self.model_config.batching.block_size
        shape = _TYPICAL_BLOCKS, io.kv_heads, block_size, io.head_size
        return [(shape, self.cache_type)] * len(self.cache_names)

    def open(
        self, filename: str, read: Callable[[ModelSource], ParsedModel], edits: str
    ) -> OnnxFile:
        """One of the folder's graphs. `edits` is all that `read` depends on, apart from that."""
        return OnnxFile(
            self._origins[filename][0],
            self.backend.store,
            self._overrides,
            cache_weights=switch(self.model_config.session, CACHE_WEIGHTS),
            read=read,
            edits=edits,
        )

    def warm_up(self, decoder: Decoder) -> None:
        """Adds the variant in which several sequences decode, and waits for every kernel."""
        self._forms = [*self._forms[:2], _DECODING]
        self._load_variant(decoder, _DECODING)
        finish_building(decoder.engine, self.backend)

    def with_lora(self, kinds: Collection[str], bank: Mapping[str, Buffer]) -> Decoder:
        """A second decoder, in which adapters update the matmuls of those kinds."""
        model = self._open(tuple(sorted(kinds)))
        if _digest_of(model.file.source) != self.digest:
            raise errors.Misuse(f"{model.name} has changed since it was loaded. Make a new Model.")
        decoder = self._load(model, bank)
        if _DECODING in self._forms:
            finish_building(decoder.engine, self.backend)
        return decoder

    def _open(self, lora_kinds: tuple[str, ...]) -> _DecoderModel:
        block_size, on_gpu = self.model_config.batching.block_size, self.ordinal is not None
        edits = self._whole_io, block_size, lora_kinds, on_gpu, self._shard
        file = self.open(self.model_config.filename, partial(_read_decoder, *edits), repr(edits))
        return _DecoderModel(file, self._shard)

    def _load(self, model: _DecoderModel, bank: Mapping[str, Buffer]) -> Decoder:
        with model.held():
            decoder = Decoder(Engine(model, self.backend, lazy=True), bank)
            for shape in self._forms:
                self._load_variant(decoder, shape)
        return decoder

    def _load_variant(self, decoder: Decoder, shape: StepShape) -> None:
        vocabulary = self.model_config.vocabulary
        shapes = shape.of_inputs() | dict.fromkeys(self.cache_names, self.typical_cache[0][0])
        # One group would look like broadcasting, and be compiled in.
        shapes |= {name: (max(x.shape[0], 2), *x.shape[1:]) for name, x in decoder.feeds.items()}
        layouts = {x.name: (shapes[x.name], x.dtype.numpy) for x in decoder.engine.interface.inputs}
        if (width := bind(decoder.engine, layouts)[0].plan.outputs[0].shape[-1]) != vocabulary:
            raise errors.InvalidGraph(
                f"The model gives logits for {width} tokens, but its configuration has a "
                f"vocab_size of {vocabulary}. Correct that."
            )


class _DecoderModel(OnnxModel):
    """The edited decoder. With a `shard`, which is a rank and a count, that rank's part of it."""

    def __init__(self, file: OnnxFile, shard: tuple[int, int] | None) -> None:
        super().__init__(file)
        self._shard = shard

    def lower(
        self, example: Mapping[str, Buffer] | None, *, may_pin: bool
    ) -> Lowered | PartitionedModel:
        lowered = super().lower(example, may_pin=may_pin)
        if self._shard is None or isinstance(lowered, PartitionedModel):
            return lowered
        from preheat.compiler.passes.sharding import Shard
        from preheat.genai.graphs.sharded import shard_decoder

        return replace(lowered, graph=shard_decoder(lowered.graph, Shard(*self._shard)))


def _reads_float8(target: Target) -> bool:
    return not isinstance(target, GpuTarget) or target.has_tensor_cores(DType.FLOAT8_E4M3FN)


def _locate(folder: Path, name: str, data: Mapping[str, bytes]) -> tuple[Path | bytes, int]:
    """The graph, and its size with its external data."""
    origin = data[name] if name in data else member(folder, name)
    path = folder / name
    beside = {x.name for x in path.parent.glob("*data*") if x.name.startswith(path.name)}
    files = [member(path.parent, x) for x in beside - data.keys()] + [path] * (name not in data)
    return origin, sum(x.stat().st_size for x in files) + sum(map(len, data.values()))


def _read_decoder(
    io: DecoderIO,
    block_size: int,
    lora_kinds: Collection[str],
    groups_beams: bool,
    shard: tuple[int, int] | None,
    source: ModelSource,
) -> ParsedModel:
    from preheat.genai.graphs.decoder import read_decoder

    model = read_decoder(source, io, block_size, lora_kinds, groups_beams)
    if shard is None:
        return model
    from preheat.compiler.passes.sharding import Shard
    from preheat.genai.graphs.sharded import with_own_heads

    return with_own_heads(model, io, Shard(*shard))


def invoke(engine: Engine, inputs: Mapping[str, Buffer], outputs: Sequence[Buffer]) -> Invocation:
    """A call of the engine on those buffers that it takes, compiled and bound but not yet run."""
    inputs = {x.name: inputs[x.name] for x in engine.interface.inputs}
    variant, sizes = bind(engine, {name: (x.shape, x.dtype) for name, x in inputs.items()})
    return Invocation(variant.program, sizes, inputs, outputs)


def finish_building(engine: Engine, backend: Backend) -> None:
    if backend.policy.mode is not CompileMode.NEVER:
        engine.finish()


def _digest_of(source: ModelSource) -> str:
    return digest(source.graph.digest, *(x.digest for x in source.externals.values()))


def blank(layout: Layout) -> Buffer:
    """It takes no memory, and is only for binding."""
    return np.broadcast_to(np.zeros((), layout[1]), layout[0])


def bind(engine: Engine, layouts: Mapping[str, Layout]) -> tuple[PlanVariant, Mapping[str, int]]:
    """The variant for inputs of these shapes, whatever they hold."""
    blanks = {x: blank(x) for x in set(layouts.values())}
    _, (variant, sizes) = engine.bind({name: blanks[layout] for name, layout in layouts.items()})
    if not isinstance(variant, PlanVariant) or engine.pinned:
        raise errors.NotImplemented(
            "The model's course depends on its data, so it cannot generate."
        )
    return variant, sizes
