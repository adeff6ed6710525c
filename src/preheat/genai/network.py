"""A folder's compiled graphs, which all of its generators share."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from preheat import errors
from preheat.api.config_entries import CACHE_WEIGHTS, switch
from preheat.cache import digest
from preheat.dims import Dim
from preheat.engine import Backend, Engine, OpenModel, Reading
from preheat.engine.engine import Binding
from preheat.genai.config import Description
from preheat.genai.contract import LAST_POSITIONS, LONG_ROWS, ROTARY_SWITCH, SamplerConfig, held
from preheat.genai.folder import member
from preheat.runtime.buffers import Buffer, Layout
from preheat.runtime.program import Invocation
from preheat.sources import Source

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Model
    from preheat.genai.decoder import Decoder
    from preheat.genai.tensor_parallel import TensorParallel

_TYPICAL_PROMPT, _TYPICAL_CAPACITY = 128, 512


class Network:
    def __init__(
        self, description: Description, backend: Backend, team: TensorParallel | None = None
    ) -> None:
        self.description = team.own_part(description, backend) if team else description
        self.ordinal, self._backend, self.team = backend.ordinal, backend, team
        self._whole_wiring = description.wiring
        self._selectors: dict[SamplerConfig, Engine] = {}
        self._scorer: Engine | None = None
        self._lock = threading.Lock()
        self.idle: list[Decoder] = []
        """What the last generator has left, whose cache and graphs the next one may take over."""
        self.device = backend.device
        self.device.holders.add(self)

        self._path = path = member(description.folder, description.filename)
        beside = (x.name for x in path.parent.glob("*data*") if x.name.startswith(path.name))
        files = [path, *(member(path.parent, name) for name in beside)]
        ranks = team.group.size if team else 1
        self.device.check_room(sum(x.stat().st_size for x in files) // ranks)

        model = self._open(all_positions=False)
        model.preload(f"generation on {backend.target}")
        self.input_types = {x.name: x.dtype.numpy for x in model.interface.inputs}
        facts = model.interface.metadata.custom_metadata_map
        self.rotary_switch = int(facts.get(ROTARY_SWITCH, sys.maxsize))
        self.long_rows = int(facts.get(LONG_ROWS, 0))
        # So that neither the first token nor the second waits for a compiler.
        with model.held():
            self.decoder = Engine(model, backend)
            for tokens in (_TYPICAL_PROMPT, 1):
                self._check_width(self._logits_shape(self.decoder, tokens)[-1])
        self.digest = _digest_of(model.source)

    def shrink(self) -> None:
        self.idle.clear()

    def scorer(self) -> Engine | None:
        """The decoder with logits for every position, or `None` if its graph keeps only the last.

        Few programs want it, so it is compiled on first use.
        """
        with self._lock:
            if self._scorer is None:
                with self.team.loading() if self.team else contextlib.nullcontext():
                    model = self._open(all_positions=True)
                    if _digest_of(model.source) != self.digest:
                        raise errors.Misuse(
                            f"{self._path} has changed since it was loaded. Make a new Model."
                        )
                    self._scorer = Engine(model, self._backend)
        is_pruned = self._logits_shape(self._scorer, _TYPICAL_PROMPT)[1] == 1
        return None if is_pruned else self._scorer

    def selector(self, selection: SamplerConfig) -> Engine:
        def read(_: Source) -> Model:
            from preheat.genai.graphs.sampler import selection_model

            return selection_model(selection)

        with self._lock:
            if selection not in self._selectors:
                reading = Reading(repr(selection), read, {})
                model = OpenModel(b"", self._backend.store, reading=reading)
                self._selectors[selection] = Engine(model, self._backend)
            return self._selectors[selection]

    def _open(self, *, all_positions: bool) -> OpenModel:
        wiring = self._whole_wiring

        def read(source: Source) -> Model:
            from preheat.genai.graphs.decoder import read_decoder

            return read_decoder(source, wiring, all_positions=all_positions)

        reading = Reading(repr((wiring, all_positions)), read, self._shapes(_TYPICAL_PROMPT))
        reading = self.team.sharded(reading, wiring) if self.team else reading
        may_store = switch(self.description.session, CACHE_WEIGHTS)
        return OpenModel(self._path, self._backend.store, reading=reading, cache_weights=may_store)

    def _shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        wiring = self.description.wiring
        cache = (1, wiring.kv_heads, _TYPICAL_CAPACITY, wiring.head_size)
        fed = {wiring.ids: (1, tokens), wiring.positions: (1, tokens), LAST_POSITIONS: (1,)}
        return fed | dict.fromkeys(map(held, wiring.pasts), cache)

    def _logits_shape(self, engine: Engine, tokens: int) -> Sequence[Dim]:
        """Compiles the variant for one row of that many tokens."""
        shapes = self._shapes(tokens)
        layouts = {name: (shapes[name], dtype) for name, dtype in self.input_types.items()}
        program = _bind(engine, layouts).variant.program
        assert program is not None
        return program.plan.outputs[0].shape

    def _check_width(self, width: Dim) -> None:
        if width != self.description.vocabulary:
            raise errors.InvalidGraph(
                f"The model gives logits for {width} tokens, but genai_config.json has a "
                f"vocab_size of {self.description.vocabulary}. Correct that."
            )


def invoke(
    engine: Engine,
    inputs: Mapping[str, Buffer],
    outputs: Sequence[Buffer],
) -> Invocation:
    variant, sizes = _bind(engine, {name: (x.shape, x.dtype) for name, x in inputs.items()})
    assert variant.program is not None
    return Invocation(variant.program, sizes, inputs, outputs)


def _digest_of(source: Source) -> str:
    return digest(source.graph.digest, *(x.digest for x in source.externals.values()))


def _bind(engine: Engine, layouts: Mapping[str, Layout]) -> Binding:
    """The variant for inputs of these shapes, whatever they hold."""
    blanks = {x: np.broadcast_to(np.zeros((), x[1]), x[0]) for x in set(layouts.values())}
    _, binding = engine.bind({name: blanks[layout] for name, layout in layouts.items()})
    if binding.variant.program is None or engine.pinned:
        raise errors.NotImplemented(
            "The model's course depends on its data, so it cannot generate."
        )
    return binding
