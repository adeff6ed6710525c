"""Which template runs a group on the CPU."""

from __future__ import annotations

from typing import Any

from preheat.compiler import ir
from preheat.compiler.codegen.collective import Collective
from preheat.compiler.codegen.llvm.append import Append
from preheat.compiler.codegen.llvm.attention import Attention
from preheat.compiler.codegen.llvm.attention_training import Attend
from preheat.compiler.codegen.llvm.block_matmul import BlockMatmul
from preheat.compiler.codegen.llvm.cached_attention import CachedAttention
from preheat.compiler.codegen.llvm.matmul import Matmul
from preheat.compiler.codegen.llvm.pointwise import Pointwise
from preheat.compiler.codegen.llvm.reduction import Reduction
from preheat.compiler.codegen.llvm.scan import Scan
from preheat.compiler.codegen.llvm.scatter import Scatter
from preheat.compiler.codegen.llvm.template import LlvmTemplate
from preheat.compiler.codegen.llvm.top_k import TopK
from preheat.compiler.codegen.llvm.trees import Trees
from preheat.compiler.codegen.template import Template
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.plan import CpuTarget

_BY_ANCHOR: dict[type, type[LlvmTemplate[Any]]] = {
    ir.Append: Append,
    ir.Attend: Attend,
    ir.Attention: Attention,
    ir.BlockMatmul: BlockMatmul,
    ir.CachedAttention: CachedAttention,
    ir.Matmul: Matmul,
    ir.Scan: Scan,
    ir.Scatter: Scatter,
    ir.TopK: TopK,
    ir.WalkTrees: Trees,
}


def template_for(schedule: Schedule, group: Group, target: CpuTarget) -> Template[Any, Any]:
    if isinstance(group.anchor.op, ir.Collective):
        return Collective(schedule, group, target)
    if group.is_template:
        return _BY_ANCHOR[type(group.anchor.op)](schedule, group, target)
    return (Reduction if group.reduced else Pointwise)(schedule, group, target)
