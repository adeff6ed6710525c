"""A model's variants, and the table that sends a repeated call straight to its own."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat.cache import BlobStore, encode
from preheat.dtypes import Array
from preheat.engine.backends import Backend, Variant
from preheat.engine.feeds import conform
from preheat.engine.library import Library
from preheat.engine.locks import ProcessLock
from preheat.engine.opening import OpenModel
from preheat.engine.requirements import check_requirements
from preheat.plan import Compiled, PartitionedModel

if TYPE_CHECKING:
    from preheat.engine.script import LoadedScript

MAX_VARIANTS = 8
MAX_BINDINGS = 1024
MAX_SWITCHED_VARIANTS = 4
"""An input that steers control flow and keeps changing is data after all."""


class Binding(NamedTuple):
    variant: Variant
    sizes: Mapping[str, int]


@dataclass(eq=False)
class Scripted(Variant):
    script: LoadedScript = field(kw_only=True)


class Engine:
    """Runs one model on one back end, from any number of threads."""

    def __init__(
        self,
        source: Path | bytes | OpenModel,
        backend: Backend,
        destination: BlobStore | None = None,
    ) -> None:
        """With a `destination`, every plan is compiled afresh and put there, not in the store."""
        model = source if isinstance(source, OpenModel) else OpenModel(source, backend.store)
        self._model, self._backend, self._destination = model, backend, destination
        self.interface = model.interface
        self._library = Library(model, backend, destination)
        self.is_bundle = model.source.bundle is not None
        self.variants: tuple[Variant, ...] = ()
        self._bindings: dict[Hashable, Binding] = {}
        self.pinned: frozenset[str] = frozenset()
        """The inputs whose values some variant depends on."""
        self._scripts: dict[bytes, LoadedScript] = {}
        """Variants that differ only in their signatures share one, and so its segments."""
        self._takes_tensors = not any(x.containers for x in self.interface.all_inputs)
        """Containers must be checked at every call, so they leave no binding."""
        self._clock = itertools.count(1)
        # A call that has a variant never waits for the first, and a repeated one for neither.
        self._compiling, self._remembering = ProcessLock(), ProcessLock()
        if not model.is_part:
            self.start()

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """All outputs, in the model's order."""
        try:
            binding = self._bindings.get(self._key(feeds))
        except (AttributeError, TypeError):  # Some feed is not an array.
            binding = None
        if binding is None:
            return self._run_anew(feeds)
        variant, sizes = binding
        variant.last_used = next(self._clock)
        return variant.run(feeds, sizes)

    def recall(self, feeds: Mapping[str, Array]) -> Binding | None:
        """The binding that an earlier call left for feeds like these."""
        if binding := self._takes_tensors and self._bindings.get(self._key(feeds)):
            binding.variant.last_used = next(self._clock)
        return binding or None

    def bind(self, feeds: Mapping[str, Any]) -> tuple[Mapping[str, Any], Binding]:
        """All of `run` but the running: the checked feeds, and what serves them."""
        feeds = conform(self.interface, feeds)
        return feeds, self.recall(feeds) or self._bind(feeds)

    def warm_up(self, feeds: Mapping[str, Any]) -> None:
        """Do now all that a first call with feeds like these would have to."""
        feeds, (variant, sizes) = self.bind(feeds)
        if variant.warm_up:
            variant.warm_up(sizes)
        else:
            self._run_anew(feeds)

    def _run_anew(self, feeds: Mapping[str, Any]) -> list[Any]:
        feeds, (variant, sizes) = self.bind(feeds)
        outputs = variant.run(feeds, sizes)
        if self._model.is_parsed:  # A script's segments have compiled.
            self._model.forget()
        return outputs

    def start(self) -> None:
        """Load the newest plan that is stored, or else compile one for guessed sizes."""
        found = self._library.find(None)
        if not self._model.is_part:
            self._model.weights.end_preload()
        if not (found or self._backend.needs_example or self._library.waits_for_example):
            from preheat.compiler.frontend import onnx

            try:
                found = self._compile(None)
            except onnx.NeedsExample:
                self._library.own.note_waiting()
        if found:
            if isinstance(variant := self._admit(found), Scripted):
                variant.script.start_early()
            self._model.forget()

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
        if (binding := self._find(feeds)) is None:
            with self._compiling():
                if (binding := self._find(feeds)) is None:
                    self._admit(self._library.find(feeds) or self._compile(feeds))
                    binding = self._find(feeds)
            assert binding is not None, "a variant serves the call that it was compiled for"
        binding.variant.last_used = next(self._clock)
        if self._takes_tensors:
            self._remember(self._key(feeds), binding)
        return binding

    def _remember(self, key: Hashable, binding: Binding) -> None:
        with self._remembering():
            if len(self._bindings) >= MAX_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            if binding.variant in self.variants:  # Another thread may have evicted it.
                self._bindings[key] = binding

    def _find(self, feeds: Mapping[str, Array]) -> Binding | None:
        for variant in self.variants:
            if (sizes := variant.signature.bind(feeds)) is not None:
                return Binding(variant, sizes)
        return None

    def _compile(self, example: Mapping[str, Array] | None) -> Compiled | PartitionedModel:
        from preheat.compiler.frontend import onnx

        model = self._model
        # A segment's inputs are computed, so none of them is a setting of the user's.
        switched = sum(bool(variant.signature.pinned) for variant in self.variants)
        pin_switches = not model.is_part and switched < MAX_SWITCHED_VARIANTS
        parsed, shapes = model.parsed(), model.reading.shapes if model.reading else None
        try:
            lowered = onnx.lower(
                parsed, example, shapes, pin_switches=pin_switches, fixed_axes=model.fixed_axes()
            )
        except onnx.NeedsHost as need:
            if example is None and need.so_far:
                raise  # A real call may settle the node's course.
            self._library.own.add_script(script := onnx.cut(parsed, need))
            return script
        self._library.check_compiler()
        if model.reading and model.reading.rewrite:
            lowered = replace(lowered, graph=model.reading.rewrite(lowered.graph))
        compiled = self._backend.build(lowered, example)
        # Without the graph, each weight that it made goes as soon as it has been packed.
        del lowered, parsed
        if model.source.is_large and not model.is_part:
            gc.collect()  # The code generators leave cycles that refer to weights.
        compiled = self._library.own.add(compiled)
        model.forget()
        self._backend.store.trim_if_due()
        return compiled

    def _load(self, found: Compiled | PartitionedModel) -> Variant:
        check_requirements(found, self._backend.requirements)
        if isinstance(found, Compiled):
            for output in found.plan.outputs:
                fixed = [axis for axis, n in enumerate(output.shape) if isinstance(n, int)]
                self._model.note_fixed_axes(output.name, fixed)
            return self._backend.load(found)
        from preheat.engine.script import LoadedScript

        if (key := encode((found.stages, [*found.signature.ranks]))) not in self._scripts:
            start = functools.partial(Engine, backend=self._backend, destination=self._destination)
            self._scripts[key] = LoadedScript(found, self._model, start)
        return Scripted(found.signature, self._scripts[key].run, script=self._scripts[key])

    def _admit(self, found: Compiled | PartitionedModel) -> Variant:
        variant = self._load(found)
        variant.last_used = next(self._clock)
        if len(self.variants) >= MAX_VARIANTS:
            self._evict(min(self.variants, key=lambda kept: kept.last_used))
        # First, or a call could leave a binding whose key ignores a value that matters.
        self.pinned = self.pinned.union(variant.signature.inspected)
        self.variants = (*self.variants, variant)
        return variant

    def _evict(self, variant: Variant) -> None:
        with self._remembering():
            self.variants = tuple(kept for kept in self.variants if kept is not variant)
            self._bindings = {
                key: bound for key, bound in self._bindings.items() if bound.variant is not variant
            }
