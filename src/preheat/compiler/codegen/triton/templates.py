"""Which template runs a group on the GPU."""

from __future__ import annotations

from typing import Any

from preheat.compiler import ir
from preheat.compiler.codegen.collective import Collective
from preheat.compiler.codegen.template import Template
from preheat.compiler.codegen.triton.append import Append
from preheat.compiler.codegen.triton.attention import Attention
from preheat.compiler.codegen.triton.attention_training import Attend, AttendBackward
from preheat.compiler.codegen.triton.block_matmul import BlockMatmul
from preheat.compiler.codegen.triton.cached_attention import CachedAttention
from preheat.compiler.codegen.triton.matmul import Matmul
from preheat.compiler.codegen.triton.partial_reduction import PartialReduction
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

_BY_ANCHOR: dict[type, type[TritonTemplate]] = {
    ir.Append: Append,
    ir.Attend: Attend,
    ir.AttendBackward: AttendBackward,
    ir.Attention: Attention,
    ir.BlockMatmul: BlockMatmul,
    ir.CachedAttention: CachedAttention,
    ir.Matmul: Matmul,
    ir.Scan: Scan,
    ir.Scatter: Scatter,
    ir.TopK: TopK,
    ir.WalkTrees: Trees,
}


def template_for(schedule: Schedule, group: Group, target: GpuTarget) -> Template[Any, Any]:
    if isinstance(group.anchor.op, ir.Collective):
        return Collective(schedule, group, target)
    if group.is_template:
        return _BY_ANCHOR[type(group.anchor.op)](schedule, group, target)
    if group.spanned:
        return PartialReduction(schedule, group, target)
    return (Reduction if group.reduced else Pointwise)(schedule, group, target)
