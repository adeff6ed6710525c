"""A model that is known by its digest, and is parsed only when something must be compiled."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from preheat import errors
from preheat.cache import Shelf, Store, decode, digest, encode, own_digest
from preheat.engine.weights import Reference, Weights
from preheat.options import Overrides
from preheat.plan import Interface
from preheat.sources import Source

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Model


class OpenModel:
    def __init__(
        self, origin: Path | bytes, store: Store, overrides: Overrides | None = None
    ) -> None:
        self.store = store
        self.source = Source(origin, store, overrides)
        self.weights = Weights()
        self.is_part = False
        self._last_used_key = ""
        self._parsed: Model | None = None
        self._outline_key = digest(
            own_digest(), "outline", self.source.graph.digest, *self.source.overrides.identity
        )
        if interface := self._recall_outline():
            self.interface = interface
        else:
            self.interface = self.parsed().interface
            self.write_outline(store)
        externals = (contents.digest for contents in self.source.externals.values())
        self.key = digest(self._outline_key, *externals)
        """Stands for the graph, its external data and this release."""

    def parsed(self) -> Model:
        from preheat.compiler.frontend import onnx

        self._parsed = self._parsed or onnx.read_model(self.source)
        return self._parsed

    def forget(self) -> None:
        """Let go of the graph and its original weights, until they are needed again."""
        if not self.is_part:
            self._parsed = None
            self.source.forget()

    def preload(self, purpose: str) -> None:
        """Start to read the weights that were last used for `purpose`, while a driver starts."""
        self._last_used_key = digest(self.key, "last used", purpose)
        if (data := self.store.get("plans", self._last_used_key)) is not None:
            self.weights.preload(decode(data), self.store)

    def note_weights(self, references: Sequence[Reference], shelf: Shelf) -> None:
        """Of a plan that has been loaded, for the next process to preload."""
        if self._last_used_key and shelf is self.store and not self.is_part:
            data = encode([x for x in references if not isinstance(x, bytes)])
            if data != shelf.get("plans", self._last_used_key):
                shelf.put("plans", self._last_used_key, data)

    def part(self, model: Model) -> OpenModel:
        """Some of this model's nodes. No two values share a name, so names identify them."""
        part = copy.copy(self)
        part.is_part, part._parsed, part.interface = True, model, model.interface
        nodes = [(node.op_type, node.inputs, node.outputs) for node in model.nodes]
        names = model.interface.inputs, sorted(model.initializers), nodes, model.outputs
        part.key = digest(self.key, repr(names))
        return part

    def write_outline(self, shelf: Shelf) -> None:
        """All that must be known about the graph before its plans can be looked up."""
        shelf.put("plans", self._outline_key, encode((self.interface, [*self.source.externals])))

    def _recall_outline(self) -> Interface | None:
        for shelf in filter(None, (self.store, self.source.bundle)):
            if (data := shelf.get("plans", self._outline_key)) is not None:
                outline: tuple[Interface, tuple[str, ...]] = decode(data)
                interface, locations = outline
                # The reader will meet the same fault, and can name the tensor.
                with contextlib.suppress(errors.NoSuchFile, errors.InvalidGraph):
                    for location in locations:
                        self.source.external(location)
                    return interface
        return None
