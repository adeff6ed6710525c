"""The quantised GEMV on CUDA cores: `[1, K]` times `[K, N]`, bound by reading the weights.

Each thread takes a run of every column in the tile. Under PDL it prefetches its weights before the
kernel ahead has finished, since only the row depends on that.
"""

from __future__ import annotations

import math

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.triton import row_tiles
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.quantized_weights import InterleavedWeights
from preheat.compiler.codegen.triton.source import Source, Term
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.passes.gemv_norms import RmsNormGemv, gains_of
from preheat.dims import Dim, Shape
from preheat.dtypes import DType

_LIFT = 64
"""A masked word, read as a float32, is a subnormal number: the code times 2**-149, and times a
power of two for its plane. That saves a shift and a conversion for each weight. The row is
multiplied by two to this power, which keeps every product with a float16 normal."""


def write(tile: Tile, fused: TritonFused) -> Dim:
    """Each step of the unrolled loop takes `tile.depth` of K, and `tile.stages` are prefetched."""
    source, group = fused.source, fused.group
    layout, op = InterleavedWeights.of(group.anchor), group.anchor.op
    rows, tiles = group.anchor.shape[:-1], math.ceil(layout.weights.n / tile.columns)
    steps, runs = math.ceil(layout.k / tile.depth), tile.depth // layout.run
    number, column_tile = source.block(dims.product(rows), tiles)
    row_tile = row_tiles.RowTile(fused, number, 1)
    row = row_tile.row()
    with row_tile.first_loads():
        first_column = f"{source.block_number} % {tiles} * {tile.columns}"
        source.line(f"column = {first_column} + tl.arange(0, {tile.columns})[:, None]")
        source.line(f"words = tl.arange(0, {tile.depth // layout.planes})[None, :]")
        source.line(f"runs = tl.arange(0, {runs})[None, :]")
        for step in range(min(steps, tile.stages)):
            _load(source, tile, group.siblings, step)

    n = source.tile_axis("n", 0, tile.columns, column_tile, layout.weights.n)
    word = source.tile_axis("word", 1, tile.depth // layout.planes, 0, tile.depth // layout.planes)
    run, within = dims.unflatten(word.expr, (runs, layout.run_words))
    for number in range(len(group.siblings)):
        source.line(f"total{number} = tl.zeros(({tile.columns}, {runs}), tl.float32)")
    source.line(f"squares = tl.zeros((1, {runs}), tl.float32)")
    for step in range(steps):
        if step + tile.stages < steps:
            _load(source, tile, group.siblings, step + tile.stages)
        first = step * tile.depth + run * layout.run + within
        _multiply(fused, tile, (*dims.unflatten(row, rows), first), step)

    factor = ""
    if isinstance(op, RmsNormGemv):
        mean = f"tl.sum(squares, 1)[:, None] / {layout.weights.k}"
        factor = f" * {source.let(Term(f'libdevice.rsqrt({mean} + {op.epsilon})'))}"
    fused.bind(group.loops[:-1], row)
    fused.bind(group.loops[-1:], n.expr)
    for number, matmul in enumerate(group.siblings):
        total = Term(f"tl.sum(total{number}, 1)[:, None]{factor}", frozenset([n]))
        fused.provide(matmul, source.let(total))
    fused.finish()
    return dims.product(rows) * tiles


def _load(source: Source, tile: Tile, matmuls: list[ir.Value], step: int) -> None:
    for number, layout in enumerate(map(InterleavedWeights.of, matmuls)):
        words, scales, zeros = layout.pointers(source)
        start, name = step * tile.depth, f"{number}_{step}"
        left = layout.k - start
        word_mask = f", words < {left // layout.planes}, 0" * (left < tile.depth)
        run_mask = f", runs < {left // layout.run}, 0" * (left < tile.depth)
        offset = layout.offset("column", f"{start // layout.planes} + words")
        source.line(f"codes{name} = {source.load_once(f'{words} + {offset}{word_mask}')}")
        block = f"({start} + runs * {layout.run}) // {layout.weights.block_size}"
        for stem, table in (("scales", scales), ("zeros", zeros)):
            if table:
                address = f"{table} + {block} * {source.stride(layout.n)} + column"
                source.line(f"{stem}{name} = tl.load({address}{run_mask})")


def _multiply(fused: TritonFused, tile: Tile, first: Shape, step: int) -> None:
    source, matmuls = fused.source, fused.group.siblings
    a, gains, layout = matmuls[0].inputs[0], gains_of(matmuls[0]), InterleavedWeights.of(matmuls[0])
    bits, runs, lifts = layout.weights.bits, tile.depth // layout.run, a.dtype is DType.FLOAT16

    def by_run(block: str, height: int) -> str:
        return f"tl.sum(tl.reshape({block}, ({height}, {runs}, {layout.run_words})), 2)"

    sums: list[list[str]] = [[] for _ in matmuls]
    row_sums = []
    for plane in range(layout.planes):
        position = (*first[:-1], first[-1] + plane * layout.run_words)
        inside = fused.tests([a.shape[-1] - 1 - position[-1]])
        x = source.fresh("x")
        source.line(f"{x} = tl.broadcast_to({fused.element(a, position, inside)}, words.shape)")
        if inside:
            source.line(f"{x} = tl.where({inside[0]}, {x}, 0.0)")
        for gain in gains:
            source.line(f"squares += {by_run(f'{x} * {x}', 1)}")
            source.line(f"{x} *= {fused.element(gain, position, inside)}")
        row_sums.append(by_run(x, 1))
        for number, terms in enumerate(sums):
            codes, mask = f"codes{number}_{step}.to(tl.int32)", (1 << bits) - 1
            if lifts:
                codes = f"({codes} & {mask << plane * bits}).to(tl.float32, bitcast=True)"
                terms.append(
                    by_run(f"{codes} * ({x} * {2.0 ** (_LIFT - plane * bits)})", tile.columns)
                )
            else:
                codes = f"({codes} >> {plane * bits} & {mask}).to(tl.float32)"
                terms.append(by_run(f"{codes} * {x}", tile.columns))
    source.line(f"row_sum = {' + '.join(row_sums)}")
    for number, terms in enumerate(sums):
        name, drop = f"{number}_{step}", f" * {2.0 ** (149 - _LIFT)}" * lifts
        has_zeros = not layout.weights.is_symmetric
        zero = f"zeros{name}.to(tl.float32)" if has_zeros else layout.weights.middle
        source.line(f"part = ({' + '.join(terms)}){drop} - {zero} * row_sum")
        source.line(f"total{number} += part * scales{name}.to(tl.float32)")
