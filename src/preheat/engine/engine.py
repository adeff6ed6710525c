"""A model's variants, and the table that sends a repeated call straight to its own."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from preheat.dtypes import Array
from preheat.engine.backends import Backend, Variant
from preheat.engine.feeds import conform

MAX_VARIANTS = 8
MAX_BINDINGS = 1024


class Binding(NamedTuple):
    variant: Variant
    sizes: Mapping[str, int]


class Engine:
    """Runs one model on one back end, from any number of threads."""

    def __init__(self, source: Path | bytes, backend: Backend) -> None:
        from preheat.compiler.frontend import onnx

        self._model = onnx.read_model(source)
        self._backend = backend
        self.interface = self._model.interface
        self.variants: list[Variant] = []
        self._bindings: dict[Hashable, Binding] = {}
        self._pinned: frozenset[str] = frozenset()
        self._clock = itertools.count(1)
        # Held to change any of the above. A repeated call only reads, so it never waits.
        self._lock = threading.Lock()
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
        pinned = self._pinned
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

        variant = self._backend.compile(onnx.lower(self._model, witness))
        variant.last_used = next(self._clock)
        if len(self.variants) >= MAX_VARIANTS:
            self._evict(min(self.variants, key=lambda kept: kept.last_used))
        self.variants.append(variant)
        self._pinned = self._pinned.union(variant.signature.pinned)

    def _evict(self, variant: Variant) -> None:
        self.variants.remove(variant)
        self._bindings = {
            key: bound for key, bound in self._bindings.items() if bound.variant is not variant
        }
