"""An int8 GEMM on Intel AMX, whose tile registers each hold 16 rows of 64 bytes.

Registers 0 to 3 accumulate a square of 32x32 results, 4 and 5 hold A, and 6 and 7 hold B.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Function, Type, Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.int8_gemm import Int8Panels
from preheat.compiler.codegen.llvm.matmul_problem import MatmulProblem
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.llvm.template import ParallelWork
from preheat.dtypes import DType

_ROWS, _BYTES = 16, 64
_SIDE = 2 * _ROWS
"""The rows and the columns of the square."""
_HALVES = (0, 1)
_DEEPEST = 16384
_SHAPES = bytes([1, *[0] * 15, *[_BYTES, 0] * 8, *[0] * 16, *[_ROWS] * 8, *[0] * 8])
"""What `ldtilecfg` reads: the palette, then the width and the height of each register."""


def suits(matmul: MatmulProblem) -> bool:
    if not matmul.has_constant_weights or matmul.runs.stride != 1:
        return False
    depth, columns = (dims.evaluate(size, {}) for size in (matmul.k, matmul.n))
    return bool(_BYTES // 2 <= depth <= _DEEPEST and columns >= _ROWS)


@dataclass(frozen=True)
class AmxGemm:
    panels: int
    """How many squares along N make a task. They share one packed copy of their rows of A."""

    def __str__(self) -> str:
        return f"AMX tiles, {self.panels} panels to a task"

    def write(self, matmul: MatmulProblem, fused: LlvmFused) -> ParallelWork:
        builder, fn = fused.builder, fused.fn
        steps = dims.evaluate(dims.ceildiv(matmul.k, _BYTES), {})
        depth, pitch = steps * _BYTES, (steps + 1 | 1) * _BYTES  # Odd, for the cache's sake.
        left = replace(builder.scratch(_SIDE * pitch // 4), dtype=DType.UINT8)
        sums = replace(builder.scratch(_SIDE * _SIDE), dtype=DType.INT32)
        weights = builder.pointer(Int8Panels(matmul.b, _SIDE, depth, steps=1), DType.INT8)
        panels, squares = (dims.ceildiv(n, _SIDE) for n in (matmul.n, matmul.m))
        counts = matmul.batch, dims.ceildiv(panels, self.panels), squares

        text = "".join(f"\\{byte:02X}" for byte in _SHAPES)
        fn.declarations[f'@shapes = internal constant [64 x i8] c"{text}", align 64'] = None
        _call(fn, "ldtilecfg", "ptr @shapes")
        with builder.tasks(*counts) as (group, part, square):
            fused.bind(matmul.batch_loops, group)
            first, start = builder.formula(square * _SIDE), builder.formula(part * self.panels)
            _copy_rows(matmul, fused, first, left, pitch)
            with builder.loop(panels, start, start + self.panels) as panel:
                with matmul.each_row(fused, first, _SIDE):
                    matmul.prefetch_row(fused, panel, len(_HALVES))
                right = builder.address(weights, (group * panels + panel) * depth * _SIDE)
                _multiply(fn, left, pitch, right, steps, sums)
                with matmul.each_row(fused, first, _SIDE) as line:
                    matmul.finish_row(fused, sums + line * _SIDE, panel, len(_HALVES))
        _call(fn, "tilerelease")
        return ParallelWork(
            dims.product(counts), matmul.batch * squares * panels * (100 * steps + 400)
        )


def _copy_rows(
    matmul: MatmulProblem, fused: LlvmFused, first: Val, copy: Pointer, pitch: int
) -> None:
    """Pack 32 rows of A, since a tile load needs a fixed stride.

    The rest of `copy` may hold anything: past K it meets zeros in B, and past M it is not stored.
    """
    builder, run_length = fused.builder, matmul.runs.length
    with (
        matmul.each_row(fused, first, _SIDE) as line,
        builder.loop(matmul.run_count) as run,
    ):
        (row,) = matmul.a_rows(fused, first + line, 1, run * run_length)
        destination = copy + line * pitch + builder.formula(run * run_length)
        length, mask = builder.formula(matmul.length_of(run)), None
        with builder.fn.loop(0, length, _BYTES) as at:
            if run_length % _BYTES or dims.content(matmul.k) % _BYTES:
                wanted = (length - at).at_most(_BYTES).to(DType.INT8)
                mask = builder.fn.ramp(Type(DType.INT8, _BYTES)) < wanted
            (destination + at).store((row + at).load(_BYTES, mask))


def _multiply(
    fn: Function, left: Pointer, pitch: int, right: Pointer, steps: int, sums: Pointer
) -> None:
    quarters = list(itertools.product(_HALVES, _HALVES))
    for number in range(len(quarters)):
        _call(fn, "tilezero", number)
    with fn.loop(0, steps) as step:
        for number, (down, across) in enumerate(quarters):
            if across == 0:
                rows = left + step * _BYTES + down * _ROWS * pitch
                _call(fn, "tileloadd64", 4 + down, rows, f"i64 {pitch}")
            if down == 0:
                columns = right + step * (_BYTES * _SIDE) + across * _BYTES
                _call(fn, "tileloaddt164", 6 + across, columns, f"i64 {4 * _SIDE}")
            _call(fn, "tdpbusd", number, 4 + down, 6 + across)
    for number, (down, across) in enumerate(quarters):
        corner = sums + (down * _SIDE + across) * _ROWS
        _call(fn, "tilestored64", number, corner, f"i64 {4 * _SIDE}")


def _call(fn: Function, name: str, *operands: int | Pointer | str) -> None:
    """An integer names a tile register."""
    texts = (f"i8 {x}" if isinstance(x, int) else str(x) for x in operands)
    fn.do(f"call void @llvm.x86.{name}({', '.join(texts)})")
