"""`preheat explain`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from preheat import dims
from preheat.cache import Store
from preheat.cli.arguments import (
    InputsOption,
    ModelArgument,
    Precision,
    PrecisionOption,
    ShapeOption,
)
from preheat.cli.display import format_bytes, say, show_table
from preheat.cli.inputs import choose_inputs
from preheat.engine import Engine, OpenModel
from preheat.engine.backends import Variant
from preheat.engine.control import Driven
from preheat.engine.dry_run import DryRunBackend, Rehearsed
from preheat.engine.engine import Scripted
from preheat.engine.graphs import LoadedGraph
from preheat.engine.stages import LoadedSegment
from preheat.errors import EPFail
from preheat.options import CompileOptions
from preheat.plan import Compiled, GpuTarget, Plan, Repeat, Signature, Step, Tensor
from preheat.runtime import gpu
from preheat.sources.hub import locate

_DEFAULT_TARGET = "sm_90"


def explain(
    model: ModelArgument,
    target: Annotated[
        str | None,
        typer.Option(metavar="sm_90", help=f"By default this machine's GPU, or {_DEFAULT_TARGET}."),
    ] = None,
    inputs: InputsOption = None,
    shape: ShapeOption = None,
    precision: PrecisionOption = Precision.FLOAT32,
) -> None:
    """Show the kernels, host calls, guards and memory that a model compiles to. Needs no GPU."""
    from preheat.compiler import pipeline
    from preheat.compiler.frontend.onnx import Lowered

    chosen = GpuTarget.named(target) if target else _local_target()
    options, store = CompileOptions(precision=precision.dtype), Store.open()
    opened = OpenModel(locate(model), store)
    feeds = choose_inputs(opened, inputs, shape)

    def plan_only(lowered: Lowered) -> Compiled:
        return Compiled(pipeline.plan_by_rule(lowered, chosen, options), {})

    rehearsal = DryRunBackend(chosen, options, store, plan_only)
    engine = Engine(opened, rehearsal, Store(store.folder, capacity=0))
    engine.warm_up(feeds)
    _Tour().variant(engine.bind(feeds)[1].variant)


class _Tour:
    """Shows a script's stages in order, and what the inputs reached of its segments."""

    def __init__(self) -> None:
        self._segments, self._calls = itertools.count(1), itertools.count(1)

    def variant(self, variant: Variant) -> None:
        if isinstance(variant, Scripted):
            self._graph(variant.script.graph)
        elif isinstance(variant, Rehearsed) and variant.calls:
            _show_plan(variant.plan, variant.calls[0])

    def _graph(self, graph: LoadedGraph) -> None:
        for stage in graph.stages:
            if isinstance(stage, LoadedSegment):
                self._segment(stage)
            else:
                say(f"Host call {next(self._calls)}: {stage.call}", "bold yellow")
                say(f"  because {stage.call.reason}")
                say()
            if isinstance(stage, Driven):
                for name, body in stage.bodies.items():
                    say(f"The {name} of {stage.call}", "underline")
                    self._graph(body)
                say(f"End of {stage.call}", "underline")
                say()

    def _segment(self, segment: LoadedSegment) -> None:
        if segment.engine is None:
            say(f"Segment {next(self._segments)}: these inputs do not reach it", "bold underline")
            say()
            return
        for variant in segment.engine.variants:
            if isinstance(variant, Rehearsed) and variant.calls:
                say(f"Segment {next(self._segments)}", "bold underline")
                self.variant(variant)
                say()
            else:
                self.variant(variant)


def _show_plan(plan: Plan, sizes: Mapping[str, int]) -> None:
    for number, step in enumerate(plan.steps, 1):
        _show_step(number, step, sizes)
    _show_totals(plan)
    _show_guards(plan.signature, sizes)
    _show_memory(plan, sizes)


def _local_target() -> GpuTarget:
    try:
        return gpu.open_device(0).target
    except EPFail:
        return GpuTarget.named(_DEFAULT_TARGET)


def _show_step(number: int, step: Step, sizes: Mapping[str, int]) -> None:
    say(f"Step {number}: {step.kind}", "bold")
    nodes = ", ".join(f"{op_type} {name}".strip() for op_type, name in step.nodes)
    say(f"  nodes: {nodes or 'none, it only moves data'}")
    classes = [f" when {step.work} <= {limit}" for limit in step.limits]
    classes.append(" otherwise" if step.limits else "")
    for launch, condition in zip(step.launches, classes, strict=True):
        chosen = " (chosen)" if step.limits and launch is step.launch_for(sizes) else ""
        say(f"  kernel{condition}: {launch.summary}{chosen}")
    for refusal in step.refusals:
        say(f"  not fused: {refusal}", "yellow")
    say()


def _show_totals(plan: Plan) -> None:
    kinds = Counter(step.kind for step in plan.steps)
    say(f"Plan for {plan.target}", "bold")
    say(f"  steps: {len(plan.steps)} ({', '.join(f'{n} {k}' for k, n in kinds.most_common())})")
    say(f"  distinct kernels: {len(plan.kernels)}")
    _show_repeats(plan.repeats, "  ")


def _show_repeats(repeats: Sequence[Repeat], indent: str) -> None:
    for repeat in repeats:
        first, last = repeat.steps.start + 1, repeat.steps.stop
        say(f"{indent}steps {first} to {last} run {repeat.count} times")
        _show_repeats(repeat.inner, indent + "  ")


def _show_guards(signature: Signature, sizes: Mapping[str, int]) -> None:
    guards = [str(guard) for guard in signature.guards]
    guards += [f"{name!r} holds {value.tolist()}" for name, value in signature.pinned.items()]
    say()
    say("Guards (a call that breaks one compiles another variant)", "bold")
    for guard in guards or ["none"]:
        say(f"  {guard}")
    places = {symbol: (name, f"axis {axis}") for symbol, (name, axis) in signature.symbols.items()}
    for symbol, (name, position, sign) in signature.entries.items():
        places[symbol] = name, f"element {position}{', negated' * (sign < 0)}"
    if places:
        legend = ([symbol, *place, str(sizes[symbol])] for symbol, place in places.items())
        show_table(["Symbol", "Input", "Is", "Here"], legend)


def _show_memory(plan: Plan, sizes: Mapping[str, int]) -> None:
    def bytes_of(tensors: Sequence[Tensor]) -> int:
        return sum(
            dims.evaluate(dims.product(tensor.shape), sizes) * tensor.dtype.itemsize
            for tensor in tensors
        )

    parts = {
        "weights": sum(weight.nbytes for weight in plan.weights),
        "scratch": sum(plan.slot_bytes(sizes)),
        "inputs": bytes_of(plan.inputs),
        "outputs": bytes_of(plan.outputs),
    }
    parts["total"] = sum(parts.values())
    show_table(["Memory", "At these sizes"], ([p, format_bytes(n)] for p, n in parts.items()))
