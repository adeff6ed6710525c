"""What the GPU's templates share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

from preheat.compiler.codegen.template import Emitted, Template
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.dims import Dim
from preheat.plan import GpuTarget, Kernel


@dataclass(frozen=True)
class Tile:
    """The work of one block."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    """How many turns of the main loop have their loads in flight."""

    def __str__(self) -> str:
        shape = [self.rows, self.columns, *([self.depth] if self.depth > 1 else [])]
        stages = f", {self.stages} stages" if self.stages > 1 else ""
        return f"tiles of {'x'.join(map(str, shape))}, {self.warps} warps{stages}"


class TritonTemplate(Template[GpuTarget, Tile]):
    @abstractmethod
    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        """Write the kernel's body, and return the number of blocks to launch."""

    def emit(self, choice: Tile) -> Emitted:
        fused = TritonFused(self.schedule, self.group, self.target)
        blocks = self.write(choice, fused)
        source, name = fused.source, self.kind
        kernel = Kernel(
            name, source.text(name), source.parameter_types, choice.warps, choice.stages
        )
        return Emitted(kernel, blocks, list(source.pointers), list(source.sizes), fused.computed)

    @property
    def dot_precision(self) -> str:
        return "tf32" if self.schedule.use_tf32 else "ieee"
