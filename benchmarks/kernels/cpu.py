"""Time each step of a model on the CPU where it runs: among its neighbours, with their caches."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness.cases import find_cases
from benchmarks.harness.tables import Table
from corpus.layout import MODEL, Feeds, read_inputs
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.options import PRECISIONS, CompileOptions
from preheat.plan import Plan
from preheat.runtime import cpu
from preheat.runtime.hooks import RunHooks, Timing
from preheat.runtime.program import Program

_LEAST_RUNS = 3


def call_labels(plan: Plan, sizes: Mapping[str, int]) -> list[tuple[str, str]]:
    """The kind and summary of each call. A call shares its tuple of buffers with its launch."""
    labels = {
        (launch.kernel, id(launch.buffers)): (step.kind, launch.summary)
        for step in plan.steps
        for launch in step.launches
    }
    return [labels[call.kernel, id(call.buffers)] for call in plan.calls(sizes)]


def call_seconds(
    program: Program, feeds: Feeds, sizes: Mapping[str, int], seconds: float
) -> list[float]:
    """Each call's median time, with a return to Python of about half a microsecond."""
    program.run(feeds, sizes)
    runs: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < _LEAST_RUNS or time.perf_counter() < deadline:
        with RunHooks(lambda: None, timings := list[Timing]()).on():
            program.run(feeds, sizes)
        runs.append([timing.seconds for timing in timings])
    return [statistics.median(samples) for samples in zip(*runs, strict=True)]


def profile(folder: Path, number: int, threads: int, seconds: float, precision: str) -> str:
    feeds, options = read_inputs(folder)[number], CompileOptions(precision=PRECISIONS[precision])
    lowered = lower(read_model(folder / MODEL), feeds)
    plan = pipeline.plan_by_rule(lowered, cpu.host_target(), options)
    sizes = plan.signature.bind(feeds)
    assert sizes is not None
    program = Program(cpu.CpuDevice(threads), plan, pipeline.build(plan))
    times = call_seconds(program, feeds, sizes, seconds)

    alike = defaultdict(list)
    for label, taken in zip(call_labels(plan, sizes), times, strict=False):
        alike[label].append(taken * 1e6)
    total = sum(times) * 1e6
    rows = [
        [
            *label,
            str(len(us)),
            f"{statistics.mean(us):.1f}",
            f"{sum(us):.1f}",
            f"{sum(us) / total:.1%}",
        ]
        for label, us in sorted(alike.items(), key=lambda entry: -sum(entry[1]))
    ]
    heading = f"{folder.name} {sizes}: {total:.0f} µs in {len(times)} calls, for {plan.target}"
    return f"{heading}\n\n{Table(['Kind', 'Problem', 'Calls', 'µs each', 'µs', 'Share'], rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", metavar="NAME", help="a model's name, or part of it")
    add("--threads", type=int, default=1, help="0 is one for each core")
    add("--input", type=int, default=0, help="which of the model's inputs")
    add("--corpus", type=Path, metavar="DIR", help="a folder of models, in place of the corpus")
    add("--seconds", type=float, default=1, help="how long each model is timed")
    add("--precision", choices=PRECISIONS, default="float32")
    args = parser.parse_args()
    for folder in find_cases(args.names, args.corpus):
        print(profile(folder, args.input, args.threads, args.seconds, args.precision), flush=True)
