"""A persistent matmul for Hopper, whose tiles the Tensor Memory Accelerator (TMA) copies.

One or two blocks stay on each SM and loop over output tiles. TMA needs neither address arithmetic
nor masks. It copies the operands, and the epilogue's 16-bit inputs and results too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.strided import Strided
from preheat.compiler.codegen.template import Declined, SizeClasses, implements
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.matmul import Matmul, place_tile
from preheat.compiler.codegen.triton.source import Source
from preheat.compiler.codegen.triton.template import Tile
from preheat.dims import Dim, Index
from preheat.plan import GpuTarget

_LEAST_M, _LEAST_N, _LEAST_K = 1024, 256, 256
_WINNING_KS = range(768, 1024 + 1)
_WINNING_TILES_PER_SM = 12
"""Where it beats the general template on an H200, by `benchmarks tma_matmul --row-major`.

With a longer K it gains nothing. With fewer tiles, dealing them out in advance leaves SMs idle.
"""


@dataclass(frozen=True)
class TmaTile(Tile):
    pieces: int = 1
    """The epilogue takes the columns in this many pieces, to save registers and shared memory."""
    occupancy: int = 1
    """Blocks on each SM. With two, one's epilogue runs beside the other's main loop."""

    def __str__(self) -> str:
        return f"persistent TMA {super().__str__()}, {self.occupancy} on each SM"


TILES = (
    TmaTile(128, 128, 64, warps=8, stages=3, pieces=2, occupancy=2),
    TmaTile(128, 128, 64, warps=4, stages=4),
    TmaTile(128, 256, 64, warps=8, stages=3, pieces=2),
)
"""Only the first leaves enough shared memory for any epilogue."""


class _Operand(NamedTuple):
    """A matrix as it lies in memory."""

    view: Strided
    is_transposed: bool

    def load(self, source: Source, block: tuple[int, int], start: tuple[Dim, Dim]) -> str:
        """The tile of that shape and first position, both as the matmul sees them."""
        if self.is_transposed:
            block, start = block[::-1], start[::-1]
        descriptor = source.descriptor(self.view, block)
        return f"{descriptor}.load({source.coordinates(start)}){'.T' * self.is_transposed}"


@implements(ir.Matmul, on=GpuTarget, priority=1)
class TmaMatmul(Matmul):
    """(M x K) by (K x N) in float16 or bfloat16. Either operand may lie transposed."""

    def can_run(self) -> Literal[True] | Declined:
        if self.target.name != "sm_90":
            return Declined("its tiles are for sm_90")
        if not self.group.anchor.inputs[0].dtype.is_half:
            return Declined("the operands are not float16 or bfloat16")
        p = self.shape
        if p.groups != 1:
            return Declined("the matmul is batched")
        m, n, k = map(dims.interval, (p.m, p.n, p.k))
        if m[1] < _LEAST_M or n[0] < _LEAST_N or k[0] < _LEAST_K:
            return Declined("the matrices may be too small to keep it busy")
        if len(self._operands(TritonFused(self.schedule, self.group, self.target))) < 2:
            return Declined("an operand is not a strided matrix with 16-byte alignment")
        return True

    def _operands(self, fused: TritonFused) -> list[_Operand]:
        """The operands, of A and B, that TMA can copy."""
        found = []
        for value in self.group.anchor.inputs:
            if (view := fused.strided(value)) and (matrix := view.as_matrix()):
                ways = _Operand(matrix, False), _Operand(matrix.transposed, True)
                found += [way for way in ways if way.view.suits_tma][:1]
        return found

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses(TILES[:1])

    def size_classes_over(self, fallback: SizeClasses[Any]) -> SizeClasses[Any]:
        """It must win at every size, since one more size class would slow a model's first start."""
        p, tile = self.shape, TILES[0]
        tiles = dims.ceildiv(p.m, tile.rows) * dims.ceildiv(p.n, tile.columns)
        operands = self._operands(TritonFused(self.schedule, self.group, self.target))
        wins = (
            dims.proves_at_least(tiles, _WINNING_TILES_PER_SM * self.target.processors)
            and isinstance(p.k, int)
            and p.k in _WINNING_KS
            and p.share == 1
            and self._has_light_epilogue
            and not any(operand.is_transposed for operand in operands)
        )
        return self.size_classes() if wins else fallback

    @property
    def _has_light_epilogue(self) -> bool:
        """Whether it moves only a 16-bit result and perhaps a residual."""
        return not self._has_heavy_epilogue and all(x.dtype.is_half for x in self.group.stores)

    def candidates(self) -> Sequence[Tile]:
        return TILES if self._has_light_epilogue else TILES[:1]

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Tile]:
        return self.candidates() if dims.evaluate(self.shape.m, sizes) >= _LEAST_M else ()

    def most_registers(self, tile: Tile) -> int:
        assert isinstance(tile, TmaTile)
        return 128 if tile.occupancy * tile.warps == 16 else 0

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        assert isinstance(tile, TmaTile)
        source, p, (a, b) = fused.source, self.shape, self._operands(fused)
        counts = dims.ceildiv(p.m, tile.rows), dims.ceildiv(p.n, tile.columns)
        tiles = dims.product(counts)
        steps = f"{source.block_number}, {source.formula(tiles)}, tl.num_programs(0)"
        # In a flattened loop the software pipeline runs on across tiles. Its buffers then stay
        # alive through the epilogue, which leaves no room for a second block.
        header = f"for tile in tl.range({steps}, flatten={tile.occupancy == 1}):"
        with source.nested(header, Index("tile", tiles)) as number:
            row_tile, column_tile = place_tile(source, number, *counts)
            top, left = row_tile * tile.rows, column_tile * tile.columns
            source.line(f"total = tl.zeros({tile.rows, tile.columns}, tl.float32)")
            with source.loop("step", dims.ceildiv(p.k, tile.depth)) as step:
                k = step * tile.depth
                x = a.load(source, (tile.rows, tile.depth), (top, k))
                y = b.load(source, (tile.depth, tile.columns), (k, left))
                source.line(f"total = tl.dot({x}, {y}, total)")
            m = source.tile_axis("m", 0, tile.rows, row_tile, p.m)
            pieces = self._column_axes(tile, tile.pieces, column_tile, source)
            fused.bind(self.group.loops[:-1], m.expr)
            fused.tma_tiles = [(m, n) for n in pieces]
            self._finish(m, pieces, fused)
        return dims.minimum(tiles, self.target.processors * tile.occupancy)
