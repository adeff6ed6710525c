"""The innermost loop of every product: a tile of sums that stays in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from preheat.compiler.codegen.llvm.dsl import Val, Variable
from preheat.compiler.codegen.llvm.frame import Frame
from preheat.compiler.codegen.llvm.memory import Pointer
from preheat.compiler.codegen.llvm.template import Tile
from preheat.dtypes import DType
from preheat.plan import CpuTarget

FLOATS_IN_A_LINE = 16
_PREFETCH_FLOATS = 512


def most_rows(vectors: int, target: CpuTarget, spare: int = 0) -> int:
    """Sums share the registers with one row of the right operand and one element of the left."""
    return min((target.registers - vectors - 1 - spare) // vectors, 8)


def most_vectors(target: CpuTarget) -> int:
    return 3 if target.lanes == 8 else target.registers // 8


class Lookahead:
    """Fetches the weights that come next from memory, little by little, while these are used."""

    def __init__(self, start: Pointer, floats_a_step: Val) -> None:
        self._start, self._pace = start, floats_a_step.at_most(FLOATS_IN_A_LINE)
        self._offset = floats_a_step.fn.variable(floats_a_step.like(0))

    def step(self) -> None:
        offset = self._offset.get()
        (self._start + offset).prefetch(cache_level=2)
        self._offset.set(offset + self._pace)


def _add_product(total: Val, left: Val, right: Val) -> Val:
    return left.intrinsic("fmuladd", right, total)


class Sums:
    """Rows of vectors. In memory, they lie one after another."""

    def __init__(self, frame: Frame, tile: Tile, dtype: DType = DType.FLOAT32) -> None:
        self._fn, self._lanes, self._tile = frame.fn, frame.lanes, tile
        self.width = tile.vectors * frame.lanes
        zero = frame.fn.constant(0, dtype).spread(frame.lanes)
        self._cells = [frame.fn.variable(zero) for _ in range(tile.rows * tile.vectors)]

    def load(self, source: Pointer, adjust: Callable[[Val, int], Val] = lambda x, _: x) -> None:
        """`adjust` is given each vector, and which of its row it is."""
        for number, cell in enumerate(self._cells):
            vector = (source + number * self._lanes).load(self._lanes)
            cell.set(adjust(vector, number % self._tile.vectors))

    def store(self, destination: Pointer) -> None:
        for number, cell in enumerate(self._cells):
            (destination + number * self._lanes).store(cell.get())

    def add_product(
        self,
        left: Sequence[Pointer],
        stride: Val | int,
        right: Pointer,
        depth: Val | int,
        lookahead: Lookahead,
    ) -> None:
        """Add rows whose elements are `stride` apart, times a packed panel."""
        with self._fn.loop(0, depth) as k:
            line = right + k * self.width
            self.prefetch(line, lookahead)
            self.add_outer_product([(row + k * stride).load() for row in left], line)

    def prefetch(self, line: Pointer, lookahead: Lookahead) -> None:
        for at in range(0, self.width, FLOATS_IN_A_LINE):
            (line + (at + _PREFETCH_FLOATS)).prefetch(cache_level=1)
        lookahead.step()

    def add_outer_product(
        self,
        left: Iterable[Val],
        right: Pointer,
        add: Callable[[Val, Val, Val], Val] = _add_product,
    ) -> None:
        """Add a column of scalars times the row of vectors at `right`."""
        vectors = [(right + at).load(self._lanes) for at in range(0, self.width, self._lanes)]
        cells: list[Variable] = self._cells[::-1]
        for scalar in left:
            for vector in vectors:
                cell = cells.pop()
                cell.set(add(cell.get(), scalar, vector))
