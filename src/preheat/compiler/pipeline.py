"""The compiler's stages, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from preheat.compiler.codegen import llvm, triton
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.passes.attention import recognise_attention
from preheat.compiler.passes.decompose import decompose_products
from preheat.compiler.passes.merge_products import merge_products
from preheat.compiler.passes.widen import widen_products
from preheat.compiler.schedule.schedule import schedule
from preheat.options import CompileOptions
from preheat.plan import Binary, CpuTarget, GpuTarget, Kernel, Plan
from preheat.runtime.cpu import compile_object


def optimize(lowered: Lowered) -> Lowered:
    """The passes that every device gains from. The front end has already simplified."""
    return replace(lowered, graph=merge_products(recognise_attention(lowered.graph)))


def plan_for_cuda(lowered: Lowered, target: GpuTarget, options: CompileOptions) -> Plan:
    """Needs neither a GPU nor Triton."""
    graph = decompose_products(optimize(lowered).graph, vector_bytes=16)
    scheduled = schedule(graph, lowered.assumptions, use_tf32=options.use_tf32)
    return assemble(triton.template_for, scheduled, target, lowered.signature, lowered.output_names)


def build_kernels(plan: Plan) -> Mapping[Kernel, Binary]:
    assert isinstance(plan.target, GpuTarget)
    return triton.build(plan.kernels, plan.target)


def plan_for_cpu(lowered: Lowered, target: CpuTarget) -> Plan:
    graph = decompose_products(widen_products(optimize(lowered).graph), vector_bytes=4)
    scheduled = schedule(graph, lowered.assumptions, use_tf32=False)
    return assemble(llvm.template_for, scheduled, target, lowered.signature, lowered.output_names)


def build_objects(plan: Plan) -> Mapping[Kernel, bytes]:
    assert isinstance(plan.target, CpuTarget)
    return {kernel: compile_object(kernel.source, plan.target) for kernel in plan.kernels}
