"""Tree traversal. A block takes some rows through some trees, with a lane for each pair."""

from __future__ import annotations

import math
from collections.abc import Sequence

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen import tree_tables
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements, reachable
from preheat.compiler.codegen.tree_tables import FEATURE, LOW, NEXT, PAIR, SPAN, LeafWeights, Pairs
from preheat.compiler.codegen.triton import scalars
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir.forest import Forest
from preheat.dims import Dim, Index
from preheat.dtypes import DType
from preheat.plan import GpuTarget

_FEW_ROWS = 512
"""With no more rows than these, a block's time is that of its longest chain of loads."""
_MOST_TARGETS = 32
"""The targets of one block. More take further blocks, which traverse the trees again."""
_MOST_TOTALS = 2048


@implements(ir.WalkTrees, on=GpuTarget)
class Trees(TritonTemplate):
    """A tile's columns are trees, and its depth is targets."""

    @property
    def kind(self) -> str:
        return "trees"

    @property
    def problem(self) -> str:
        return tree_tables.describe(self.group)

    @property
    def _forest(self) -> Forest:
        return tree_tables.forest_of(self.group)

    def size_classes(self) -> SizeClasses[Tile]:
        ladder = [(_FEW_ROWS, self._tile(128, trees=64)), (math.inf, self._tile(256, trees=8))]
        return reachable(self.group.anchor.shape[1], ladder)

    def candidates(self) -> Sequence[Tile]:
        others = (self._tile(lanes, trees) for lanes in (128, 256, 512) for trees in (1, 8, 32))
        return list(dict.fromkeys([*super().candidates(), *others]))

    def _tile(self, lanes: int, trees: int) -> Tile:
        _, rows, width = self.group.anchor.shape
        targets = covering_width(width, 1, _MOST_TARGETS)
        lanes = min(lanes, _MOST_TOTALS // targets)
        columns = covering_width(self._forest.roots.shape[1], 1, min(trees, lanes))
        return Tile(covering_width(rows, 1, lanes // columns), columns, targets)

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor, forest = fused.source, self.group.anchor, self._forest
        (parts, rows, width), trees = anchor.shape, forest.roots.shape[1]
        counts = parts, dims.ceildiv(width, tile.depth), dims.ceildiv(rows, tile.rows)
        part, targets, row_tile = source.block(*counts)
        row = source.tile_axis("row", 0, tile.rows, row_tile, rows)
        target = source.tile_axis("target", 1, tile.depth, targets, width)
        padded = forest.weights.shape[1] + -forest.weights.shape[1] % tile.depth
        weights = source.pointer(LeafWeights(forest, padded), DType.FLOAT64)

        identity = ir.identity_of(forest.op, DType.FLOAT64)
        shape = tile.rows, tile.columns, tile.depth
        source.line(f"totals = {scalars.filled(identity, DType.FLOAT64, shape)}")
        with source.loop("group", math.ceil(trees / tile.columns)) as group:
            first = source.formula(group * tile.columns)
            source.line(f"tree = {first} + tl.arange(0, {tile.columns})[None, :]")
            root = f"{source.formula(part * trees)} + tl.minimum(tree, {trees - 1})"
            source.line(f"at = (({root}) * {PAIR} + 0 * row).to(tl.int32)")
            self._descend(fused, row)
            source.line(f"places = leaf[:, :, None] * {padded} + target[:, None, :]")
            source.line(f"reached = tl.load({weights} + places)")
            if trees % tile.columns:
                idle = scalars.filled(identity, DType.FLOAT64)
                source.line(f"reached = tl.where(tree[:, :, None] < {trees}, reached, {idle})")
            fold = scalars.operation(forest.op, DType.FLOAT64)
            source.line(f"totals = {fold.format('totals', 'reached')}")
        source.line(f"subtotals = tl.reduce(totals, 1, fold_{forest.op.name.lower()})")
        for loop, position in zip(self.group.loops, (part, row.expr, target.expr), strict=True):
            fused.bind([loop], position)
        fused.provide(anchor, Term("subtotals", frozenset([row, target])))
        fused.store([anchor])
        return dims.product(counts)

    def _descend(self, fused: TritonFused, row: Index) -> None:
        """From the nodes `at` to the numbers `leaf`. Lanes past the last row repeat it."""
        source, forest, (keys,) = fused.source, self._forest, self.group.anchor.inputs
        table, offset = Pairs(forest), self.schedule.layout.offset
        pairs = source.pointer(table, table.dtype)
        row_stride, stride = (source.formula(offset(keys, at)) for at in ((1, 0), (0, 1)))
        inside = f"tl.minimum(row, {source.formula(row.extent - 1)})"
        buffer = source.pointer(keys, keys.dtype)
        steps = tree_tables.steps_at_once(forest)
        descent = [
            f"for _ in range({steps}):",
            f"    feature = tl.load({pairs} + at + {FEATURE}).to(tl.{source.index_type})",
            f"    key = tl.load(keys + feature * {stride}).to(tl.{table.dtype}, bitcast=True)",
            f"    outside = key - tl.load({pairs} + at + {LOW}) > tl.load({pairs} + at + {SPAN})",
            f"    at = tl.load({pairs} + at + {NEXT}).to(tl.int32) + outside.to(tl.int32)",
        ]
        if steps < forest.height:
            descent = [
                "branches = tl.full((), 1, tl.int32)",
                "while branches > 0:",
                *(f"    {line}" for line in descent),
                f"    moving = tl.load({pairs} + at + {NEXT}).to(tl.int32) != at",
                "    branches = tl.sum(tl.sum(moving.to(tl.int32), 1), 0)",
            ]
        source.line(f"keys = {buffer} + {inside} * {row_stride}")
        for line in descent:
            source.line(line)
        source.line(f"leaf = tl.load({pairs} + at + {LOW}).to(tl.int32)")
