"""Chooses the general matmul's tiles without running anything.

`tile_cost` predicts each tile's time at each size. The few tiles that lose least over all the
sizes that the matmul can have become its size classes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from preheat import dims
from preheat.compiler.codegen.template import SizeClasses, covering_width
from preheat.compiler.codegen.triton.template import SlicedK, Tile
from preheat.compiler.codegen.triton.tile_cost import Size, predict, shared_bytes
from preheat.compiler.ir import FEW_ROWS
from preheat.compiler.ir.estimate import typical
from preheat.dims import Dim
from preheat.dtypes import Array
from preheat.plan import GpuTarget

_MOST_CLASSES = 5
_LARGEST_BATCH, _MANY_ROWS = 128, 16384
"""Sizes past both of these are rare, and the best tile has stopped changing."""
_WORTH_A_KERNEL, _WORTH_IN_DECODING = 0.25, 0.05
"""What one more class must save, as a share of the time at one size. A step of decoding has few
kinds of matmul, and runs for every token."""
_WORTH_VARYING = 4

# Rows (M), columns (N), bytes along K, warps and stages.
_TENSOR_CORE_TILES = (
    (16, 32, 512, 4, 4),
    (64, 16, 512, 4, 4),
    (64, 32, 128, 4, 4),
    (64, 32, 256, 4, 5),
    (64, 64, 128, 4, 4),
    (64, 64, 256, 4, 4),
    (64, 128, 128, 4, 3),
    (64, 128, 128, 4, 5),
    (128, 64, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 5),
)
_SLICED_TILES = (
    (16, 16, 1024, 8, 4),
    (16, 32, 512, 4, 5),
    (32, 32, 512, 4, 4),
    (32, 32, 1024, 8, 3),
)
_WIDE_TILE = 128, 256, 128, 8, 4
"""Its occupancy is one block, so only a long K amortises its prologue and its epilogue."""
_LONG_K = 4096
_SCALAR_TILES = ((16, 32, 128, 4, 3), (64, 64, 64, 4, 3))
_TILES_OF_OLDER_CARDS = ((16, 32, 128, 4, 2), (64, 64, 64, 4, 2), (128, 64, 64, 4, 2))
"""With no tensor cores, large matmuls are scalar too, and gain from more accumulators a thread."""
_TURING_TILES = ((16, 32, 256, 4, 2), (64, 64, 128, 4, 2), (128, 128, 64, 8, 2))
"""These are shallow, since their loads pass through registers."""


@dataclass(frozen=True)
class MatmulShape:
    """A batch of `groups` matmuls, each (M x K) by (K x N)."""

    groups: Dim
    m: Dim
    n: Dim
    k: Dim
    itemsize: int
    """The bytes of an operand's element, as it is multiplied."""
    tensor_cores: bool
    share: float = 1
    """See `Size`."""
    is_transposed: bool = False
    """Whether the left operand lies transposed."""
    promotes_sums: bool = False
    """See `TritonTemplate.promotes_sums`."""

    @property
    def least_k(self) -> int:
        """The K of one `mma` instruction."""
        return 32 if self.itemsize == 1 else 16


def usual_tiles(matmul: MatmulShape, target: GpuTarget) -> list[Tile]:
    """The tiles that the rule chooses from, which fit the device and are cut to the matmul."""
    shapes: list[tuple[int, int, int, int, int]] = list(_SCALAR_TILES)
    if target.architecture.is_before_ampere:
        shapes = list(_TURING_TILES if matmul.tensor_cores else _TILES_OF_OLDER_CARDS)
    elif matmul.tensor_cores:
        may_be_wide = typical(matmul.k) >= _LONG_K and not matmul.promotes_sums
        shapes = [*_TENSOR_CORE_TILES, *[_WIDE_TILE] * may_be_wide]
    tiles = [_cut_down(matmul, target, Tile, *shape) for shape in shapes]
    if matmul.tensor_cores and target.architecture.has_async_copies and not matmul.is_transposed:
        sliced = (_cut_down(matmul, target, SlicedK, *shape) for shape in _SLICED_TILES)
        tiles += (tile for tile in sliced if tile.depth < typical(matmul.k))
    fitting = (x for x in tiles if shared_bytes(x, matmul.itemsize) <= target.shared_bytes)
    return list(dict.fromkeys(fitting))


def safe_tile(matmul: MatmulShape, target: GpuTarget) -> Tile:
    """A tile with 48 KiB of shared memory at most, which every device has."""
    return _cut_down(matmul, target, Tile, 64, 64, 128 if matmul.tensor_cores else 64, 4, 3)


@lru_cache(maxsize=1024)
def candidates(matmul: MatmulShape, target: GpuTarget) -> tuple[Tile, ...]:
    usual = usual_tiles(matmul, target)
    near = (other for tile in usual for other in _neighbours(tile, matmul, target))
    return tuple(dict.fromkeys([*usual, safe_tile(matmul, target), *near]))


def shortlist(matmul: MatmulShape, size: Size, target: GpuTarget) -> list[Tile]:
    """The usual tiles, and the neighbours of those that are predicted to do best."""
    usual = sorted(usual_tiles(matmul, target), key=lambda tile: predict(size, tile, target))
    near = (x for tile in usual[:_WORTH_VARYING] for x in _neighbours(tile, matmul, target))
    return list(dict.fromkeys([*usual, *near]))


def _cut_down(
    matmul: MatmulShape,
    target: GpuTarget,
    kind: type[Tile],
    rows: int,
    columns: int,
    depth_bytes: int,
    warps: int,
    stages: int,
) -> Tile:
    if not target.architecture.has_async_copies:
        stages = 2  # Loads in flight wait in registers.
    if matmul.is_transposed and matmul.itemsize == 2 and (rows, columns) == (128, 128):
        warps = 4  # Measured on Hopper: eight take a third longer.
    least = matmul.least_k * (warps if kind is SlicedK else 1)
    depth = covering_width(matmul.k, least, depth_bytes // matmul.itemsize)
    if isinstance(matmul.k, int):
        # Stages that no iteration would fill only lower occupancy.
        stages = min(stages, max(math.ceil(matmul.k / depth), 1) + 1)
    return kind(rows, covering_width(matmul.n, 16, columns), depth, warps, stages)


def _neighbours(tile: Tile, matmul: MatmulShape, target: GpuTarget) -> Iterator[Tile]:
    """The tiles one step away that neither spill registers nor leave threads idle."""
    scaled = (
        replace(tile, **{name: int(getattr(tile, name) * factor)})
        for name in ("rows", "columns", "depth", "warps")
        for factor in (0.5, 2)
    )
    restaged = (replace(tile, stages=tile.stages + more) for more in (-2, -1, 1, 2))
    for other in (*scaled, *restaged):
        threads = target.architecture.lanes * other.warps
        accumulators = other.rows * other.columns * other.slices // threads
        deepest = covering_width(matmul.k, 16, max(256, tile.depth))
        if (
            16 <= other.rows <= (256 if other.slices == 1 else 32)
            and 16 <= other.columns <= covering_width(matmul.n, 16, 256)
            and matmul.least_k * other.slices <= other.depth <= deepest
            and 2 <= other.warps <= 8
            and other.stages >= 2
            and 2 <= accumulators <= (128 if matmul.tensor_cores else 1024 // other.depth)
            and shared_bytes(other, matmul.itemsize) <= target.shared_bytes
        ):
            yield other


@lru_cache(maxsize=1024)
def choose(
    matmul: MatmulShape, target: GpuTarget, others: tuple[Tile, ...] = (), granule: int = 1
) -> SizeClasses[Tile]:
    """`others` are a second template's tiles, which round M up to a multiple of `granule`."""
    work = matmul.groups * matmul.m
    low, high = dims.interval(work)
    # Rows come in whole images, or whatever else is their common factor.
    fewest = int(max(low, min(high, max(dims.content(work), 16)), 1))
    most = max(fewest * _LARGEST_BATCH, _MANY_ROWS)
    samples = [round(fewest * 2 ** (half / 2)) for half in range(40)]
    samples = [rows for rows in samples if rows <= min(high, most)] or [fewest]

    tiles = usual_tiles(matmul, target)
    rest = typical(matmul.n), typical(matmul.k), matmul.itemsize, matmul.share
    granules = [1] * len(tiles) + [granule] * len(others)
    tiles += others
    times = [
        [
            predict(Size(-(-m // n) * n, *rest), x, target)
            for x, n in zip(tiles, granules, strict=True)
        ]
        for m in samples
    ]
    worth = _WORTH_IN_DECODING if high <= FEW_ROWS else _WORTH_A_KERNEL
    chosen, cuts = best_partition(np.array(times), worth)
    limits = tuple(math.isqrt(samples[cut - 1] * samples[cut]) for cut in cuts)
    return SizeClasses(tuple(tiles[number] for number in chosen), work, limits)


def best_partition(
    times: Array, worth: float = _WORTH_A_KERNEL
) -> tuple[list[int], tuple[int, ...]]:
    """Cuts the rows of `times[size, tile]` into runs, by dynamic programming.

    Returns each run's tile, and the cuts.
    """
    count, losses = len(times), np.log(times / times.min(axis=1, keepdims=True))
    totals = np.cumsum([np.zeros_like(losses[0]), *losses], axis=0)
    runs = totals[None] - totals[:, None]  # [start, stop, tile]
    least = (runs.min(axis=2) + worth).tolist()

    # For each stop, the least loss before it and its cuts. Each round allows one more run.
    best: list[tuple[float, tuple[int, ...]]] = [(loss, ()) for loss in least[0]]
    for _ in range(_MOST_CLASSES - 1):
        for stop in range(count, 1, -1):
            cut = ((best[at][0] + least[at][stop], (*best[at][1], at)) for at in range(1, stop))
            best[stop] = min(best[stop], *cut)
    _, cuts = best[count]
    return [int(runs[run].argmin()) for run in itertools.pairwise((0, *cuts, count))], cuts
