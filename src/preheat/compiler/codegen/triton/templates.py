"""Which template runs a group on the GPU."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.codegen.triton.attention import Attention
from preheat.compiler.codegen.triton.matmul import Matmul
from preheat.compiler.codegen.triton.pointwise import Pointwise
from preheat.compiler.codegen.triton.reduction import Reduction
from preheat.compiler.codegen.triton.scan import Scan
from preheat.compiler.codegen.triton.scatter import Scatter
from preheat.compiler.codegen.triton.template import TritonTemplate
from preheat.compiler.codegen.triton.top_k import TopK
from preheat.compiler.codegen.triton.trees import Trees
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.plan import GpuTarget

_SOLITARY: dict[type, type[TritonTemplate]] = {
    ir.Scan: Scan,
    ir.Scatter: Scatter,
    ir.TopK: TopK,
    ir.WalkTrees: Trees,
}


def template_for(schedule: Schedule, group: Group, target: GpuTarget) -> TritonTemplate:
    if isinstance(group.anchor.op, ir.Matmul):
        return Matmul(schedule, group, target)
    if isinstance(group.anchor.op, ir.Attention):
        return Attention(schedule, group, target)
    if isinstance(group.anchor.op, ir.Solitary):
        return _SOLITARY[type(group.anchor.op)](schedule, group, target)
    return (Reduction if group.reduced else Pointwise)(schedule, group, target)
