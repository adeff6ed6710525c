"""The plan cache: where a model's compiled plans are stored, listed and found again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from preheat.cache import BlobStore, Store, digest, encode, recall
from preheat.dtypes import Array
from preheat.engine.backends import Backend
from preheat.engine.compilable import Compilable
from preheat.engine.weights import Reference
from preheat.errors import EPFail
from preheat.plan import Compiled, CpuTarget, GpuTarget, PartitionedModel, Plan, Signature, Target

Serves: TypeAlias = Callable[[Signature], bool]
_MOST_LISTED = 64


class PlanIndex:
    """One model's plans for one kind of device, in one blob store, listed newest first.

    A plan that drops out of the list is only compiled again.
    """

    def __init__(self, model: Compilable, blobs: BlobStore, identity: str) -> None:
        self._model, self._blobs = model, blobs
        self._key = digest(model.key, identity)

    @property
    def needs_example(self) -> bool:
        """Whether an earlier process found that the model cannot be compiled for guessed sizes."""
        return self._blobs.get("plans", digest(self._key, "waits")) is not None

    def note_needs_example(self) -> None:
        self._blobs.put("plans", digest(self._key, "waits"), b"")

    def find(
        self, serves: Serves, accept: Callable[[Plan], bool]
    ) -> Compiled | PartitionedModel | None:
        for key, signature in self._index():
            if not serves(signature) or (stored := recall(self._blobs, "plans", key)) is None:
                continue
            if isinstance(stored, PartitionedModel):
                return stored
            bare, references = stored
            if not accept(bare.plan):
                continue
            if (weights := self._model.weights.load(references, self._blobs)) is not None:
                return self._with_weights(bare, weights, references, self._blobs)
        return None

    def add(self, compiled: Compiled) -> Compiled:
        """Packs the weights, and returns the plan with them, whether or not it can be stored."""
        plan, may_store = compiled.plan, self._model.weights.may_store(self._blobs)
        adopted = self._model.weights.adopt(plan, self._blobs if may_store else Store.disabled())
        references, weights = [x for x, _ in adopted], [x for _, x in adopted]
        bare = compiled._replace(plan=replace(plan, weights=()))
        # A plan is of no use without its weights, and holds the small ones itself.
        is_stored = (may_store or not references) and self._put(plan.signature, (bare, references))
        return self._with_weights(bare, weights, references, self._blobs if is_stored else None)

    def add_partitioned(self, model: PartitionedModel) -> None:
        """It holds its host calls' constants and tables, which count as weights."""
        if self._model.weights.may_store(self._blobs):
            self._put(model.signature, model)

    def _with_weights(
        self,
        bare: Compiled,
        weights: list[Array],
        references: list[Reference],
        stored_in: BlobStore | None,
    ) -> Compiled:
        keys = tuple("" if isinstance(x, bytes) else x[0] for x in references)
        self._model.note_plan(
            plan := replace(bare.plan, weights=weights, weight_keys=keys), stored_in
        )
        return bare._replace(plan=plan)

    def _put(self, signature: Signature, contents: object) -> bool:
        key = digest(self._key, encode(signature))
        if is_stored := self._blobs.put("plans", key, encode(contents)):
            index = [(key, signature), *(entry for entry in self._index() if entry[0] != key)]
            self._blobs.put("plans", self._key, encode(index[:_MOST_LISTED]))
        return is_stored

    def _index(self) -> list[tuple[str, Signature]]:
        return list(recall(self._blobs, "plans", self._key) or ())


class PlanCache:
    """The store and the model's bundle. Given a `destination`, it only adds plans, to that."""

    def __init__(self, model: Compilable, backend: Backend, destination: BlobStore | None) -> None:
        source = model.weights.source
        self._backend, self._bundle = backend, source.bundle if source else None
        self._is_write_only = destination is not None

        def portable(blobs: BlobStore, target: str) -> PlanIndex:
            return PlanIndex(model, blobs, f"{target} {backend.options!r}")

        self._bundled: list[PlanIndex] = []
        if destination is not None:
            self.own = portable(destination, str(backend.target))
            return
        self.own = PlanIndex(model, backend.store, backend.identity)
        # A bundle cannot stand in for a search, nor for a user's ban on tuning results.
        effort = backend.tuning.effort
        if self._bundle and ((effort.uses_results and not effort.searches) or self._no_compiler()):
            self._bundled = [portable(self._bundle, name) for name in _runnable(backend.target)]

    @property
    def needs_example(self) -> bool:
        return any(index.needs_example for index in (self.own, *self._bundled))

    def find(self, serves: Serves) -> Compiled | PartitionedModel | None:
        """The best stored variant whose signature `serves` accepts."""
        if self._is_write_only:
            return None
        is_current = self._backend.is_current
        places: list[tuple[PlanIndex, Callable[[Plan], bool]]] = [(self.own, is_current)]
        if self._bundled:
            # The bundle may have been tuned, so only what was tuned here is sure to be as good.
            tuned_here = self.own, lambda plan: _is_tuned(plan) and is_current(plan)
            exact, *lesser = ((index, self._fits) for index in self._bundled)
            places = [tuned_here, exact, *places, *lesser]
        return next(filter(None, (index.find(serves, accept) for index, accept in places)), None)

    def check_compiler(self) -> None:
        """Raises `EPFail`, and says why a bundle was not enough."""
        if (reason := self._no_compiler()) is None:
            return
        if (bundle := self._bundle) is None:
            raise reason
        raise EPFail(
            f"The bundle has no usable plan for this call on {self._backend.target} with "
            f"{self._backend.options}. It was built for {', '.join(bundle.targets) or 'no target'} "
            f"by preheat {bundle.release}, and its plans serve only that release and the shapes "
            f"that they were built for. It cannot be recompiled here: {reason}"
        )

    def _no_compiler(self) -> EPFail | None:
        try:
            self._backend.check_compiler()
        except EPFail as reason:
            return reason
        return None

    def _fits(self, plan: Plan) -> bool:
        built, device = plan.target, self._backend.target
        if isinstance(built, GpuTarget) and isinstance(device, GpuTarget):
            # The number of multiprocessors only sways the choice of tiles.
            return built.shared_bytes <= device.shared_bytes
        assert isinstance(built, CpuTarget)
        assert isinstance(device, CpuTarget)
        # A triple names the architecture, a vendor that changes nothing, and then the system.
        return built.triple.split("-")[2:] == device.triple.split("-")[2:]


def _is_tuned(plan: Plan) -> bool:
    return any(step.tuned for step in plan.steps)


def _runnable(device: Target) -> list[str]:
    """The names of the targets whose instructions the device has, best first."""
    if isinstance(device, GpuTarget):
        return [str(device)]
    from preheat.runtime.cpu.host import runnable_targets

    names = list(runnable_targets())
    return names[names.index(device.name) :]
