"""Top-k by radix select and a bitonic sort, with a block for each row. See `select_least`."""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.plan import GpuTarget


@implements(ir.TopK, on=GpuTarget)
class TopK(TritonTemplate):
    @property
    def kind(self) -> str:
        return "selection"

    @property
    def problem(self) -> str:
        *rows, count = self.group.anchor.shape
        return f"{count} from {dims.product(rows)} rows of {self.group.anchor.inputs[0].shape[-1]}"

    def size_classes(self) -> SizeClasses[Tile]:
        width = covering_width(self.group.anchor.inputs[0].shape[-1], 32, 4096)
        return SizeClasses((Tile(1, width, warps=max(1, width // 256)),))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        anchor = self.group.anchor
        rows = dims.product(anchor.shape[:-1])
        fused.bind(self.group.loops[:-1], fused.source.block(rows)[0])
        fused.computed.add(anchor)
        keys, chosen = (self._row(value, fused) for value in (anchor.inputs[0], anchor))
        sorting_width = covering_width(anchor.shape[-1], 32, min(tile.columns, 1024))
        constants = f"{tile.columns}, {sorting_width}, tl.{fused.source.index_type}"
        fused.source.line(f"select_least({keys}, {chosen}, {constants})")
        return rows

    def _row(self, value: Value, fused: TritonFused) -> str:
        """The start, stride and length of this block's row of `value`."""
        source, rows = fused.source, self.group.loops[:-1]
        first, second = (
            fused.bound(self.schedule.layout.offset(value, (*rows, n))) for n in (0, 1)
        )
        start, stride, length = map(source.formula, (first, second - first, value.shape[-1]))
        pointer = source.pointer(value, value.dtype)
        return f"{pointer} + {start}, {stride}, {length}"
