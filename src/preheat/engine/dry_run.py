"""A back end with no device, to find out which plans some calls need."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from preheat.cache import Store
from preheat.dtypes import Array
from preheat.engine.backends import Backend, Variant
from preheat.options import CompileOptions
from preheat.plan import Compiled, Plan, Target

if TYPE_CHECKING:
    from preheat.compiler.frontend.onnx import Lowered


@dataclass(eq=False)
class Rehearsed(Variant):
    plan: Plan = field(kw_only=True)
    calls: list[Mapping[str, int]] = field(kw_only=True)
    """The sizes of the first call that needed it, if one has."""


class DryRunBackend(Backend):
    """Use it through `Engine.warm_up`, which runs only the segments of a script.

    Those run in NumPy, since their results decide which segment comes next.
    """

    def __init__(
        self,
        target: Target,
        options: CompileOptions,
        store: Store,
        build: Callable[[Lowered], Compiled],
    ) -> None:
        super().__init__(target, "", options, None, store)
        self._build = build
        self._just_built: list[Lowered] = []

    def check_compiler(self) -> None:
        """Left to `build`, which may need none."""

    def build(self, lowered: Lowered, feeds: Mapping[str, Array] | None) -> Compiled:
        self._just_built.append(lowered)
        return self._build(lowered)

    def load(self, compiled: Compiled) -> Variant:
        from preheat.compiler.ir import oracle

        graph = self._just_built.pop().graph
        calls: list[Mapping[str, int]] = []

        def reach(sizes: Mapping[str, int]) -> None:
            calls[:] = calls or [sizes]

        def run(feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> list[Array]:
            reach(sizes)
            return oracle.run(graph, feeds, sizes)

        plan = compiled.plan
        return Rehearsed(plan.signature, self._with_draws(plan, run), reach, plan=plan, calls=calls)
