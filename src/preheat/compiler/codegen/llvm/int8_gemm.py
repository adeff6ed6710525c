"""The packed panels and the microkernel of a GEMM with 8-bit operands and int32 accumulators."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from preheat import dims
from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.gemm import Packing, panels_of
from preheat.compiler.codegen.llvm.int8_dot import CODES_IN_A_WORD, Int8Dot, half_of
from preheat.compiler.codegen.llvm.microkernel import Accumulators, Prefetcher
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.template import PackedConstant
from preheat.dims import Dim
from preheat.dtypes import Array, DType


@dataclass(frozen=True)
class Int8Panels(PackedConstant):
    """A constant int8 B in VNNI's layout: each 32-bit word holds four steps of K for one column.

    Each run of K is padded with zeros to whole words. With `steps` of 2, a word holds two int16.
    """

    width: int
    run: int
    steps: int

    def pack(self) -> Array:
        *groups, _, columns = self.data.shape
        runs = _split_last(np.swapaxes(self.data, -1, -2), self.run)
        codes = _split_last(runs, CODES_IN_A_WORD)
        if self.steps == 2:
            codes = codes[..., [0, 2, 1, 3]].astype(np.int16, order="C")
        words = np.ascontiguousarray(codes).view(np.int32)
        lines = words.reshape(*groups, columns, int(np.prod(words.shape[-3:])))
        return panels_of(np.swapaxes(lines, -1, -2), self.width)


def _split_last(array: Array, length: int) -> Array:
    count = max(1, -(-array.shape[-1] // length))
    if missing := count * length - array.shape[-1]:
        array = np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, missing)])
    return array.reshape(*array.shape[:-1], count, length)


@dataclass(frozen=True)
class Int8Packing(Packing):
    """A line of a panel holds four int8 weights for each column, or two widened to int16."""

    dot: Int8Dot
    dtype = DType.INT32

    @property
    def lines_in_a_run(self) -> int:
        return self.dot.steps * -(-self.matmul.runs.length // CODES_IN_A_WORD)

    @property
    def lines(self) -> Dim:
        return self.matmul.run_count * self.lines_in_a_run

    def constant(self, width: int) -> Int8Panels:
        return Int8Panels(self.matmul.b, width, self.matmul.runs.length, self.dot.steps)

    def pack(
        self, fused: LlvmFused, packed: Pointer, panel: Dim, vectors: int, first: Val, stop: Val
    ) -> None:
        matmul, builder, steps = self.matmul, fused.builder, self.dot.steps
        width, bits = vectors * builder.lanes, 8 * steps
        with (
            builder.loop(matmul.run_count, first, stop) as run,
            builder.loop(dims.ceildiv(matmul.length_of(run), CODES_IN_A_WORD)) as word,
        ):
            start = (builder.formula(run) - first) * self.lines_in_a_run + builder.formula(
                word * steps
            )
            for step in range(steps):
                line = packed + (start + step) * width
                line.store(fused.number(0, DType.INT32).spread(width))
                places = [word * CODES_IN_A_WORD + n for n in range(step, CODES_IN_A_WORD, steps)]
                for column in builder.vectors(matmul.n, panel * vectors, vectors):
                    codes = (self._weight(fused, run, place, column) for place in places)
                    fields = ((x & 2**bits - 1) << n * bits for n, x in enumerate(codes))
                    fused.write(line, column - panel * width, reduce(operator.or_, fields))

    def _weight(self, fused: LlvmFused, run: Dim, place: Dim, column: Dim) -> Val:
        """An element of B as an int32, or zero beyond the end of the run."""
        matmul, last = self.matmul, self.matmul.length_of(run) - 1
        k = run * matmul.runs.length + dims.minimum(place, last)
        weight = fused.element(matmul.b, (*matmul.batch_loops, k, column)).to(DType.INT32)
        return (fused.builder.formula(last - place) >= 0).select(weight, 0)

    def multiply(
        self,
        fused: LlvmFused,
        sums: Accumulators,
        left: Sequence[Pointer],
        right: Pointer,
        run: Dim,
        prefetcher: Prefetcher,
    ) -> None:
        builder, runs = fused.builder, self.matmul.runs
        length = self.matmul.length_of(run)
        whole = dims.floordiv(length, CODES_IN_A_WORD) if runs.stride == 1 else 0

        def add(words: Sequence[Val], number: Val) -> None:
            for step in range(self.dot.steps):
                line = right + (number * self.dot.steps + step) * sums.width
                sums.prefetch(line)
                spread = (word.spread(builder.lanes) for word in words)
                codes = spread if self.dot.steps == 1 else (half_of(x, step) for x in spread)
                sums.add_outer_product(codes, line, self.dot.add)

        if whole != 0:
            with prefetcher.loop(builder.formula(whole), lines=self.dot.steps) as number:
                add([_word_at(row + number * CODES_IN_A_WORD) for row in left], number)
        if runs.stride != 1 or math.gcd(dims.content(self.matmul.k), runs.length) % CODES_IN_A_WORD:
            # Code by code. The last stands in for those beyond it, whose weights are zero.
            count = builder.formula(dims.ceildiv(length, CODES_IN_A_WORD))
            with builder.fn.loop(builder.formula(whole), count) as number:
                places = (number * CODES_IN_A_WORD + n for n in range(CODES_IN_A_WORD))
                last, stride = builder.formula(length - 1), builder.formula(runs.stride)
                offsets = [place.at_most(last) * stride for place in places]
                add([_joined([(row + at).load() for at in offsets]) for row in left], number)


def _word_at(codes: Pointer) -> Val:
    """An unaligned load of four codes."""
    return codes.address.fn.pure(Type(DType.INT32), f"load i32, {codes}, align 1", codes.address)


def _joined(codes: Sequence[Val]) -> Val:
    fields = (code.to(DType.UINT8).to(DType.INT32) << 8 * n for n, code in enumerate(codes))
    return reduce(operator.or_, fields)
