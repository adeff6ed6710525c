"""Chooses a product's tiles without running anything.

`tile_cost` predicts each tile's time at each size. The three tiles that lose least over all the
sizes that the product can have become its size classes.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from preheat import dims
from preheat.compiler.codegen.template import SizeClasses, covering_width
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.codegen.triton.tile_cost import Size, predict, shared_bytes
from preheat.compiler.schedule.estimate import typical
from preheat.dims import Dim
from preheat.dtypes import Array
from preheat.plan import GpuTarget

_MOST_CLASSES = 3
_LARGEST_BATCH, _MANY_ROWS = 128, 16384
"""Sizes past both of these are rare, and the best tile has stopped changing."""
_WORTH_A_KERNEL = 0.1
"""What one more class must save, as a share of the time at one size."""

# rows, columns, bytes of depth, warps, stages
_TENSOR_CORE_TILES = (
    (16, 16, 512, 2, 4),
    (16, 32, 512, 4, 4),
    (32, 64, 256, 4, 4),
    (64, 32, 256, 4, 5),
    (64, 64, 128, 4, 4),
    (64, 64, 128, 4, 6),
    (128, 64, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 5),
    (128, 256, 128, 8, 3),
    (128, 256, 128, 8, 4),
)
_SCALAR_TILES = ((16, 32, 128, 4, 3), (64, 64, 64, 4, 3))


@dataclass(frozen=True)
class Product:
    groups: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    itemsize: int
    tensor_cores: bool


def candidates(product: Product, target: GpuTarget) -> list[Tile]:
    """The tiles that fit the device, cut down where the product is smaller."""
    tiles = []
    shapes = _TENSOR_CORE_TILES if product.tensor_cores else _SCALAR_TILES
    for rows, columns, depth_bytes, warps, stages in shapes:
        tile = Tile(
            rows,
            covering_width(product.columns, 16, columns),
            covering_width(product.depth, 16, depth_bytes // product.itemsize),
            warps,
            stages,
        )
        if shared_bytes(tile, product.itemsize) <= target.shared_bytes:
            tiles.append(tile)
    return list(dict.fromkeys(tiles))


@lru_cache(maxsize=1024)
def choose(product: Product, target: GpuTarget) -> SizeClasses[Tile]:
    work = product.groups * product.rows
    low, high = dims.interval(work)
    fewest = int(max(low, min(high, 16), 1))
    most = max(fewest * _LARGEST_BATCH, _MANY_ROWS)
    samples = [round(fewest * 2 ** (half / 2)) for half in range(40)]
    samples = [rows for rows in samples if rows <= min(high, most)] or [fewest]

    tiles = candidates(product, target)
    rest = typical(product.columns), typical(product.depth), product.itemsize
    times = np.log([[predict(Size(n, *rest), tile, target) for tile in tiles] for n in samples])
    chosen, cuts = _best_partition(times - times.min(axis=1, keepdims=True))
    limits = tuple(math.isqrt(samples[cut - 1] * samples[cut]) for cut in cuts)
    return SizeClasses(tuple(tiles[number] for number in chosen), work, limits)


def _best_partition(losses: Array) -> tuple[list[int], tuple[int, ...]]:
    """Cut the rows of `losses[size, tile]` into runs, and give each run its best tile."""
    count = len(losses)
    totals = np.cumsum([np.zeros_like(losses[0]), *losses], axis=0)
    runs = totals[None] - totals[:, None]  # [start, stop, tile]
    least = runs.min(axis=2).tolist()

    def loss(cuts: tuple[int, ...]) -> float:
        pieces = itertools.pairwise((0, *cuts, count))
        return float(sum(least[start][stop] + _WORTH_A_KERNEL for start, stop in pieces))

    options = (itertools.combinations(range(1, count), n) for n in range(_MOST_CLASSES))
    cuts = min(itertools.chain(*options), key=loss)
    return [int(runs[run].argmin()) for run in itertools.pairwise((0, *cuts, count))], cuts
