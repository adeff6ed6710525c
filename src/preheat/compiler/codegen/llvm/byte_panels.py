"""The panels and the innermost loop of a product of 8-bit codes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm.byte_dots import CODES_IN_A_WORD, ByteDot, half_of
from preheat.compiler.codegen.llvm.dsl import Type, Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.microkernel import Lookahead, Sums
from preheat.compiler.codegen.llvm.packing import panels_of
from preheat.compiler.codegen.llvm.panels import Packing
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import Array, DType


@dataclass(frozen=True)
class Words:
    """Constant weights, with each run of the depth filled up to whole words."""

    weights: Value
    width: int
    run: int
    turns: int

    def pack(self) -> Array:
        assert isinstance(self.weights.op, ir.Constant)
        *groups, _, columns = self.weights.op.data.shape
        runs = _split_last(np.swapaxes(self.weights.op.data, -1, -2), self.run)
        codes = _split_last(runs, CODES_IN_A_WORD)
        if self.turns == 2:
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
class BytePacking(Packing):
    """A line of a panel has a word of weights for each column, or half a word widened."""

    dot: ByteDot
    dtype = DType.INT32

    @property
    def lines_in_a_run(self) -> int:
        return self.dot.turns * -(-self.product.runs.length // CODES_IN_A_WORD)

    @property
    def lines(self) -> Dim:
        return self.product.run_count * self.lines_in_a_run

    def constant(self, width: int) -> Words:
        return Words(self.product.right, width, self.product.runs.length, self.dot.turns)

    def pack(
        self, fused: LlvmFused, packed: Pointer, panel: Dim, vectors: int, first: Val, stop: Val
    ) -> None:
        product, frame, turns = self.product, fused.frame, self.dot.turns
        width, bits = vectors * frame.lanes, 8 * turns
        with (
            frame.loop(product.run_count, first, stop) as run,
            frame.loop(dims.ceildiv(product.length_of(run), CODES_IN_A_WORD)) as word,
        ):
            start = (frame.formula(run) - first) * self.lines_in_a_run + frame.formula(word * turns)
            for turn in range(turns):
                line = packed + (start + turn) * width
                line.store(fused.number(0, DType.INT32).spread(width))
                places = [word * CODES_IN_A_WORD + n for n in range(turn, CODES_IN_A_WORD, turns)]
                for column in frame.vectors(product.columns, panel * vectors, vectors):
                    codes = (self._weight(fused, run, place, column) for place in places)
                    fields = ((x & 2**bits - 1) << n * bits for n, x in enumerate(codes))
                    fused.write(line, column - panel * width, reduce(operator.or_, fields))

    def _weight(self, fused: LlvmFused, run: Dim, place: Dim, column: Dim) -> Val:
        """Zero beyond the end of the run."""
        product, last = self.product, self.product.length_of(run) - 1
        k = run * product.runs.length + dims.minimum(place, last)
        weight = fused.element(product.right, (*product.batch_loops, k, column)).to(DType.INT32)
        return (fused.frame.formula(last - place) >= 0).select(weight, 0)

    def multiply(
        self,
        fused: LlvmFused,
        sums: Sums,
        left: Sequence[Pointer],
        right: Pointer,
        run: Dim,
        lookahead: Lookahead,
    ) -> None:
        frame, runs = fused.frame, self.product.runs
        length = self.product.length_of(run)
        whole = dims.floordiv(length, CODES_IN_A_WORD) if runs.stride == 1 else 0

        def add(words: Sequence[Val], number: Val) -> None:
            for turn in range(self.dot.turns):
                line = right + (number * self.dot.turns + turn) * sums.width
                sums.prefetch(line)
                spread = (word.spread(frame.lanes) for word in words)
                codes = spread if self.dot.turns == 1 else (half_of(x, turn) for x in spread)
                sums.add_outer_product(codes, line, self.dot.add)

        if whole != 0:
            with lookahead.loop(frame.formula(whole), lines=self.dot.turns) as number:
                add([_word_at(row + number * CODES_IN_A_WORD) for row in left], number)
        if (
            runs.stride != 1
            or math.gcd(dims.content(self.product.depth), runs.length) % CODES_IN_A_WORD
        ):
            # Code by code. The last stands in for those beyond it, whose weights are zero.
            count = frame.formula(dims.ceildiv(length, CODES_IN_A_WORD))
            with frame.fn.loop(frame.formula(whole), count) as number:
                places = (number * CODES_IN_A_WORD + n for n in range(CODES_IN_A_WORD))
                last, stride = frame.formula(length - 1), frame.formula(runs.stride)
                offsets = [place.at_most(last) * stride for place in places]
                add([_joined([(row + at).load() for at in offsets]) for row in left], number)


def _word_at(codes: Pointer) -> Val:
    """It need not be aligned."""
    return codes.address.fn.pure(Type(DType.INT32), f"load i32, {codes}, align 1", codes.address)


def _joined(codes: Sequence[Val]) -> Val:
    fields = (code.to(DType.UINT8).to(DType.INT32) << 8 * n for n, code in enumerate(codes))
    return reduce(operator.or_, fields)
