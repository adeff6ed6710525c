"""The compiler's stages, in order: passes, scheduling, code generation and building.

`draft_for` takes a lowered graph as far as a template for each fusion group. The tuner may then
search that draft, and `finish` turns it into a plan with machine code.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from preheat import jit
from preheat.background import Priority
from preheat.cache import KernelBuilder, KernelBuilds, Store, build_all, each_stored_kernel
from preheat.cache.tuning import TuningTable
from preheat.cache.workers import Workers
from preheat.compiler.codegen import llvm, triton
from preheat.compiler.codegen.assemble import Draft, assemble
from preheat.compiler.codegen.templates import templates_for
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.ir import Graph
from preheat.compiler.passes.alignment import align_operands
from preheat.compiler.passes.attention import recognise_attention
from preheat.compiler.passes.attention_lowering import (
    lower_attention_for_cpu,
    lower_attention_for_gpu,
    split_kv,
)
from preheat.compiler.passes.block_masks import summarise_masks
from preheat.compiler.passes.cpu_operands import choose_operand_types
from preheat.compiler.passes.decompose import decompose_matmuls
from preheat.compiler.passes.few_rows import lower_few_rows
from preheat.compiler.passes.float8 import multiply_in_float8
from preheat.compiler.passes.gemv_norms import fuse_norms_into_gemvs
from preheat.compiler.passes.merge_matmuls import (
    merge_integer_matmuls,
    merge_matmuls,
    split_gated_matmuls,
)
from preheat.compiler.passes.precision import fills_tensor_cores, lower_precision
from preheat.compiler.passes.quantization import lower_quantization
from preheat.compiler.passes.quantized_matmuls import dequantize_weights
from preheat.compiler.passes.scatter_sums import scatter_into_sums
from preheat.compiler.passes.slice_pushdown import push_down_slices
from preheat.compiler.passes.split_k import split_k, split_reductions
from preheat.compiler.passes.subnormals import replace_subnormal_weights
from preheat.compiler.schedule.schedule import schedule
from preheat.compiler.tuning.selection import select
from preheat.dtypes import DType
from preheat.errors import Fail
from preheat.options import CompileOptions, Effort
from preheat.plan import (
    CollectiveKernel,
    Compiled,
    CpuTarget,
    GpuTarget,
    Kernel,
    Plan,
    Step,
    Target,
)

_DEFAULTS = CompileOptions()
_BUILD_BATCH = 32

Pass: TypeAlias = Callable[[Graph], Graph]
Observer: TypeAlias = Callable[[str, Graph], None]
"""Is given the name of each pass, and the graph that it returned."""


class Passes(NamedTuple):
    """A target's passes, in order. The front end has simplified, and each pass leaves it so."""

    optimizing: list[Pass]
    """These leave convolutions and matmuls whole."""
    lowering: list[Pass]
    """These reshape what the target's templates would run badly, or could not run."""


def cpu_passes(target: CpuTarget, options: CompileOptions) -> Passes:
    return Passes(
        optimizing=[
            lower_attention_for_cpu,
            *portable_passes(llvm.activation_type(target)),
        ],
        lowering=[
            replace_subnormal_weights,
            partial(choose_operand_types, target=target, precision=options.for_cpu().precision),
            partial(decompose_matmuls, vector_bytes=4),
        ],
    )


def gpu_passes(target: GpuTarget, options: CompileOptions) -> Passes:
    # Imported here, so that a CPU's compile loads no Triton template.
    from preheat.compiler.codegen.triton.attention_tiles import widest_head_bytes

    has_float8 = target.has_tensor_cores(DType.FLOAT8_E4M3FN)
    wants_float8 = options.precision is DType.FLOAT8_E4M3FN
    return Passes(
        optimizing=[
            *portable_passes(DType.INT8, has_float8=has_float8),
            partial(lower_precision, half=DType.FLOAT16 if wants_float8 else options.precision),
            *([multiply_in_float8] if wants_float8 and has_float8 else []),
            partial(lower_attention_for_gpu, head_bytes=widest_head_bytes(target)),
        ],
        lowering=[
            partial(split_kv, processors=target.processors),
            summarise_masks,
            split_gated_matmuls,
            fuse_norms_into_gemvs,
            partial(lower_few_rows, target=target),
            partial(decompose_matmuls, vector_bytes=16),
            align_operands,
            partial(split_k, processors=target.processors),
            partial(split_reductions, processors=target.processors),
        ],
    )


def portable_passes(activations: DType, *, has_float8: bool = False) -> list[Pass]:
    """`activations` is the 8-bit type that the target's integer matmuls take on the left."""
    return [
        dequantize_weights,
        partial(lower_quantization, activations=activations, has_float8=has_float8),
        recognise_attention,
        merge_matmuls,
        merge_integer_matmuls,
        scatter_into_sums,
        push_down_slices,
    ]


def run_passes(graph: Graph, passes: Sequence[Pass], observe: Observer | None = None) -> Graph:
    for run in passes:
        graph = run(graph)
        if observe:
            observe((run.func if isinstance(run, partial) else run).__name__, graph)
    return graph


def draft_for(
    lowered: Lowered,
    target: Target,
    options: CompileOptions = _DEFAULTS,
    observe: Observer | None = None,
) -> Draft:
    """Run the passes, schedule, and choose templates. This needs neither the device nor Triton."""
    assumptions = lowered.assumptions
    if isinstance(target, GpuTarget):
        passes, has_pdl = gpu_passes(target, options), target.has_pdl
        may_use_tf32 = options.use_tf32 and target.has_tensor_cores(DType.FLOAT32)
    else:
        passes, has_pdl, may_use_tf32 = cpu_passes(target, options), False, False
    graph = run_passes(lowered.graph, passes.optimizing, observe)
    # This goes by the model's own matrices, before lowering pads or splits them.
    use_tf32 = may_use_tf32 and fills_tensor_cores(graph, assumptions)
    graph = run_passes(graph, passes.lowering, observe)
    scheduled = schedule(graph, assumptions, use_tf32=use_tf32, has_pdl=has_pdl)
    templates, hints = templates_for(scheduled, target), assumptions.hints
    return Draft(scheduled, templates, target, lowered.signature, lowered.output_names, hints)


def plan_by_rule(lowered: Lowered, target: Target, options: CompileOptions = _DEFAULTS) -> Plan:
    """A plan with no tuning results and no machine code."""
    return assemble(draft_for(lowered, target, options))


def finish(
    draft: Draft,
    effort: Effort,
    table: TuningTable,
    builder: KernelBuilder,
    *,
    is_guess: bool = False,
) -> Compiled:
    """Choose each kernel's configuration, and start to build it as soon as it is written.

    The size classes that the hints take go first. `is_guess` says that no call has those sizes.
    """
    builds = KernelBuilds(builder)

    def start(step: Step) -> None:
        if not isinstance(kernel := step.launch_for(draft.hints).kernel, CollectiveKernel):
            is_sure = not is_guess or all(x.kernel == kernel for x in step.launches)
            builds.start(kernel, Priority.NEEDED if is_sure else Priority.SPARE)

    plan = assemble(draft, partial(select, effort=effort, table=table), observe=start)
    for kernel in plan.kernels:
        builds.start(kernel, Priority.SPARE)
    try:
        builds.wait_for({x.kernel for step in plan.steps if step.tuned for x in step.launches})
        return Compiled(plan, builds)
    except Fail as error:
        # The results may have come from a machine with another Triton.
        by_rule = finish(draft, Effort.RULE, table, builder, is_guess=is_guess)
        warnings.warn(f"Ignoring this model's tuning results. {error}", stacklevel=1)
        steps = (
            replace(step, tuning_key=tried.tuning_key, tuned=tried.tuned)
            for step, tried in zip(by_rule.plan.steps, plan.steps, strict=True)
        )
        return by_rule._replace(plan=replace(by_rule.plan, steps=tuple(steps)))


def build(plan: Plan, store: Store | None = None) -> dict[Kernel, Any]:
    """All of a plan's machine code. Raises `Fail` at the first kernel that cannot be built."""
    return build_all(plan.kernels, partial(build_each, target=plan.target, store=store))


def build_each(
    kernels: Sequence[Kernel], target: Target, store: Store | None
) -> Generator[tuple[Kernel, Any], None, None]:
    """Each kernel with its machine code or a `Fail`, from the cache or built on all cores."""
    if isinstance(target, GpuTarget):
        return each_stored_kernel(store, kernels, target, partial(triton.build_each, target=target))
    return each_stored_kernel(store, kernels, target, partial(_each_object, target=target))


def _each_object(
    kernels: Sequence[Kernel], target: CpuTarget
) -> Generator[tuple[Kernel, bytes | Fail], None, None]:
    built: dict[Kernel, bytes | Fail] = {}

    def work(jobs: Iterator[Kernel]) -> None:
        for kernel in jobs:
            built[kernel] = jit.build_kernel(kernel, target)

    # No thread builds between batches, when the tuner may be timing kernels or out of time.
    for start in range(0, len(kernels), _BUILD_BATCH):
        Workers(batch := kernels[start : start + _BUILD_BATCH], work).join()
        yield from ((kernel, built[kernel]) for kernel in batch)
