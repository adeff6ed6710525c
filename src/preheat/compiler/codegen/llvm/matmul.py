"""The CPU's matmul template, which chooses an algorithm and its tile.

A convolution is an implicit GEMM: a matmul whose A is an im2col view.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property
from typing import TypeAlias

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm import amx, dots, int8_chains, winograd
from preheat.compiler.codegen.llvm.amx import AmxGemm
from preheat.compiler.codegen.llvm.dots import DotProducts
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.gemm import PackedGemm, Packing, WideningGemm
from preheat.compiler.codegen.llvm.int8_chains import ChainedGemm
from preheat.compiler.codegen.llvm.int8_dot import WordDot, choose_int8_dot
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.microkernel import most_rows, most_vectors
from preheat.compiler.codegen.llvm.template import LlvmTemplate, ParallelWork
from preheat.compiler.codegen.llvm.winograd import SmallWinograd, Winograd
from preheat.compiler.codegen.llvm.word_gemm import BFLOAT16_DOT, WordPacking
from preheat.compiler.codegen.template import SizeClasses, implements, reachable
from preheat.compiler.ir.estimate import fewest, typical
from preheat.compiler.passes.cpu_operands import (
    FEW_WINOGRAD_PATCHES,
    WINOGRAD_CHANNELS,
    winograd_patches,
)
from preheat.compiler.schedule.group import extent
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import CpuTarget

Algorithm: TypeAlias = PackedGemm | DotProducts | Winograd | AmxGemm | ChainedGemm

_FEW_ROWS = 2
_WEIGHTS_BEYOND_CACHE = 2**18
"""Transformed, so many take 4 MiB."""


@implements(ir.Matmul, on=CpuTarget)
class Matmul(LlvmTemplate[Algorithm]):
    @property
    def kind(self) -> str:
        return "convolution" if self._matmul.is_convolution else "matmul"

    @property
    def problem(self) -> str:
        matmul = self._matmul
        copies = "" if matmul.batch == 1 else f"{matmul.batch} of "
        how = " in 8 bits" if matmul.a.dtype.is_integer else ""
        if matmul.b.dtype.is_half:
            how = f" in {matmul.b.dtype}" if self._dot else f" with {matmul.b.dtype} weights"
        return f"{copies}({matmul.m} x {matmul.k}) by ({matmul.k} x {matmul.n}){how}"

    @cached_property
    def _dot(self) -> WordDot | None:
        """The instructions that multiply words, or `None` if the arithmetic is float32."""
        if (dtype := self._matmul.a.dtype) is DType.FLOAT32:
            return None
        return BFLOAT16_DOT if dtype is DType.BFLOAT16 else choose_int8_dot(self.target)

    @cached_property
    def _matmul(self) -> MatmulProblem:
        return MatmulProblem(self.schedule, self.group)

    def size_classes(self) -> SizeClasses[Algorithm]:
        matmul, vectors = self._matmul, self._vectors
        if not self._dot and dots.pays(matmul, self.target.lanes):
            return SizeClasses((self._dot_products(),))
        if patches := self._winograd_patches:
            if patches <= FEW_WINOGRAD_PATCHES and typical(matmul.b.size) >= _WEIGHTS_BEYOND_CACHE:
                return SizeClasses((self._winograd(vectors, 5, SmallWinograd),))
            return SizeClasses((self._winograd(vectors, block=4),))
        if self._suits_chains:
            return SizeClasses((ChainedGemm(rows=64),))
        usual = AmxGemm.by_rule(matmul) if self._suits_amx else self.safe_choice()
        ladder: list[tuple[float, Algorithm]] = [(math.inf, usual)]
        if self._has_weights_to_widen:
            widening = WideningGemm(*astuple(usual))
            ladder = [(widening.FEWEST_ROWS - 1, usual), (math.inf, widening)]
        # A feature map is next to never so small, and each class takes time to compile.
        has_few_rows = fewest(matmul.m) <= _FEW_ROWS and not matmul.is_convolution
        # Memory bounds few rows, so bfloat16 leaves rows of AMX idle rather than be packed twice.
        if has_few_rows and not (self._suits_amx and matmul.a.dtype.is_float):
            ladder.insert(0, (_FEW_ROWS, PackedGemm(1, vectors, 9)))
        return reachable(matmul.m, ladder)

    def safe_choice(self) -> PackedGemm:
        return PackedGemm(self._height(self._matmul.m, self._vectors), self._vectors, 9)

    def candidates(self) -> Sequence[Algorithm]:
        found = [*super().candidates()]
        if self._suits_amx:
            found += map(AmxGemm, (1, 2, 4, 8, 16))
        if self._suits_chains:
            found += map(ChainedGemm, (16, 32, 64, 128))
        needed = typical(dims.ceildiv(self._matmul.n, self.target.lanes))
        most = min(needed, self._most_vectors)
        for vectors in dict.fromkeys([self._vectors, *range(most, max(most - 3, 0), -1)]):
            height = self._height(self._matmul.m, vectors)
            found += [PackedGemm(height, vectors, part) for part in (2, 9, 24)]
            if self._has_weights_to_widen:
                found += [WideningGemm(height, vectors, part) for part in (9, 24)]
            if self._suits_winograd:
                found += [self._winograd(vectors, block) for block in (2, 4, 8)]
                found.append(self._winograd(vectors, 5, SmallWinograd))
        return list(dict.fromkeys(found))

    def write(self, choice: Algorithm, fused: LlvmFused) -> ParallelWork:
        if not isinstance(choice, PackedGemm):
            return choice.write(self._matmul, fused)
        packing = WordPacking(self._matmul, self._dot) if self._dot else Packing(self._matmul)
        return choice.write(packing, fused)

    @cached_property
    def _vectors(self) -> int:
        """The tile's width. A narrower tile is a little slower, but may pad N less."""
        needed = typical(dims.ceildiv(self._matmul.n, self.target.lanes))
        widths = range(self._most_vectors, 0, -1)
        return min(widths, key=lambda v: math.ceil(needed / v) * (v + 0.25))

    @property
    def _spare_registers(self) -> int:
        return self._dot.spare_registers if self._dot else 0

    @property
    def _most_vectors(self) -> int:
        return self.target.registers // 8 if self._spare_registers else most_vectors(self.target)

    def _height(self, rows: Dim, vectors: int) -> int:
        """The tile's height: the most that registers allow, or less if that pads M less."""
        least, tallest = fewest(rows), most_rows(vectors, self.target, self._spare_registers)
        heights = range(tallest, tallest * 3 // 4, -1) if least > 1 else [tallest]
        return min(heights, key=lambda h: math.ceil(least / h) * (h + 0.1))

    def _dot_products(self) -> DotProducts:
        wanted, most = typical(self._matmul.n), dims.interval(self._matmul.m)[1]
        columns = math.ceil(wanted / math.ceil(wanted / most_vectors(self.target)))
        return DotProducts(int(max(1, min(most_rows(columns, self.target) - 1, 6, most))), columns)

    def _winograd(self, vectors: int, block: int, kind: type[Winograd] = Winograd) -> Winograd:
        patches = dims.product(winograd.patch_grid(self._matmul, kind.SIDE))
        return kind(self._height(patches, vectors), vectors, block)

    @property
    def _has_weights_to_widen(self) -> bool:
        return not self._dot and self._matmul.has_constant_weights and self._matmul.b.dtype.is_half

    @property
    def _suits_amx(self) -> bool:
        return self.target.has_tile_registers and bool(self._dot) and amx.suits(self._matmul)

    @cached_property
    def _suits_chains(self) -> bool:
        return self._matmul.a.dtype.is_integer and int8_chains.suits(self._matmul, self.target)

    @cached_property
    def _suits_winograd(self) -> bool:
        image = None if self._dot else winograd.image_of(self._matmul)
        return image is not None and typical(image.channel.extent) in WINOGRAD_CHANNELS

    @property
    def _winograd_patches(self) -> int:
        if not self._suits_winograd:
            return 0
        matmul = self._matmul
        sides = (typical(extent(loop)) for loop in matmul.row_loops[-2:])
        return winograd_patches(typical(matmul.k) // winograd.TAPS**2, typical(matmul.n), *sides)
