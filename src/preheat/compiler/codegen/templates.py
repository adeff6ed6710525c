"""Which template runs a group."""

from __future__ import annotations

from typing import Any

from preheat.compiler import ir
from preheat.compiler.codegen.collective import Collective
from preheat.compiler.codegen.llvm.attention import Attention as CpuAttention
from preheat.compiler.codegen.llvm.attention_training import Attend as CpuAttend
from preheat.compiler.codegen.llvm.cached_attention import CachedAttention as CpuCachedAttention
from preheat.compiler.codegen.llvm.kv_cache_update import KVCacheUpdate as CpuAppend
from preheat.compiler.codegen.llvm.matmul import Matmul as CpuMatmul
from preheat.compiler.codegen.llvm.pointwise import Pointwise as CpuPointwise
from preheat.compiler.codegen.llvm.quantized_matmul import QuantizedMatmul as CpuQuantizedMatmul
from preheat.compiler.codegen.llvm.reduction import Reduction as CpuReduction
from preheat.compiler.codegen.llvm.scan import Scan as CpuScan
from preheat.compiler.codegen.llvm.scatter import Scatter as CpuScatter
from preheat.compiler.codegen.llvm.top_k import TopK as CpuTopK
from preheat.compiler.codegen.llvm.trees import Trees as CpuTrees
from preheat.compiler.codegen.template import Template
from preheat.compiler.codegen.triton.attention import Attention as GpuAttention
from preheat.compiler.codegen.triton.attention_training import Attend as GpuAttend
from preheat.compiler.codegen.triton.attention_training import AttendBackward as GpuAttendBackward
from preheat.compiler.codegen.triton.cached_attention import CachedAttention as GpuCachedAttention
from preheat.compiler.codegen.triton.kv_cache_update import KVCacheUpdate as GpuAppend
from preheat.compiler.codegen.triton.matmul import Matmul as GpuMatmul
from preheat.compiler.codegen.triton.partial_reduction import (
    PartialReduction as GpuPartialReduction,
)
from preheat.compiler.codegen.triton.pointwise import Pointwise as GpuPointwise
from preheat.compiler.codegen.triton.quantized_matmul import QuantizedMatmul as GpuQuantizedMatmul
from preheat.compiler.codegen.triton.reduction import Reduction as GpuReduction
from preheat.compiler.codegen.triton.scan import Scan as GpuScan
from preheat.compiler.codegen.triton.scatter import Scatter as GpuScatter
from preheat.compiler.codegen.triton.top_k import TopK as GpuTopK
from preheat.compiler.codegen.triton.trees import Trees as GpuTrees
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.plan import GpuTarget, Target

_TEMPLATES: dict[type, tuple[type[Template[Any, Any]] | None, type[Template[Any, Any]]]] = {
    ir.KVCacheUpdate: (CpuAppend, GpuAppend),
    ir.Attend: (CpuAttend, GpuAttend),
    ir.AttendBackward: (None, GpuAttendBackward),
    ir.Attention: (CpuAttention, GpuAttention),
    ir.QuantizedMatmul: (CpuQuantizedMatmul, GpuQuantizedMatmul),
    ir.CachedAttention: (CpuCachedAttention, GpuCachedAttention),
    ir.Collective: (Collective, Collective),
    ir.Elementwise: (CpuPointwise, GpuPointwise),
    ir.Matmul: (CpuMatmul, GpuMatmul),
    ir.PartialReduce: (None, GpuPartialReduction),
    ir.Reduce: (CpuReduction, GpuReduction),
    ir.Scan: (CpuScan, GpuScan),
    ir.Scatter: (CpuScatter, GpuScatter),
    ir.TopK: (CpuTopK, GpuTopK),
    ir.WalkTrees: (CpuTrees, GpuTrees),
}
"""On a CPU and on a GPU. With `None`, the CPU's passes leave no such primitive."""


def templates_for(schedule: Schedule, target: Target) -> list[Template[Any, Any]]:
    """One for each group."""
    templates = []
    for group in schedule.groups:
        on_cpu, on_gpu = _TEMPLATES[_leading_primitive(group)]
        template = on_gpu if isinstance(target, GpuTarget) else on_cpu
        assert template, f"no template for {group.anchor}"
        templates.append(template(schedule, group, target))
    return templates


def _leading_primitive(group: Group) -> type:
    if group.is_template:
        return type(group.anchor.op)
    if group.spanned:
        return ir.PartialReduce
    return ir.Reduce if group.reduced else ir.Elementwise
