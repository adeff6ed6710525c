"""The compiler's stages, in order."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from preheat.cache import Store, each_stored_kernel, stored_kernels
from preheat.cache.tuning import TuningTable
from preheat.compiler.codegen import llvm, triton
from preheat.compiler.codegen.assemble import Draft, assemble
from preheat.compiler.codegen.templates import templates_for
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.ir import Graph
from preheat.compiler.passes.attention import recognise_attention
from preheat.compiler.passes.decoding import suit_decoding
from preheat.compiler.passes.decompose import decompose_products
from preheat.compiler.passes.merge_integer_matmuls import merge_integer_products
from preheat.compiler.passes.merge_matmuls import merge_products
from preheat.compiler.passes.one_hot import sum_one_hots
from preheat.compiler.passes.precision import lower_precision
from preheat.compiler.passes.quantization import lower_quantization
from preheat.compiler.passes.scatter_sums import scatter_into_sums
from preheat.compiler.passes.training import suit_attention_to_cpu, suit_attention_to_gpu
from preheat.compiler.passes.widen import widen_products
from preheat.compiler.schedule.align import align_operands
from preheat.compiler.schedule.precision import fills_tensor_cores
from preheat.compiler.schedule.schedule import Schedule, schedule
from preheat.compiler.schedule.split import split_products, split_reductions
from preheat.compiler.schedule.unread_rows import skip_unread_rows
from preheat.compiler.tuning.selection import select
from preheat.dtypes import DType
from preheat.errors import Fail
from preheat.options import CompileOptions, Effort
from preheat.plan import Binary, Compiled, CpuTarget, GpuTarget, Kernel, Plan, Target
from preheat.runtime.cpu import compile_object


def optimize(graph: Graph, activations: DType) -> Graph:
    """The passes that every device gains from. The front end has already simplified.

    `activations` is the 8-bit type that the device's integer products take on the left.
    """
    graph = recognise_attention(lower_quantization(graph, activations))
    graph = merge_integer_products(merge_products(graph))
    return skip_unread_rows(scatter_into_sums(sum_one_hots(graph)))


def draft_for_gpu(lowered: Lowered, target: GpuTarget, options: CompileOptions) -> Draft:
    # Imported here, so that a CPU's compile loads no Triton template.
    from preheat.compiler.codegen.triton.attention_training import widest_head_bytes

    graph = lower_precision(optimize(lowered.graph, DType.INT8), options.precision)
    graph = suit_attention_to_gpu(graph, widest_head_bytes(target))
    may_use_tf32 = options.use_tf32 and target.has_tensor_cores(DType.FLOAT32)
    use_tf32 = may_use_tf32 and fills_tensor_cores(graph, lowered.assumptions)
    graph = decompose_products(suit_decoding(graph, target.processors), vector_bytes=16)
    graph = split_products(align_operands(graph), target.processors)
    graph = split_reductions(graph, target.processors)
    overlaps = target.has_pdl
    scheduled = schedule(graph, lowered.assumptions, use_tf32=use_tf32, has_pdl=overlaps)
    return _draft(lowered, scheduled, target)


def draft_for_cpu(lowered: Lowered, target: CpuTarget) -> Draft:
    graph = optimize(suit_attention_to_cpu(lowered.graph), llvm.activation_type(target))
    graph = decompose_products(widen_products(graph), vector_bytes=4)
    return _draft(lowered, schedule(graph, lowered.assumptions, use_tf32=False), target)


def _draft(lowered: Lowered, scheduled: Schedule, target: Target) -> Draft:
    templates, hints = templates_for(scheduled, target), lowered.assumptions.hints
    return Draft(scheduled, templates, target, lowered.signature, lowered.output_names, hints)


def draft_for(lowered: Lowered, target: Target, options: CompileOptions) -> Draft:
    if isinstance(target, GpuTarget):
        return draft_for_gpu(lowered, target, options)
    return draft_for_cpu(lowered, target)


def plan_for_gpu(lowered: Lowered, target: GpuTarget, options: CompileOptions) -> Plan:
    """By the rule alone. Needs neither a GPU nor Triton."""
    return assemble(draft_for_gpu(lowered, target, options))


def plan_for_cpu(lowered: Lowered, target: CpuTarget) -> Plan:
    return assemble(draft_for_cpu(lowered, target))


def finish(draft: Draft, effort: Effort, table: TuningTable, store: Store | None) -> Compiled:
    """Choose each kernel's configuration, and build it."""
    plan = assemble(draft, partial(select, effort=effort, table=table))
    build = build_kernels if isinstance(plan.target, GpuTarget) else build_objects
    try:
        return Compiled(plan, build(plan, store))
    except Fail as error:
        if not any(step.tuned for step in plan.steps):
            raise
        # The results may have come from a machine with another Triton.
        by_rule = finish(draft, Effort.RULE, table, store)
        warnings.warn(f"Ignoring this model's tuning results. {error}", stacklevel=1)
        steps = (
            replace(step, tuning_key=tried.tuning_key, tuned=tried.tuned)
            for step, tried in zip(by_rule.plan.steps, plan.steps, strict=True)
        )
        return by_rule._replace(plan=replace(by_rule.plan, steps=tuple(steps)))


def build_each(
    kernels: Sequence[Kernel], target: Target, store: Store | None
) -> Generator[tuple[Kernel, Any], None, None]:
    """Each kernel with its machine code or a `Fail`, as it becomes ready."""
    if isinstance(target, GpuTarget):
        return each_stored_kernel(store, kernels, target, partial(triton.build_each, target=target))
    return each_stored_kernel(store, kernels, target, partial(_each_object, target=target))


def _each_object(
    kernels: Sequence[Kernel], target: CpuTarget
) -> Generator[tuple[Kernel, bytes | Fail], None, None]:
    for kernel in kernels:
        try:
            yield kernel, compile_object(kernel.source, target)
        except RuntimeError as error:
            yield kernel, Fail(f"LLVM could not build a {kernel.name} kernel: {error}")


def build_kernels(plan: Plan, store: Store | None = None) -> Mapping[Kernel, Binary]:
    target = plan.target
    assert isinstance(target, GpuTarget)
    return stored_kernels(store, plan.kernels, target, lambda new: triton.build(new, target))


def build_objects(plan: Plan, store: Store | None = None) -> Mapping[Kernel, bytes]:
    target = plan.target
    assert isinstance(target, CpuTarget)

    def build(kernels: Sequence[Kernel]) -> dict[Kernel, bytes]:
        return {kernel: compile_object(kernel.source, target) for kernel in kernels}

    return stored_kernels(store, plan.kernels, target, build)
