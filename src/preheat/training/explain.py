"""The report of `explain`: what preheat and PyTorch each run, and how long that takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from preheat.compiler.frontend.aten.graph import Operation
from preheat.training.backend import DynamoBackend
from preheat.training.executable import Executable


def explain(backend: DynamoBackend) -> str:
    lines = [f"PyTorch runs what could not be compiled. {x}" for x in backend.settings.failures]
    timed = {
        number: [
            (name, *row)
            for name, executable in (("forward", graph.forward), ("backward", graph.backward))
            if executable
            for row in _rows(executable)
        ]
        for number, graph in enumerate(backend.graphs, 1)
    }
    whole = sum(seconds for rows in timed.values() for *_, seconds in rows)
    for number, rows in timed.items():
        lines += [f"Graph {number}"] if rows else []
        for name, place, work, seconds in rows:
            share = f"{seconds / whole:6.1%} {seconds * 1e3:9.3f} ms"
            lines.append(f"  {name:8} {place:7} {share}  {work}")
    return "\n".join(lines) or "Nothing has been compiled yet: call the model first."


def _rows(executable: Executable) -> Iterator[tuple[str, str, float]]:
    operators = 0
    kernels: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    for stage, lap in executable.timings():
        if isinstance(stage, Operation):
            calls[stage.operator] += 1
            seconds[stage.operator] += lap
        else:
            operators += len(stage.segment.graph.operations)
            kernels.update(step.kind for step in stage.plan.steps)
            seconds[""] += lap
    if kernels:
        kinds = ", ".join(f"{count} {kind}" for kind, count in kernels.most_common())
        yield "preheat", f"{operators} operators as {kernels.total()} kernels: {kinds}", seconds[""]
    for operator in sorted(calls, key=lambda operator: -seconds[operator]):
        yield "PyTorch", f"{calls[operator]} x {operator}", seconds[operator]
