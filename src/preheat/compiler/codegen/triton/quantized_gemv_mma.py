"""The quantised GEMV on tensor cores: float16 `[1, K]` times `[K, N]`.

Unpacking is half of the time of `quantized_gemv`, and this takes a third of the instructions. Codes
go to the tensor cores almost as they were loaded: a masked word is a subnormal float16, the code
times a power of two. The other operand has eight columns. Each holds the part of the row that one
scale applies to, and zeros elsewhere, so scales and zero points meet the sums and not each weight.

Every block is loaded as eight *lines* to a warp and four threads to a line, which is the layout of
an `mma` fragment. The reshapes then move nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.triton import row_tiles
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.quantized_weights import (
    SLICE_WORDS,
    InterleavedWeights,
    plane_by_pairs,
)
from preheat.compiler.codegen.triton.source import Source, Term
from preheat.compiler.codegen.triton.template import REGISTERS_PER_SM, Tile
from preheat.compiler.ir import QuantizedWeights
from preheat.compiler.ir.estimate import fewest
from preheat.compiler.passes.gemv_norms import RmsNormGemv, gains_of
from preheat.compiler.schedule.group import Group
from preheat.dims import Dim, Shape

_LINES, _RUNS = 8, 4
_SUBNORMAL = 2.0**24
_LEFT_FREE = 12 << 10
"""Registers left free on each SM, so that under PDL the next kernel can start and prefetch."""


@dataclass(frozen=True)
class MmaGemv:
    """The kernel for one tile size. Its loop along K is unrolled.

    In each step, every warp takes a slice of the tile's columns, and `tile.stages` steps are
    prefetched. A *round* is as many steps as the other operand's eight columns have room for.
    """

    group: Group
    tile: Tile

    @staticmethod
    def can_take(group: Group) -> bool:
        return InterleavedWeights.of(group.anchor).run_words * _RUNS == SLICE_WORDS

    @classmethod
    def of(cls, group: Group, columns: int, warps: int, stages: int) -> MmaGemv:
        layout = InterleavedWeights.of(group.anchor)
        depth = warps * layout.slice
        return cls(group, Tile(1, columns, depth, warps, min(stages, -(-layout.k // depth))))

    def resident(self, processors: int) -> Tile:
        """The tile with the deepest prefetch whose occupancy lets all blocks run in one wave."""
        for stages in range(self.tile.stages, 1, -1):
            if self._registers_for(stages) < self._share_of_registers(processors):
                return replace(self.tile, stages=stages)
        return replace(self.tile, stages=min(self.tile.stages, 4))

    def fits_one_wave(self, processors: int) -> bool:
        """Whether all blocks can be resident at once, with the least prefetch."""
        return self._registers_for(2) < self._share_of_registers(processors)

    def registers(self, processors: int) -> int:
        """The cap for each thread. Without one, ptxas hoists every load, and occupancy falls."""
        left_free = _LEFT_FREE if len(self.group.siblings) == 1 else 0  # Siblings would spill.
        spared = min(self._share_of_registers(processors, left_free), 128)
        most = min(REGISTERS_PER_SM // (32 * self.tile.warps), 255)
        return min(max(self._registers_for(self.tile.stages), spared), most)

    def _registers_for(self, stages: int) -> int:
        others = 48 + 16 * len(self._gains) + 24 * (len(self._rounds) > 1)
        return others + len(self.group.siblings) * self.tile.columns // 2 * stages

    def _share_of_registers(self, processors: int, left_free: int = 0) -> int:
        rows = dims.product(self.group.anchor.shape[:-1])
        blocks = self._tiles * fewest(rows)
        threads = math.ceil(blocks / processors) * 32 * self.tile.warps
        return (REGISTERS_PER_SM - left_free) // threads // 8 * 8

    @property
    def _layout(self) -> InterleavedWeights:
        return InterleavedWeights.of(self.group.anchor)

    @property
    def _gains(self) -> tuple[ir.Value, ...]:
        return gains_of(self.group.anchor)

    @property
    def _tiles(self) -> int:
        return math.ceil(self._layout.weights.n / self.tile.columns)

    @property
    def _scales(self) -> int:
        """How many scales a slice has."""
        return max(self._layout.slice // self._layout.weights.block_size, 1)

    @property
    def _rounds(self) -> list[range]:
        steps, most = math.ceil(self._layout.k / self.tile.depth), _LINES // self._scales
        return [range(first, min(first + most, steps)) for first in range(0, steps, most)]

    def write(self, fused: TritonFused) -> Dim:
        source, group, tile, rounds = fused.source, self.group, self.tile, self._rounds
        a, gains, rows = group.anchor.inputs[0], self._gains, group.anchor.shape[:-1]
        packed = {x for matmul in group.siblings for x in QuantizedWeights.of(matmul).operands}
        row_number, column_tile = source.block(dims.product(rows), self._tiles)
        row_tile = row_tiles.RowTile(fused, row_number, 1)
        row = row_tile.row()
        with row_tile.first_loads():
            place = self._declare_axes(source)
            for step in range(tile.stages):
                self._load(source, step)
            for gain in gains:
                self._planes(fused, gain, (*[0] * len(rows), place))

        n = source.tile_axis("n", 0, tile.columns, column_tile, self._layout.weights.n)
        fused.bind(group.loops[:-1], row)
        fused.bind(group.loops[-1:], n.expr)
        for read in group.reads:  # The epilogue's loads are in flight during the main loop.
            is_of_epilogue = dims.indices(*read.position) <= dims.indices(*group.loops)
            if is_of_epilogue and read.value not in packed:
                fused.element(*read)

        source.line("squares = 0.0")
        for number in range(len(group.siblings)):
            source.line(f"total{number} = 0.0")
        for steps in rounds:
            position = (*dims.unflatten(row, rows), steps.start * tile.depth + place)
            planes = self._planes(fused, a, position)
            for gain in gains:
                source.line("keep_order()")
                planes = self._gained(source, planes, self._planes(fused, gain, position))
            self._multiply(source, steps, [self._operand(source, x) for x in planes])

        self._add_warps(source)
        factor = f" * {self._inverse_root('squares')}" if gains else ""
        for number, matmul in enumerate(group.siblings):
            total = f"(total{number}{factor})[:, None]"
            fused.provide(matmul, source.let(Term(total, frozenset([n]))))
        fused.finish()
        return dims.product(rows) * self._tiles

    def _add_warps(self, source: Source) -> None:
        """Reduce across warps. All sums go together, since each reduction costs two barriers."""
        sums = {f"total{n}": f"tl.sum(total{n}, 2)" for n in range(len(self.group.siblings))}
        if self._gains:
            shape = self.tile.warps, self.tile.columns
            sums["squares"] = f"tl.broadcast_to(squares[:, None], {shape})"
        add = ("fold_add", "add_pairs", "add_triples")[len(sums) - 1]
        source.line(f"{', '.join(sums)} = tl.reduce(({', '.join(sums.values())}), 0, {add})")

    def _declare_axes(self, source: Source) -> Dim:
        """Returns where each thread's part of a round's first plane lies in the row."""
        tile, layout, scales = self.tile, self._layout, self._scales
        first = f"{source.block_number} % {self._tiles} * {tile.columns}"
        source.line(f"lines = tl.arange(0, {tile.columns * tile.warps})[:, None]")
        source.line(f"column = {first} + lines // {8 * tile.warps} * 8 + lines % 8")
        source.line(f"warp = lines // 8 % {tile.warps}")
        source.line(f"runs = tl.arange(0, {_RUNS})[None, :]")
        source.line(f"owner = tl.arange(0, 8)[None, None, :] // {scales}")
        line = source.tile_axis("line", 0, tile.warps * _LINES, 0, tile.warps * _LINES)
        word = source.tile_axis("word", 1, SLICE_WORDS, 0, SLICE_WORDS)
        if scales > 1:
            is_own = f"line % {scales} == word // {SLICE_WORDS // scales}"
            source.bound(word, Term(is_own, frozenset([line, word])))
        warp, step, _ = dims.unflatten(line.expr, (tile.warps, _LINES // scales, scales))
        run, within = dims.unflatten(word.expr, (_RUNS, layout.run_words))
        return step * tile.depth + warp * layout.slice + run * layout.run + within

    def _load(self, source: Source, step: int) -> None:
        """Load a step's codes. A round's first brings the scales and zero points of them all."""
        start = step * self.tile.depth
        for number, layout in enumerate(map(InterleavedWeights.of, self.group.siblings)):
            words, scales, zeros = layout.pointers(source)
            along = f"{start // layout.planes} + warp * {SLICE_WORDS} + word"
            address = f"{words} + {layout.offset('column', along)}"
            if (left := layout.k - start) < self.tile.depth:
                address += f", warp < {left // layout.slice}, 0"
            source.line(f"codes{number}_{step} = {source.load_once(address)}")
            for stem, table in (("scales", scales), ("zeros", zeros)):
                if table and step % len(self._rounds[0]) == 0:
                    even, odd = (
                        self._setting(source, table, start, f"(2 * runs + {x})") for x in (0, 1)
                    )
                    source.line(f"{stem}{number}_{step} = tl.join({even}, {odd})")

    def _setting(self, source: Source, table: str, start: int, line: str) -> str:
        """The scale or zero point of the part of the row that a line holds."""
        layout, scales = self._layout, self._scales
        at = f"{start} + {line} // {scales} * {self.tile.depth} + warp * {layout.slice}"
        at += f" + {line} % {scales} * {layout.slice // scales}"
        block = f"tl.minimum({at}, {layout.k - 1}) // {layout.weights.block_size}"
        # With two axes, Triton would load along the columns, and then pass the values around.
        count = self.tile.columns * self.tile.warps * _RUNS
        offset = f"{block} * {source.stride(layout.n)} + column"
        return f"tl.load({table} + tl.reshape({offset}, [{count}]))"

    def _planes(self, fused: TritonFused, x: ir.Value, position: Shape) -> list[str]:
        """The row, by plane. It is zero past its end, and in a line that has another scale."""
        layout, shape, planes = self._layout, (self.tile.warps * _LINES, SLICE_WORDS), []
        for plane in range(layout.planes):
            at = position[-1] + plane * layout.run_words
            element = fused.element(x, (*position[:-1], at), fused.tests([x.shape[-1] - 1 - at]))
            planes.append(f"tl.broadcast_to({element}, {shape}).to(tl.{x.dtype})")
        return planes

    def _gained(self, source: Source, planes: list[str], gains: list[str]) -> list[str]:
        """The planes times the norm's gain, and times `fit`, which keeps them in float16's range.

        Each warp has its own `fit`, and divides its sums by it afterwards.
        """
        warps, each = self.tile.warps, _LINES * SLICE_WORDS
        squares = " + ".join(f"{x}.to(tl.float32) * {x}" for x in planes)
        source.line(f"more = tl.sum(tl.reshape({squares}, {warps, each}), 1)")
        source.line("squares += more")
        source.line(f"fit = tl.minimum({self._inverse_root('more')}, 32768.0).to(tl.float16)")
        spread = f"tl.broadcast_to(fit[:, None], {warps, each})"
        source.line(f"fits = tl.reshape({spread}, {warps * _LINES, SLICE_WORDS})")
        return [f"({x} * fits * {y}).to(tl.float16)" for x, y in zip(planes, gains, strict=True)]

    def _inverse_root(self, squares: str) -> str:
        op = self.group.anchor.op
        assert isinstance(op, RmsNormGemv)
        return f"libdevice.rsqrt({squares} / {self._layout.weights.k} + {op.epsilon})"

    def _operand(self, source: Source, plane: str) -> str:
        """A plane as the right operand, `[warps, K, 8]`, with K in the order of the codes."""
        warps, name = self.tile.warps, source.fresh("x")
        pairs = f"tl.permute(tl.reshape({plane}, {warps, _LINES, _RUNS, 4, 2}), (0, 3, 2, 4, 1))"
        source.line(f"{name} = tl.reshape({pairs}, {warps, SLICE_WORDS, _LINES})")
        return name

    def _multiply(self, source: Source, steps: range, planes: list[str]) -> None:
        tile, weights, siblings = self.tile, self._layout.weights, range(len(self.group.siblings))
        ones = f"tl.full({tile.warps, tile.columns, SLICE_WORDS}, 1, tl.float16)"
        for number, plane in enumerate(planes):
            source.line(f"row_sum = tl.dot({ones}, {plane}, {'row_sum' if number else None})")
        for step in steps:
            for number in siblings:
                self._sum_codes(source, f"codes{number}_{step}", planes)
                kept = f"tl.where(owner == {step - steps.start}, part, sums{number})"
                source.line(f"sums{number} = {'part' if step == steps.start else kept}")
            if step + tile.stages < self._rounds[-1].stop:
                self._load(source, step + tile.stages)
                source.line("keep_order()")
        unfit = " * (1 / fit.to(tl.float32))[:, None, None]" * len(self._gains)
        for number in siblings:
            scale, zero = (
                f"{self._by_warp(f'{stem}{number}_{steps.start}', _LINES)}.to(tl.float32)"
                for stem in ("scales", "zeros")
            )
            zero = str(weights.middle) if weights.is_symmetric else zero
            centred = f"(sums{number} * {_SUBNORMAL} - {zero} * row_sum)"
            source.line(f"total{number} += {centred} * {scale}{unfit}")

    def _sum_codes(self, source: Source, codes: str, planes: list[str]) -> None:
        """Sets `part`. A code stays at its place in its byte, and the sum is scaled to match."""
        bits, tile, total = self._layout.weights.bits, self.tile, "None"
        pairs = f"tl.permute({self._by_warp(codes, _RUNS, 4, 2)}, (0, 1, 3, 2, 4))"
        source.line(f"codes = tl.reshape({pairs}, {tile.warps, tile.columns, SLICE_WORDS})")
        for place in reversed(range(0, 8, bits)):
            for byte in (0, 8):
                left = plane_by_pairs(byte, (1 << bits) - 1 << place, 0)
                source.line(f"part = tl.dot({left}, {planes[(byte + place) // bits]}, {total})")
                total = "part"
            total = f"part * {2.0**-bits}"

    def _by_warp(self, block: str, *rest: int) -> str:
        """Reshape a block from `[lines, ...]` to `[warps, columns, *rest]`."""
        warps, columns = self.tile.warps, self.tile.columns
        lines = f"tl.reshape({block}, {columns // _LINES, warps, _LINES, math.prod(rest)})"
        return f"tl.reshape(tl.permute({lines}, (1, 0, 2, 3)), {(warps, columns, *rest)})"
