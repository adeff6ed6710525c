"""Turns a list of stages into one straight Python function, whose locals are the values.

For a small model the loop that would otherwise pass values around costs more than its kernels.
Only numbers enter the source. Names and constants reach it as variables.
"""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from preheat.dtypes import Array
from preheat.engine.control import Driven
from preheat.engine.opening import OpenModel
from preheat.engine.stages import LoadedCall, LoadedSegment, Start, blame
from preheat.host import OPERATORS
from preheat.plan import Segment, Stage
from preheat.runtime.hooks import RUN_HOOKS, RunHooks, Timing

LoadedStage: TypeAlias = LoadedSegment | LoadedCall | Driven
_FAULTS = (ValueError, LookupError, ArithmeticError, TypeError, AttributeError)
"""The exceptions from a host operator that are reported with its node."""


class LoadedGraph:
    """The model's own stages, or those of a body. `run` takes its inputs by position."""

    def __init__(
        self,
        inputs: Sequence[str],
        stages: Sequence[Stage],
        outputs: Sequence[str],
        constants: Mapping[str, Array],
        model: OpenModel,
        start: Start,
    ) -> None:
        self.stages = [_load(stage, constants, model, start) for stage in stages]
        writer = _Writer()
        source = "\n".join(writer.function(inputs, stages, outputs))
        scope = {
            "FAULTS": _FAULTS,
            "blame": blame,
            "stages": stages,
            "current_watch": RUN_HOOKS.get,
            "plain": [stage.run for stage in self.stages],
            "watched": functools.partial(_watched, self.stages),
            **{f"name{n}": name for name, n in writer.numbers.items()},
            **{f"value{n}": constants[x] for x, n in writer.numbers.items() if x in constants},
        }
        made: dict[str, Callable[..., list[Any]]] = {}  # Apart from its scope, to make no cycle.
        exec(source, scope, made)
        self.run = made["run"]


def _load(
    stage: Stage, constants: Mapping[str, Array], model: OpenModel, start: Start
) -> LoadedStage:
    if isinstance(stage, Segment):
        return LoadedSegment(stage, model, start)
    if not stage.bodies:
        return LoadedCall(stage, model)
    bodies = {
        name: LoadedGraph((*x.inputs, *x.captures), x.stages, x.outputs, constants, model, start)
        for name, x in stage.bodies.items()
    }
    return Driven(stage, bodies, model)


class _Writer:
    def __init__(self) -> None:
        self.numbers: dict[str, int] = defaultdict(lambda: len(self.numbers))

    def function(
        self, inputs: Sequence[str], stages: Sequence[Stage], outputs: Sequence[str]
    ) -> Iterator[str]:
        yield f"def run({self._values(inputs)}):"
        yield "  steps = plain if (watch := current_watch()) is None else watched(watch)"
        for number, spent in enumerate(_last_reads(stages, outputs)):
            yield from (f"  {line}" for line in self._stage(number, stages[number]))
            if spent:
                yield f"  del {self._values(spent)}"
        yield f"  return [{self._values(outputs)}]"

    def _stage(self, number: int, stage: Stage) -> Iterator[str]:
        step, results = f"steps[{number}]", self._values(stage.outputs, blank="_")
        if isinstance(stage, Segment):
            feeds = (f"name{n}: value{n}" for n in map(self.numbers.__getitem__, stage.inputs))
            yield f"[{results}] = {step}({{{', '.join(feeds)}}})"
        elif stage.bodies:
            captures = ", ".join(f"[{self._values(x.captures)}]" for x in stage.bodies.values())
            yield f"[{results}, *_] = {step}([{captures}], {self._values(stage.inputs)})"
        else:
            target = f"[{results}, *_]" if OPERATORS[stage.operator].gives_several else results
            yield f"try: {target} = {step}({self._values(stage.inputs)})"
            yield f"except FAULTS as fault: raise blame(stages[{number}], fault) from fault"

    def _values(self, names: Sequence[str], blank: str = "None") -> str:
        return ", ".join(f"value{self.numbers[name]}" if name else blank for name in names)


def _last_reads(stages: Sequence[Stage], outputs: Sequence[str]) -> list[list[str]]:
    """For each stage, the values made here that can be freed after it."""
    made = {name for stage in stages for name in stage.outputs if name}.difference(outputs)
    spent = []
    for stage in reversed(stages):
        bodies = () if isinstance(stage, Segment) else stage.bodies.values()
        read = made & {*stage.inputs, *(name for body in bodies for name in body.captures)}
        spent.append(sorted(read))
        made -= read
    return spent[::-1]


def _watched(stages: Sequence[LoadedStage], watch: RunHooks) -> list[Callable[..., Any]]:
    """The steps of a call that may be stopped or timed. Plans time themselves."""

    def run(stage: LoadedStage, *operands: Any) -> Any:
        watch.check()
        start = time.perf_counter()
        result = stage.run(*operands)
        if watch.timings is not None and isinstance(stage, LoadedCall):
            nodes = [(stage.call.op_type, stage.call.name)]
            watch.timings.append(Timing("host", nodes, start, time.perf_counter() - start))
        return result

    watch.check()  # A loop's body may have no stage.
    return [functools.partial(run, stage) for stage in stages]
