"""A model's variants, and the table that sends a repeated call straight to its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat.dtypes import Array
from preheat.engine.backends import Backend, Variant
from preheat.engine.feeds import conform
from preheat.engine.regions import Region

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Model, NeedsHost

MAX_VARIANTS = 8
MAX_BINDINGS = 1024
MAX_SWITCHED_VARIANTS = 4
"""An input that steers control flow and keeps changing is data after all."""


class Binding(NamedTuple):
    variant: Variant
    sizes: Mapping[str, int]


class Engine:
    """Runs one model on one back end, from any number of threads."""

    def __init__(
        self, source: Path | bytes | Model, backend: Backend, *, is_segment: bool = False
    ) -> None:
        from preheat.compiler.frontend import onnx

        self._model = source if isinstance(source, onnx.Model) else onnx.read_model(source)
        self._backend = backend
        self._is_segment = is_segment
        self.interface = self._model.interface
        self.variants: list[Variant] = []
        self._bindings: dict[Hashable, Binding] = {}
        self.pinned: frozenset[str] = frozenset()
        """The inputs whose values some variant has compiled in."""
        self._regions: dict[Hashable, Region] = {}
        self._clock = itertools.count(1)
        # Held to change any of the above. A repeated call only reads, so it never waits.
        self._lock = threading.Lock()
        if not is_segment:
            with contextlib.suppress(onnx.NeedsExample):
                self._compile(None)

    def run(self, feeds: Mapping[str, Any]) -> list[Array]:
        """All outputs, in the model's order."""
        try:
            binding = self._bindings.get(self._key(feeds))
        except (AttributeError, TypeError):  # Some feed is not an array.
            binding = None
        if binding is None:
            feeds = conform(self.interface, feeds)
            binding = self._bindings.get(self._key(feeds)) or self._bind(feeds)
        variant, sizes = binding
        variant.last_used = next(self._clock)
        return variant.run(feeds, sizes)

    def _key(self, feeds: Mapping[str, Array]) -> Hashable:
        """All that validation and the choice of a variant depend on."""
        pinned = self.pinned
        key: list[object] = []
        for name, array in feeds.items():
            key += name, type(array), array.dtype, array.shape
            if name in pinned:
                key.append(array.tobytes())
        return tuple(key)

    def _bind(self, feeds: Mapping[str, Array]) -> Binding:
        with self._lock:
            binding = self._find(feeds)
            if binding is None:
                self._compile(feeds)
                binding = self._find(feeds)
                assert binding is not None, "a variant serves the call that it was compiled for"
            if len(self._bindings) >= MAX_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[self._key(feeds)] = binding
            return binding

    def _find(self, feeds: Mapping[str, Array]) -> Binding | None:
        for variant in self.variants:
            if (sizes := variant.signature.bind(feeds)) is not None:
                return Binding(variant, sizes)
        return None

    def _compile(self, witness: Mapping[str, Array] | None) -> None:
        from preheat.compiler.frontend import onnx

        # A segment's inputs are computed, so none of them is a setting of the user's.
        switched = sum(bool(variant.signature.pinned) for variant in self.variants)
        pin_switches = not self._is_segment and switched < MAX_SWITCHED_VARIANTS
        try:
            lowered = onnx.lower(self._model, witness, pin_switches=pin_switches)
        except onnx.NeedsHost as need:
            if witness is None:
                return  # A real call may settle the node's course.
            variant = self._driven_from_host(need)
        else:
            variant = self._backend.compile(lowered)
        variant.last_used = next(self._clock)
        if len(self.variants) >= MAX_VARIANTS:
            self._evict(min(self.variants, key=lambda kept: kept.last_used))
        self.variants.append(variant)
        self.pinned = self.pinned.union(variant.signature.pinned)

    def _driven_from_host(self, need: NeedsHost) -> Variant:
        from preheat.compiler.frontend import onnx

        signature = need.so_far.signature
        key = need.node, frozenset(signature.ranks)
        if key not in self._regions:
            start = functools.partial(Engine, backend=self._backend, is_segment=True)
            self._regions[key] = Region(onnx.cut(self._model, *key), start)
        return Variant(signature, self._regions[key].run)

    def _evict(self, variant: Variant) -> None:
        self.variants.remove(variant)
        self._bindings = {
            key: bound for key, bound in self._bindings.items() if bound.variant is not variant
        }
