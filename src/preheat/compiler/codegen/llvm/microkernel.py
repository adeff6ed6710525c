"""The innermost loop of every product: a tile of sums that stays in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from preheat.compiler.codegen.llvm.dsl import Val, Variable
from preheat.compiler.codegen.llvm.frame import Frame
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.template import Tile
from preheat.dtypes import DType
from preheat.plan import CpuTarget

FLOATS_IN_A_LINE = 16


def most_rows(vectors: int, target: CpuTarget) -> int:
    """Sums share the registers with one row of the right operand and one element of the left."""
    return min((target.registers - vectors - 2) // vectors, 10)


def most_vectors(target: CpuTarget) -> int:
    return target.registers // 8


class Sums:
    """Rows of vectors. In memory, they lie one after another."""

    def __init__(self, frame: Frame, tile: Tile) -> None:
        self._lanes, self._tile = frame.lanes, tile
        self.width = tile.vectors * frame.lanes
        zero = frame.fn.constant(0, DType.FLOAT32).spread(frame.lanes)
        self._cells = [frame.fn.variable(zero) for _ in range(tile.rows * tile.vectors)]

    def load(self, source: Pointer, adjust: Callable[[Val, int], Val] = lambda x, _: x) -> None:
        """`adjust` is given each vector, and which of its row it is."""
        for number, cell in enumerate(self._cells):
            vector = (source + number * self._lanes).load(self._lanes)
            cell.set(adjust(vector, number % self._tile.vectors))

    def store(self, destination: Pointer) -> None:
        for number, cell in enumerate(self._cells):
            (destination + number * self._lanes).store(cell.get())

    def add_outer_product(self, left: Sequence[Val], right: Pointer) -> None:
        """Add a column of scalars times the row of vectors at `right`."""
        vectors = [(right + at).load(self._lanes) for at in range(0, self.width, self._lanes)]
        cells: list[Variable] = self._cells[::-1]
        for scalar in left:
            for vector in vectors:
                cell = cells.pop()
                cell.set(scalar.intrinsic("fmuladd", vector, cell.get()))
