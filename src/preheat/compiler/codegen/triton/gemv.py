"""The dense GEMV on CUDA cores: `[1, K]` times `[K, N]`, bound by reading the weights.

The general matmul gives a block 16 rows and 16 columns at least. Here it takes a few columns, so
that narrow matrices have blocks for every SM, and its threads lie along K. Weights go straight to
registers, and under PDL the first are fetched before the kernel ahead has ended.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import Declined, SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir.estimate import typical
from preheat.compiler.passes.gemv_norms import LEAST_K, VECTOR_BYTES, DenseRmsNormGemv, gains_of
from preheat.dims import Dim, Index
from preheat.dtypes import DType
from preheat.plan import GpuTarget

_LOADS = 8
"""The vectors that each thread has in flight. Two blocks then have the 32 KiB that an SM needs."""
_WIDEST = 4
"""The most columns by rule. More leave a long K to several iterations, each of which waits."""
_BLOCKS_PER_SM = 2
_SPARE_BYTES = 64
"""The register budget for epilogue prefetch."""


@implements(DenseRmsNormGemv, on=GpuTarget)
@implements(ir.Matmul, on=GpuTarget, priority=2)
class Gemv(TritonTemplate):
    """With two siblings, a block computes the tile's columns of each."""

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def problem(self) -> str:
        norm = "normalised " * len(gains_of(self.group.anchor))
        copies = "2 of " * (len(self.group.siblings) - 1)
        return f"{norm}(1 x {self._k}) by {copies}({self._k} x {self._n})"

    def can_run(self) -> Literal[True] | Declined:
        anchor, k = self.group.anchor, self._k
        dtype = anchor.inputs[0].dtype
        if gains_of(anchor):
            return True
        if dims.product(anchor.shape[:-1]) != 1:
            return Declined("it takes one row")
        # Under TF32 an operand may be stored with bits that only tensor cores would ignore.
        if not (dtype.is_half or (dtype is DType.FLOAT32 and not self.schedule.use_tf32)):
            return Declined("it takes half precision, and float32 without TF32")
        if not (isinstance(k, int) and k >= LEAST_K and k % self._vector == 0):
            return Declined(f"its K is a whole number of vectors, and at least {LEAST_K}")
        if self._weights[1] != 1:
            return Declined("its right operand is K-major")
        return True

    def size_classes(self) -> SizeClasses[Tile]:
        """Wider tiles load the row fewer times, but there must be enough of them."""
        widest = typical(self._n) // (_BLOCKS_PER_SM * self.target.processors)
        columns = covering_width(widest // 2 + 1, len(self.group.siblings), _WIDEST)
        return SizeClasses((self._tile(columns, _LOADS, most_warps=4),))

    def candidates(self) -> Sequence[Tile]:
        others = (
            self._tile(columns, loads, warps)
            for loads, warps in ((_LOADS, 4), (2 * _LOADS, 4), (_LOADS, 8))
            for columns in (2, 4, 8)
        )
        return list(dict.fromkeys([*self.size_classes().choices, *others]))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, matmuls, loops = fused.source, self.group.siblings, self.group.loops
        anchor, blocks = self.group.anchor, dims.ceildiv(self._n, tile.columns)
        vectors = tile.depth // self._vector, self._vector

        def load_constants(name: str, step: Dim) -> tuple[Index, list[Term], list[Term]]:
            """The axis along K, each sibling's weights, and any gain."""
            k = source.tile_axis(name, 1, tile.depth, step, self._k)
            position = (*loops[: anchor.inputs[1].rank - 2], k.expr, loops[-1])
            weights = [fused.tile(x.inputs[1], position, (n, k)) for x in matmuls]
            return k, weights, [fused.element(x, (*loops[:-1], k.expr)) for x in gains_of(anchor)]

        def multiply(assign: str, k: Index, weights: list[Term], gains: list[Term]) -> None:
            """Each thread adds up its own vectors."""

            def accumulate(total: str, products: str, height: int) -> None:
                by_vector = f"tl.reshape({products}, {height, *vectors})"
                source.line(f"{total} {assign} tl.sum({by_vector}, 2)")

            row = fused.tile(anchor.inputs[0], (*loops[:-1], k.expr), [k])
            source.line(f"row = {row}.to(tl.float32)")
            for gain in gains:
                accumulate("squares", "row * row", 1)
                source.line(f"row *= {gain}")
            for number, each in enumerate(weights):
                accumulate(f"total{number}", f"{each}.to(tl.float32) * row", tile.columns)

        is_constant = isinstance(self._weights[0].op, ir.Constant)
        with source.ahead() if is_constant else contextlib.nullcontext():
            n = source.tile_axis("n", 0, tile.columns, source.block(blocks)[0], self._n)
            fused.bind(loops[:-1], 0)
            fused.bind(loops[-1:], n.expr)
            first = load_constants("first_k", 0)
        fused.load_ahead(self.reads_that_fit(_SPARE_BYTES, tile.columns, tile.columns))
        multiply("=", *first)
        if later := dims.ceildiv(self._k, tile.depth) - 1:
            with source.loop("step", later) as step:
                multiply("+=", *load_constants("k", step + 1))
        for matmul, total in zip(matmuls, self._add_threads(fused), strict=True):
            fused.provide(matmul, source.let(Term(f"{total}[:, None]", frozenset([n]))))
        fused.finish()
        return blocks

    def _add_threads(self, fused: TritonFused) -> list[str]:
        """Each sibling's results. All sums go together, since each reduction costs two barriers."""
        source, op = fused.source, self.group.anchor.op
        totals = [f"total{n}" for n in range(len(self.group.siblings))]
        if not isinstance(op, DenseRmsNormGemv):
            return ["tl.sum(total0, 1)"]
        sums, add = ", ".join([*totals, "squares"]), ("add_pairs", "add_triples")[len(totals) - 1]
        source.line("squares = tl.broadcast_to(squares, total0.shape)")
        source.line(f"{sums} = tl.reduce(({sums}), 1, {add})")
        source.line(f"inverse = libdevice.rsqrt(squares / {self._k} + {op.epsilon})")
        return [f"({total} * inverse)" for total in totals]

    @property
    def _k(self) -> Dim:
        return self.group.anchor.inputs[0].shape[-1]

    @property
    def _n(self) -> Dim:
        return self.group.anchor.shape[-1]

    @property
    def _vector(self) -> int:
        return VECTOR_BYTES // self.group.anchor.inputs[0].dtype.itemsize

    @cached_property
    def _weights(self) -> tuple[ir.Value, Dim]:
        """The right operand's buffer, and its stride along K."""
        b, loops, k = self.group.anchor.inputs[1], self.group.loops, Index("k", self._k)
        position = (*loops[: b.rank - 2], k.expr, loops[-1])
        stored, offset, _ = self.schedule.locate(self.group, b, position)
        return stored, dims.split_linear(offset, k)[0]

    def _tile(self, columns: int, loads: int, most_warps: int) -> Tile:
        """`columns` counts those of all siblings.

        All its threads lie along K, so they load the row in the layout of the weights.
        """
        per_warp = self.target.architecture.lanes * self._vector
        depth = covering_width(self._k, per_warp, per_warp * most_warps * loads // columns)
        each = columns // len(self.group.siblings)
        return Tile(1, each, depth, min(depth // per_warp, most_warps))
