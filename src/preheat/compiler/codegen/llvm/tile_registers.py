"""Intel AMX's tile registers, each of which holds 16 rows of 64 bytes.

Registers 0 to 3 accumulate a square of 32x32 results, 4 and 5 hold A, and 6 and 7 hold B.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from preheat.compiler.codegen.llvm.dsl import Function, Val
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.dtypes import DType

ROWS, BYTES = 16, 64
SIDE = 2 * ROWS
"""The rows and the columns of the square."""
_QUARTERS = list(itertools.product(range(2), range(2)))
_SHAPES = bytes([1, *[0] * 15, *[BYTES, 0] * 8, *[0] * 16, *[ROWS] * 8, *[0] * 8])
"""What `ldtilecfg` reads: the palette, then the width and the height of each register."""


class Matrix(NamedTuple):
    """A row-major matrix of 32-bit words. An operand's words run along K, as in VNNI."""

    start: Pointer
    pitch: int
    """In bytes."""

    def __str__(self) -> str:
        """The operands of an instruction that loads or stores its first tile."""
        return f"{self.start}, i64 {self.pitch}"

    def row(self, number: Val) -> Pointer:
        return self.start + number * (self.pitch // self.start.dtype.itemsize)

    def tile(self, down: Val | int, across: Val | int) -> Matrix:
        """The part that starts at a tile."""
        corner = replace(self.start, dtype=DType.UINT8) + down * (ROWS * self.pitch)
        return Matrix(corner + across * BYTES, self.pitch)


@contextmanager
def configured(fn: Function) -> Iterator[None]:
    """The tile registers may be used in here."""
    text = "".join(f"\\{byte:02X}" for byte in _SHAPES)
    fn.declarations[f'@shapes = internal constant [64 x i8] c"{text}", align 64'] = None
    _call(fn, "ldtilecfg", "ptr @shapes")
    yield
    _call(fn, "tilerelease")


class Square(NamedTuple):
    """The accumulators. Float sums mean bfloat16 operands."""

    fn: Function
    dtype: DType

    def add(self, down: int, across: int, left: Matrix, right: Matrix) -> None:
        """Add a product to a quarter. Quarters go in order, as a tile loads at its first use."""
        if across == 0:
            _call(self.fn, "tileloadd64", 4 + down, left)
        if down == 0:
            _call(self.fn, "tileloadd64", 6 + across, right)
        dot = "tdpbf16ps" if self.dtype.is_float else "tdpbusd"
        _call(self.fn, dot, 2 * down + across, 4 + down, 6 + across)


@contextmanager
def accumulating(sums: Matrix) -> Iterator[Square]:
    """A square that starts at zero, and is stored in `sums` at the end."""
    fn = sums.start.address.fn
    for number in range(len(_QUARTERS)):
        _call(fn, "tilezero", number)
    yield Square(fn, sums.start.dtype)
    for number, quarter in enumerate(_QUARTERS):
        _call(fn, "tilestored64", number, sums.tile(*quarter))


def multiply(left: Matrix, right: Matrix, steps: Val | int, sums: Matrix) -> None:
    """One square of results, over `steps` tiles of K."""
    with accumulating(sums) as square, square.fn.loop(0, steps) as step:
        for down, across in _QUARTERS:
            square.add(down, across, left.tile(down, step), right.tile(step, across))


def _call(fn: Function, name: str, *operands: int | Matrix | str) -> None:
    """An integer names a tile register."""
    texts = (f"i8 {x}" if isinstance(x, int) else str(x) for x in operands)
    fn.do(f"call void @llvm.x86.{name}({', '.join(texts)})")
