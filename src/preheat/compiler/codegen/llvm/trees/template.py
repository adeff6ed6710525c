"""The CPU's template for tree ensembles, which chooses between descent and sweep."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

from preheat.compiler import ir
from preheat.compiler.codegen import tree_tables
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import LlvmTemplate, ParallelWork
from preheat.compiler.codegen.llvm.trees.descent import ByDescent, descent_cycles
from preheat.compiler.codegen.llvm.trees.sweep import BySweep, Flattened, flatten
from preheat.compiler.codegen.llvm.trees.totals import most_rows
from preheat.compiler.codegen.template import SizeClasses, implements, reachable
from preheat.compiler.ir.forest import Forest
from preheat.plan import CpuTarget

Algorithm: TypeAlias = ByDescent | BySweep

_VECTORS = 4


@implements(ir.WalkTrees, on=CpuTarget)
class Trees(LlvmTemplate[Algorithm]):
    @property
    def kind(self) -> str:
        return "trees"

    @property
    def problem(self) -> str:
        return tree_tables.describe(self.group)

    @property
    def _forest(self) -> Forest:
        return tree_tables.forest_of(self.group)

    @cached_property
    def _flattened(self) -> Flattened | None:
        fits = most_rows(self._forest) >= BySweep(_VECTORS).rows(self.target.lanes)
        return flatten(self._forest) if fits else None

    def size_classes(self) -> SizeClasses[Algorithm]:
        ladder: list[tuple[float, Algorithm]] = [(math.inf, self.safe_choice())]
        if self._flattened is not None:
            sweep = BySweep(_VECTORS)
            for_a_tile, for_a_row = sweep.cycles(self._flattened)
            saving = descent_cycles(self._forest) - for_a_row
            if saving * sweep.rows(self.target.lanes) > 1.5 * for_a_tile:
                ladder = [(for_a_tile // saving, self.safe_choice()), (math.inf, sweep)]
        return reachable(self.group.anchor.shape[1], ladder)

    def safe_choice(self) -> ByDescent:
        return ByDescent(min(64, most_rows(self._forest)))

    def candidates(self) -> Sequence[Algorithm]:
        sweeps = [] if self._flattened is None else [BySweep(n) for n in (1, 2, _VECTORS)]
        return list(dict.fromkeys([*super().candidates(), *sweeps]))

    def write(self, choice: Algorithm, fused: LlvmFused) -> ParallelWork:
        if isinstance(choice, ByDescent):
            return choice.write(self._forest, fused)
        assert self._flattened is not None
        return choice.write(self._flattened, fused)
