"""Weight-only quantised matmul on a GPU: a GEMV or a GEMM for each size class, and its tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements, reachable
from preheat.compiler.codegen.triton import quantized_gemm, quantized_gemm_sliced, quantized_gemv
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.quantized_gemv_mma import MmaGemv
from preheat.compiler.codegen.triton.quantized_weights import TILE_MULTIPLE, InterleavedWeights
from preheat.compiler.codegen.triton.template import SlicedK, Tile, TritonTemplate
from preheat.compiler.passes.few_rows import FewRowsMatmul, rows_of, splits_of
from preheat.compiler.passes.gemv_norms import RmsNormGemv
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import GpuTarget


@implements(RmsNormGemv, on=GpuTarget)
@implements(FewRowsMatmul, on=GpuTarget)
@implements(ir.GroupedQuantizedMatmul, on=GpuTarget)
@implements(ir.QuantizedMatmul, on=GpuTarget)
class QuantizedMatmul(TritonTemplate):
    """A tile is M x N x K for each sibling. One with a single row is a GEMV's."""

    version = 3

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def problem(self) -> str:
        weights, copies = self._layout.weights, "2 of " * (len(self.group.siblings) - 1)
        copies += f"{routing} " if (routing := ir.Routing.of(self.group.anchor)) else ""
        rows = dims.product(rows_of(self.group.anchor))
        shapes = f"({rows} x {weights.k}) by {copies}({weights.k} x {weights.n})"
        if (splits := splits_of(self.group.anchor)) > 1:
            shapes += f" in {splits} splits"
        return f"{'normalised ' * self._normalises}{shapes}, {weights}"

    @cached_property
    def _layout(self) -> InterleavedWeights:
        return InterleavedWeights.of(self.group.anchor)

    @cached_property
    def _rows(self) -> Dim:
        """How many meet each matrix."""
        routing = ir.Routing.of(self.group.anchor)
        return routing.typical_group if routing else dims.product(rows_of(self.group.anchor))

    @property
    def _fewest_rows(self) -> int:
        """Of any call that has some."""
        symbols = (s for s in dims.variables(self._rows) if isinstance(s, dims.Symbol))
        return int(dims.evaluate(self._rows, {s.name: max(s.low, 1) for s in symbols}))

    @property
    def _has_few_rows(self) -> bool:
        return isinstance(self.group.anchor.op, FewRowsMatmul)

    @property
    def _dtype(self) -> DType:
        return self.group.anchor.inputs[0].dtype

    @property
    def _normalises(self) -> bool:
        return isinstance(self.group.anchor.op, RmsNormGemv)

    @property
    def _uses_mma_gemv(self) -> bool:
        """Whether a GEMV runs on the tensor cores."""
        is_half = self._dtype is DType.FLOAT16 and self.uses_tensor_cores(DType.FLOAT16)
        return is_half and not self.target.is_amd and MmaGemv.can_take(self.group)

    @property
    def _can_slice(self) -> bool:
        return self._uses_mma_gemv and quantized_gemm_sliced.can_take(self.group)

    def size_classes(self) -> SizeClasses[Tile]:
        siblings, one = len(self.group.siblings), self._gemv_tile()
        if self._normalises or dims.proves_at_least(1, self._rows):
            return SizeClasses((one,))
        if not self.uses_tensor_cores(self._dtype):
            return reachable(
                self._rows, [(8, one), (math.inf, self._fitted(Tile(32, 32, 32, 4, 2)))]
            )
        few = Tile(16, 64 // siblings, 256, 4, 4)
        some = Tile(64, 64, 128, 4, 3 + self._has_few_rows)
        # Unpacking a weight costs the same however many rows it then meets.
        many = Tile(128, 128 // siblings, 64, 4, 3)
        if self.target.name == "sm_90":
            many = Tile(256, 128 // siblings, 64, 8, 4)
        few, some, many = map(self._fitted, (few, some, many))
        ladder = [(16, self._sliced(16) if self._can_slice else few), (256, some), (math.inf, many)]
        if self._has_few_rows and self._can_slice:
            ladder[:1] = [(rows, self._sliced(rows)) for rows in (8, 16, 32)]
        elif self._fewest_rows == 1:
            # Few groups have the rows to fill the tallest tile.
            middle = ladder[1:2] if ir.Routing.of(self.group.anchor) else []
            ladder = [(1, one), ladder[0], *middle, ladder[2]]
        return reachable(self._rows, ladder)

    def _sliced(self, rows: int) -> Tile:
        """Wider tiles load fewer activations, and more warps make up for too few tiles."""
        siblings, processors = len(self.group.siblings), self.target.processors
        lines = siblings * self._layout.weights.n * splits_of(self.group.anchor)
        height = 64 if rows > 16 and lines // 64 > 1.4 * processors else 32
        warps = 8 if lines // height <= processors else 4
        return SlicedK(
            rows, height // siblings, warps * self._layout.slice, warps, 1 + (rows <= 16)
        )

    def candidates(self) -> Sequence[Tile]:
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Tile]:
        siblings, tiles = (
            len(self.group.siblings),
            [] if self._has_few_rows else self._gemv_candidates(),
        )
        is_one_row = self._normalises or dims.proves_at_least(1, self._rows)
        if not is_one_row and self.uses_tensor_cores(self._dtype):
            shapes = [(16, 16, 256, 1), (16, 32, 256, 2), (16, 64, 128, 4), (16, 64, 256, 4)]
            shapes += [(16, 64 // siblings, 256, 4)]
            shapes += [(32, 64, 128, 4), (64, 64, 128, 4), (128, 64, 64, 4), (128, 64, 128, 4)]
            shapes += [(rows, 128 // siblings, n, 8) for rows in (128, 256) for n in (64, 128)]
            shapes += [(256, 64 // siblings, 64, 4), (128, 128 // siblings, 64, 4)]
            tiles += (self._fitted(Tile(*shape, stages)) for shape in shapes for stages in (3, 4))
        if not is_one_row and self._can_slice:
            tiles += (
                SlicedK(rows, lines // siblings, 4 * self._layout.slice, 4, stages)
                for rows, lines, stages in itertools.product((8, 16, 32), (32, 64), (1, 2))
            )
        return list(dict.fromkeys([*self.size_classes().choices, *tiles]))

    def shortlist(self, sizes: Mapping[str, int]) -> Sequence[Tile]:
        rows = dims.evaluate(self._rows, sizes)
        least, most = (1, 1) if rows == 1 else (min(rows // 4, 128), max(16, 2 * rows))
        return [tile for tile in self._candidates if least <= tile.rows <= most] or self._candidates

    def _gemv_tile(self) -> Tile:
        layout = self._layout
        if self._uses_mma_gemv:
            warps = covering_width(math.ceil(layout.k / (8 * layout.slice)), 4, 8)
            gemv = MmaGemv.of(self.group, 16, warps, stages=6)
            if ir.Routing.of(self.group.anchor) and not gemv.fits_one_wave(self.target.processors):
                return MmaGemv.of(self.group, 16, warps // 2, stages=2).tile
            return gemv.resident(self.target.processors)
        steps = math.ceil(layout.k / (32 * layout.run))
        # A thread has registers for four runs of four columns. Each block works out the norm
        # for itself, so blocks that normalise are wider.
        runs, columns = (1, 8) if self._normalises else (4 // len(self.group.siblings), 4)
        return self._by_runs(columns, covering_width(math.ceil(steps / runs), 1, 8))

    def _gemv_candidates(self) -> list[Tile]:
        if self._uses_mma_gemv:
            shapes = itertools.product([16], (2, 4, 8), (2, 4, 8))
            return [MmaGemv.of(self.group, *shape).tile for shape in shapes]
        runs = self._layout.k // self._layout.run
        return [
            self._by_runs(columns // len(self.group.siblings), warps)
            for columns, warps in itertools.product((2, 4, 8, 16), (1, 2, 4, 8))
            if 16 * (warps - 1) < runs and columns * math.ceil(runs / (32 * warps)) <= 48
        ]

    def _by_runs(self, columns: int, warps: int) -> Tile:
        return Tile(1, columns, 32 * warps * self._layout.run, warps, stages=4)

    def _fitted(self, tile: Tile) -> Tile:
        """Shrink `tile` until it divides K and its operands fit in shared memory."""
        layout, dtype, siblings = self._layout, self._dtype, len(self.group.siblings)
        least = layout.slice if self._has_few_rows else max(layout.run, 8 * layout.planes)
        tile = replace(tile, depth=max(tile.depth, least))
        if layout.k // splits_of(self.group.anchor) % tile.depth:
            tile = replace(tile, depth=max(TILE_MULTIPLE, least))
        itemsize = dtype.itemsize if self.uses_tensor_cores(dtype) else 4
        while True:
            streamed = (
                tile.rows * itemsize + siblings * tile.columns * (layout.weights.bits + 2) / 8
            )
            unpacked = siblings * tile.columns * itemsize
            need = max(
                tile.depth * (tile.stages * streamed + unpacked), 2 * tile.rows * tile.columns
            )
            if need <= self.target.shared_bytes:
                return tile
            if tile.stages > 2:
                tile = replace(tile, stages=tile.stages - 1)
            elif tile.depth > least:
                tile = replace(tile, depth=tile.depth // 2)
            else:
                tile = replace(
                    tile, rows=max(tile.rows // 2, 16), columns=max(tile.columns // 2, 16)
                )

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        if isinstance(tile, SlicedK):
            return quantized_gemm_sliced.SlicedGemm(fused, tile).write()
        if tile.rows > 1:
            return quantized_gemm.write(self, tile, fused)
        if self._uses_mma_gemv:
            return MmaGemv(self.group, tile).write(fused)
        return quantized_gemv.write(tile, fused)

    def most_registers(self, tile: Tile) -> int:
        if isinstance(tile, SlicedK):
            return quantized_gemm_sliced.registers(self.group, tile, self.target.processors)
        is_mma = tile.rows == 1 and self._uses_mma_gemv
        return MmaGemv(self.group, tile).registers(self.target.processors) if is_mma else 0
