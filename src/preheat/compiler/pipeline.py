"""The compiler's stages, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from preheat.cache import Store, stored_kernels
from preheat.cache.tuning import TuningTable
from preheat.compiler.codegen import llvm, triton
from preheat.compiler.codegen.assemble import Draft, assemble
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.passes.attention import recognise_attention
from preheat.compiler.passes.decompose import decompose_products
from preheat.compiler.passes.merge_products import merge_products
from preheat.compiler.passes.widen import widen_products
from preheat.compiler.schedule.schedule import schedule
from preheat.compiler.tuning.selection import select
from preheat.options import CompileOptions, Effort
from preheat.plan import Binary, Compiled, CpuTarget, GpuTarget, Kernel, Plan, Target
from preheat.runtime.cpu import compile_object


def optimize(lowered: Lowered) -> Lowered:
    """The passes that every device gains from. The front end has already simplified."""
    return replace(lowered, graph=merge_products(recognise_attention(lowered.graph)))


def draft_for_cuda(lowered: Lowered, target: GpuTarget, options: CompileOptions) -> Draft:
    graph = decompose_products(optimize(lowered).graph, vector_bytes=16)
    scheduled = schedule(graph, lowered.assumptions, use_tf32=options.use_tf32)
    templates = [triton.template_for(scheduled, group, target) for group in scheduled.groups]
    return Draft(scheduled, templates, target, lowered.signature, lowered.output_names)


def draft_for_cpu(lowered: Lowered, target: CpuTarget) -> Draft:
    graph = decompose_products(widen_products(optimize(lowered).graph), vector_bytes=4)
    scheduled = schedule(graph, lowered.assumptions, use_tf32=False)
    templates = [llvm.template_for(scheduled, group, target) for group in scheduled.groups]
    return Draft(scheduled, templates, target, lowered.signature, lowered.output_names)


def draft_for(lowered: Lowered, target: Target, options: CompileOptions) -> Draft:
    if isinstance(target, GpuTarget):
        return draft_for_cuda(lowered, target, options)
    return draft_for_cpu(lowered, target)


def plan_for_cuda(lowered: Lowered, target: GpuTarget, options: CompileOptions) -> Plan:
    """By the rule alone. Needs neither a GPU nor Triton."""
    return assemble(draft_for_cuda(lowered, target, options))


def plan_for_cpu(lowered: Lowered, target: CpuTarget) -> Plan:
    return assemble(draft_for_cpu(lowered, target))


def finish(draft: Draft, effort: Effort, table: TuningTable, store: Store | None) -> Compiled:
    """Choose each kernel's configuration, and build it."""
    plan = assemble(draft, partial(select, effort=effort, table=table))
    build = build_kernels if isinstance(plan.target, GpuTarget) else build_objects
    return Compiled(plan, build(plan, store))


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
