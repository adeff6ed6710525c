"""A model that is known by its digest, and is parsed only when something must be compiled."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat import errors
from preheat.cache import BlobStore, Store, digest, encode, own_digest, recall
from preheat.dtypes import DType
from preheat.engine.locks import ProcessLock
from preheat.engine.weights import Reference, Weights
from preheat.options import Overrides
from preheat.plan import Declaration, Interface, Segment
from preheat.sources import Source

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Model
    from preheat.compiler.ir import Graph


class Reading(NamedTuple):
    """Another way to make a model of a source, such as to read it and then edit it."""

    identity: str
    """All that the result depends on, apart from the source."""
    read: Callable[[Source], Model]
    shapes: Mapping[str, tuple[int, ...]]
    """Typical shapes of some inputs, which spare the compiler a guess."""
    rewrite: Callable[[Graph], Graph] | None = None
    """A pass for each variant, ahead of the usual ones."""


class OpenModel:
    """Large files are hashed in the background, until something needs their digests."""

    def __init__(
        self,
        origin: Path | bytes,
        store: Store,
        overrides: Overrides | None = None,
        reading: Reading | None = None,
        cache_weights: bool | None = None,
    ) -> None:
        self.store, self.reading = store, reading
        self.source = Source(origin, store, overrides, cache_weights)
        self.weights = Weights()
        self.starting = ProcessLock()
        """Held while an engine is made for a part."""
        self._cut_from: tuple[OpenModel, Segment] | None = None
        self._parsing = ProcessLock()
        self._last_used_key = ""
        self._parsed: Model | None = None
        self._is_held = False
        changes = [*self.source.overrides.identity, *([reading.identity] if reading else [])]
        self._context = digest(own_digest(), *changes)
        """All that the model depends on, apart from its files."""
        self._interface: Interface | None = None
        self._key = ""
        self._declared: dict[str, Declaration] = {}
        self._fixed_axes: dict[str, Collection[int] | str] = {}
        if not self.source.is_large:
            self._read_outline()  # It names the external data, whose hashing can then start.

    @property
    def interface(self) -> Interface:
        return self._interface or self._read_outline()

    @property
    def declared(self) -> Mapping[str, Declaration]:
        """The inputs of the whole model, even in a part."""
        if self._interface is None:
            self._read_outline()
        return self._declared

    @property
    def key(self) -> str:
        """Stands for the graph, its external data and this release."""
        if not self._key:
            if self._interface is None:
                self._read_outline()
            externals = (contents.digest for contents in self.source.externals.values())
            self._key = digest(self._outline_key, *externals)
        return self._key

    def may_store_weights(self, blobs: BlobStore) -> bool:
        """A bundle is written because the user asked for one, but the cache is not."""
        return not (self.source.is_private and isinstance(blobs, Store))

    @property
    def is_part(self) -> bool:
        return self._cut_from is not None

    def parsed(self) -> Model:
        from preheat.compiler.frontend import onnx

        if self._cut_from:
            whole, segment = self._cut_from
            return whole.parsed().part(self.interface, segment.outputs)
        read = self.reading.read if self.reading else onnx.read_model
        with self._parsing():
            self._parsed = self._parsed or read(self.source)
            return self._parsed

    def forget(self) -> None:
        """Let go of the graph and its original weights, until they are needed again."""
        if not (self.is_part or self._is_held):
            with self._parsing():
                self._parsed = None
                self.source.forget()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Forget nothing meanwhile, so that several variants come of one reading."""
        self._is_held = True
        try:
            with self.weights.held():
                yield
        finally:
            self._is_held = False
            self.forget()

    @property
    def is_parsed(self) -> bool:
        return self._parsed is not None

    def preload(self, purpose: str) -> None:
        """Start to read the weights that were last used for `purpose`, while a driver starts.

        A file's digest is not known yet, so this goes by its path. Weights are stored under their
        own digests, so a wrong guess only reads some that no plan will ask for.
        """
        name = str(self.source.path or self.source.graph.digest)
        self._last_used_key = digest(self._context, "last used", name, purpose)
        if (references := recall(self.store, "plans", self._last_used_key)) is not None:
            self.weights.preload(references, self.store)

    def note_weights(self, references: Sequence[Reference], blobs: BlobStore) -> None:
        """Of a plan that has been loaded, for the next process to preload."""
        if self._last_used_key and blobs is self.store and not self.is_part:
            data = encode([x for x in references if not isinstance(x, bytes)])
            if data != blobs.get("plans", self._last_used_key):
                blobs.put("plans", self._last_used_key, data)

    def part(self, segment: Segment, feeds: Mapping[str, Any]) -> OpenModel:
        """Some of the model's nodes. `feeds` has an example of each input that is computed."""
        whole = self._cut_from[0] if self._cut_from else self
        inputs = tuple(
            self.declared.get(name) or Declaration(name, DType.of(feeds[name]), None)
            for name in segment.inputs
        )
        outputs = tuple(x for x in whole.interface.outputs if x.name in segment.outputs)
        part = copy.copy(whole)
        part._cut_from, part._parsed = (whole, segment), None
        part._interface = replace(
            whole.interface, inputs=inputs, optional_inputs=(), outputs=outputs
        )
        part._key = digest(whole.key, repr((inputs, segment.outputs)))
        return part

    def note_fixed_axes(self, name: str, axes: Collection[int] | str) -> None:
        """Those axes of a value whose lengths do not change, or another value that has the same."""
        self._fixed_axes[name] = axes

    def fixed_axes(self) -> dict[str, Collection[int]]:
        """Of the inputs. Compiling their lengths in keeps the kernels after a cut fast."""
        found = {}
        for declared in self.interface.inputs:
            axes: Collection[int] | str = declared.name
            while isinstance(axes, str):
                axes = self._fixed_axes.get(axes, ())
            found[declared.name] = axes
        return found

    def write_outline(self, blobs: BlobStore) -> None:
        """All that must be known about the graph before its plans can be looked up."""
        blobs.put("plans", self._outline_key, encode((self.interface, [*self.source.externals])))

    @property
    def _outline_key(self) -> str:
        return digest(self._context, "outline", self.source.graph.digest)

    def _read_outline(self) -> Interface:
        recalled = self._recall_outline()
        self._interface = interface = recalled or self.parsed().interface
        # Metadata often holds labels or a vocabulary, which are as private as the weights.
        if not recalled and self.may_store_weights(self.store):
            self.write_outline(self.store)
        for x in interface.all_inputs:
            self._declared[x.name] = x
            fixed = [axis for axis, length in enumerate(x.shape or ()) if isinstance(length, int)]
            self._fixed_axes[x.name] = fixed
        return interface

    def _recall_outline(self) -> Interface | None:
        for blobs in filter(None, (self.store, self.source.bundle)):
            if stored := recall(blobs, "plans", self._outline_key):
                outline: tuple[Interface, tuple[str, ...]] = stored
                interface, locations = outline
                # The reader will meet the same fault, and can name the tensor.
                with contextlib.suppress(errors.NoSuchFile, errors.InvalidGraph):
                    for location in locations:
                        self.source.external(location)
                    return interface
        return None
