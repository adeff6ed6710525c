"""The plans of one model for one kind of device, on a blobs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from preheat.cache import BlobStore, Store, digest, encode, recall
from preheat.dtypes import Array
from preheat.engine.opening import OpenModel
from preheat.engine.weights import Reference
from preheat.plan import Compiled, Deferred, PartitionedModel, Plan, Signature

_MOST_LISTED = 64


class _Listed(NamedTuple):
    key: str
    signature: Signature


class Plans:
    """An index lists them, newest first. A plan that drops out of it is only compiled again."""

    def __init__(self, model: OpenModel, blobs: BlobStore, identity: str) -> None:
        self._model, self._blobs = model, blobs
        self._key = digest(model.key, identity)

    @property
    def waits_for_example(self) -> bool:
        """Whether an earlier process found that the model cannot be compiled for a guess."""
        return self._blobs.get("plans", digest(self._key, "waits")) is not None

    def note_waiting(self) -> None:
        self._blobs.put("plans", digest(self._key, "waits"), b"")

    def find(
        self, feeds: Mapping[str, Array] | None, accept: Callable[[Plan], bool]
    ) -> Compiled | PartitionedModel | None:
        """The newest that serves `feeds`, or with `None`, any call."""
        for key, signature in self._index():
            if feeds is not None and signature.bind(feeds) is None:
                continue
            if (stored := recall(self._blobs, "plans", key)) is None:
                continue
            if isinstance(stored, PartitionedModel):
                return stored
            (plan, binaries), references = stored
            if accept(plan):
                weights = self._model.weights.load(references, self._blobs)
                if weights is not None:
                    self._model.note_weights(references, self._blobs)
                    return Compiled(_with_weights(plan, weights, references), binaries)
        return None

    def add(self, compiled: Compiled) -> Compiled:
        """Packs the weights, and returns the plan with them, whether or not it can be kept."""
        plan, binaries = compiled
        may_store = self._model.may_store_weights(self._blobs)
        blobs = self._blobs if may_store else Store.disabled()
        adopted = self._model.weights.adopt(self._makers(plan), blobs)
        references, weights = [x for x, _ in adopted], [x for _, x in adopted]
        bare = Compiled(replace(plan, weights=()), binaries)
        # A plan is of no use without its weights, and holds the small ones itself.
        if (may_store or not references) and self._put(plan.signature, (bare, references)):
            self._model.note_weights(references, self._blobs)
        return Compiled(_with_weights(plan, weights, references), binaries)

    def add_script(self, script: PartitionedModel) -> None:
        """A script holds its host calls' constants and tables, which count as weights."""
        if self._model.may_store_weights(self._blobs):
            self._put(script.signature, script)

    def _put(self, signature: Signature, contents: object) -> bool:
        key = digest(self._key, encode(signature))
        if is_kept := self._blobs.put("plans", key, encode(contents)):
            others = [entry for entry in self._index() if entry.key != key]
            index = [_Listed(key, signature), *others][:_MOST_LISTED]
            self._blobs.put("plans", self._key, encode(index))
        return is_kept

    def _makers(self, plan: Plan) -> Iterator[Callable[[], Array]]:
        weights, source = plan.weights, self._model.source
        if not isinstance(weights, Deferred):
            weights = Deferred(partial(np.asarray, array) for array in weights)
        source.release()
        for make in weights.drain():
            yield make
            source.release()

    def _index(self) -> list[_Listed]:
        return [_Listed(*entry) for entry in recall(self._blobs, "plans", self._key) or ()]


def _with_weights(plan: Plan, weights: list[Array], references: Sequence[Reference]) -> Plan:
    keys = tuple("" if isinstance(x, bytes) else x[0] for x in references)
    return replace(plan, weights=weights, weight_keys=keys)
