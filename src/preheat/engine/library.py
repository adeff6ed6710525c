"""All the places where a back end's plans for a model may be found."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from preheat.cache import BlobStore
from preheat.dtypes import Array
from preheat.engine.backends import Backend
from preheat.engine.opening import OpenModel
from preheat.engine.plans import Plans
from preheat.errors import EPFail
from preheat.plan import Compiled, CpuTarget, GpuTarget, PartitionedModel, Plan, Target


class Library:
    """The store and the model's bundle. Given a `destination`, it only adds plans, to that."""

    def __init__(self, model: OpenModel, backend: Backend, destination: BlobStore | None) -> None:
        self._backend, self._bundle = backend, model.source.bundle
        self._is_write_only = destination is not None

        def portable(blobs: BlobStore, target: str) -> Plans:
            return Plans(model, blobs, f"{target} {backend.options!r}")

        self._bundled: list[Plans] = []
        if destination is not None:
            self.own = portable(destination, str(backend.target))
            return
        self.own = Plans(model, backend.store, backend.identity)
        # A bundle cannot stand in for a search, nor for a user's ban on tuning results.
        effort = backend.tuning.effort
        if self._bundle and ((effort.uses_results and not effort.searches) or self._no_compiler()):
            self._bundled = [portable(self._bundle, name) for name in _runnable(backend.target)]

    @property
    def waits_for_example(self) -> bool:
        return any(plans.waits_for_example for plans in (self.own, *self._bundled))

    def find(self, feeds: Mapping[str, Array] | None) -> Compiled | PartitionedModel | None:
        if self._is_write_only:
            return None
        is_current = self._backend.is_current
        places: list[tuple[Plans, Callable[[Plan], bool]]] = [(self.own, is_current)]
        if self._bundled:
            # The bundle may have been tuned, so only what was tuned here is sure to be as good.
            tuned_here = self.own, lambda plan: _is_tuned(plan) and is_current(plan)
            exact, *lesser = ((plans, self._fits) for plans in self._bundled)
            places = [tuned_here, exact, *places, *lesser]
        return next(filter(None, (plans.find(feeds, accept) for plans, accept in places)), None)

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
