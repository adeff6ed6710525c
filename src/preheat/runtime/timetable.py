"""Works out a plan's calls at new sizes, quickly enough that a new shape goes unnoticed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from preheat import dims
from preheat.plan import Call, Plan


class Timetable:
    """Layers repeat, so a hundred steps have a dozen formulas. Each is evaluated once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        places: dict[dims.Dim, int] = {}

        def place(formula: dims.Dim) -> int:
            return places.setdefault(formula, len(places))

        self._steps = [
            (
                place(step.work),
                step.limits,
                [
                    (x.kernel, place(x.blocks), x.buffers, [*map(place, x.sizes)], place(x.cycles))
                    for x in step.launches
                ],
            )
            for step in plan.steps
        ]
        self._formulas = list(places)

    def calls(self, sizes: Mapping[str, int]) -> Iterable[Call]:
        """The same as `Plan.calls`."""
        if self._plan.repeats:
            return self._plan.calls(sizes)
        values = [dims.evaluate(formula, sizes) for formula in self._formulas]
        calls = []
        for step, (work, limits, launches) in enumerate(self._steps):
            kernel, blocks, buffers, own, cycles = launches[bisect_left(limits, values[work])]
            if values[blocks]:
                arguments = [values[at] for at in own]
                calls.append(Call(kernel, values[blocks], buffers, arguments, values[cycles], step))
        return calls
