"""Chooses the algorithm and tiles of a matrix product. A convolution is one over a view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import amx, dots, winograd
from preheat.compiler.codegen.llvm.amx import ByTileRegisters
from preheat.compiler.codegen.llvm.byte_dots import ByteDot, byte_dot
from preheat.compiler.codegen.llvm.byte_panels import BytePacking
from preheat.compiler.codegen.llvm.dots import ByDots
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.microkernel import most_rows, most_vectors
from preheat.compiler.codegen.llvm.panels import ByPanels, Packing
from preheat.compiler.codegen.llvm.template import LlvmTemplate, Work
from preheat.compiler.codegen.llvm.winograd import ByWinograd
from preheat.compiler.codegen.template import SizeClasses, implements, reachable
from preheat.compiler.ir.estimate import typical
from preheat.dims import Dim
from preheat.plan import CpuTarget

Algorithm: TypeAlias = ByPanels | ByDots | ByWinograd | ByTileRegisters

_FEW_ROWS = 2
_WINOGRAD_CHANNELS = range(16, 1025)
"""With fewer, the transforms cost more than they save. With more, a block outgrows the cache."""
_FEWEST_WINOGRAD_PATCHES = 9
"""Transformed filters are four times as large, and fewer patches would only wait for them."""


@implements(ir.Matmul, on=CpuTarget)
class Matmul(LlvmTemplate[Algorithm]):
    @property
    def kind(self) -> str:
        from_conv = any("Conv" in origin.op_type for origin in self.group.anchor.origins)
        return "convolution" if from_conv else "matmul"

    @property
    def problem(self) -> str:
        p = self._product
        copies = "" if p.batch == 1 else f"{p.batch} of "
        how = " in 8 bits" if self._dot else ""
        return f"{copies}({p.rows} x {p.depth}) by ({p.depth} x {p.columns}){how}"

    @cached_property
    def _dot(self) -> ByteDot | None:
        """How 8-bit codes are multiplied, if that is what the operands are."""
        weights = self._product.right
        if weights.dtype.is_float:
            return None
        return byte_dot(
            self.target, weights.op.data if isinstance(weights.op, ir.Constant) else None
        )

    @cached_property
    def _product(self) -> MatmulProblem:
        return MatmulProblem(self.schedule, self.group)

    def size_classes(self) -> SizeClasses[Algorithm]:
        product, vectors = self._product, self._vectors
        if not self._dot and dots.pays(product, self.target.lanes):
            return SizeClasses((self._by_dots(),))
        if self._suits_winograd and self._winograd_pays:
            return SizeClasses((self._by_winograd(vectors, block=4),))
        usual = ByTileRegisters(panels=4) if self._suits_amx else self.safe_choice()
        ladder: list[tuple[float, Algorithm]] = [(math.inf, usual)]
        # A feature map is next to never so small, and each class takes time to compile.
        if _fewest(product.rows) <= _FEW_ROWS and self.kind == "matmul":
            ladder.insert(0, (_FEW_ROWS, ByPanels(1, vectors, 9)))
        return reachable(product.rows, ladder)

    def safe_choice(self) -> ByPanels:
        return ByPanels(self._height(self._product.rows, self._vectors), self._vectors, 9)

    def candidates(self) -> Sequence[Algorithm]:
        found = [*super().candidates()]
        if self._suits_amx:
            found += map(ByTileRegisters, (2, 4, 8, 16))
        needed = typical(dims.ceildiv(self._product.columns, self.target.lanes))
        most = min(needed, self._most_vectors)
        for vectors in dict.fromkeys([self._vectors, *range(most, max(most - 3, 0), -1)]):
            height = self._height(self._product.rows, vectors)
            found += [ByPanels(height, vectors, part) for part in (2, 9, 24)]
            if self._suits_winograd:
                found += [self._by_winograd(vectors, block) for block in (2, 4, 8)]
        return list(dict.fromkeys(found))

    def write(self, choice: Algorithm, fused: LlvmFused) -> Work:
        if not isinstance(choice, ByPanels):
            return choice.write(self._product, fused)
        packing = BytePacking(self._product, self._dot) if self._dot else Packing(self._product)
        return choice.write(packing, fused)

    @cached_property
    def _vectors(self) -> int:
        """A narrower tile is a little slower, which pays only if it saves more in padding."""
        needed = typical(dims.ceildiv(self._product.columns, self.target.lanes))
        widths = range(self._most_vectors, 0, -1)
        return min(widths, key=lambda v: math.ceil(needed / v) * (v + 0.25))

    @property
    def _spare_registers(self) -> int:
        return self._dot.spare_registers if self._dot else 0

    @property
    def _most_vectors(self) -> int:
        return self.target.registers // 8 if self._spare_registers else most_vectors(self.target)

    def _height(self, rows: Dim, vectors: int) -> int:
        """The tallest tile, unless a slightly shorter one wastes fewer rows."""
        fewest, tallest = _fewest(rows), most_rows(vectors, self.target, self._spare_registers)
        heights = range(tallest, tallest * 3 // 4, -1) if fewest > 1 else [tallest]
        return min(heights, key=lambda h: math.ceil(fewest / h) * (h + 0.1))

    def _by_dots(self) -> ByDots:
        wanted, most = typical(self._product.columns), dims.interval(self._product.rows)[1]
        columns = math.ceil(wanted / math.ceil(wanted / most_vectors(self.target)))
        return ByDots(int(max(1, min(most_rows(columns, self.target) - 1, 6, most))), columns)

    def _by_winograd(self, vectors: int, block: int) -> ByWinograd:
        patches = dims.product(winograd.patch_grid(self._product))
        return ByWinograd(self._height(patches, vectors), vectors, block)

    @property
    def _suits_amx(self) -> bool:
        return self.target.has_tile_registers and bool(self._dot) and amx.suits(self._product)

    @cached_property
    def _suits_winograd(self) -> bool:
        image = None if self._dot else winograd.image_of(self._product)
        return image is not None and typical(image.channel.extent) in _WINOGRAD_CHANNELS

    @property
    def _winograd_pays(self) -> bool:
        _, down, across = map(typical, winograd.patch_grid(self._product))
        has_patches = min(down, across) > 1 and down * across >= _FEWEST_WINOGRAD_PATCHES
        return has_patches and typical(self._product.columns) >= 16


def _fewest(count: Dim) -> int:
    """The least that `count` can be, other than nothing."""
    return int(max(dims.interval(count)[0], dims.content(count), 1))
