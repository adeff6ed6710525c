"""Chooses a product's tiles without running anything.

A small model predicts each tile's time at each size. Its constants were fitted on an H100 by
`benchmarks/tiles.py`. The three tiles that lose least over all sizes become the size classes.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

from preheat import dims
from preheat.compiler.codegen.triton.template import SizeClasses, Tile, covering_width
from preheat.compiler.schedule.estimate import typical
from preheat.dims import Dim
from preheat.plan import Target

_MOST_CLASSES = 3
_MOST_ROWS = 1 << 19

# rows, columns, bytes of depth, warps, stages
_TENSOR_CORE_TILES = (
    (16, 32, 512, 4, 4),
    (32, 32, 256, 4, 5),
    (64, 16, 256, 4, 6),
    (64, 32, 256, 4, 5),
    (64, 64, 128, 4, 4),
    (64, 128, 128, 4, 4),
    (128, 64, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (128, 256, 128, 8, 3),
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


def candidates(product: Product, target: Target) -> list[Tile]:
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


def shared_bytes(tile: Tile, itemsize: int) -> int:
    return tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize


def predict(product: Product, rows: int, tile: Tile, target: Target) -> float:
    """Microseconds, with `rows` rows over all groups."""
    steps = math.ceil(typical(product.depth) / tile.depth)
    blocks = math.ceil(rows / tile.rows) * math.ceil(typical(product.columns) / tile.columns)
    turns = math.ceil(blocks / target.processors)
    loaded = (tile.rows + tile.columns) * tile.depth * product.itemsize
    multiplied = tile.rows * tile.columns * tile.depth * product.itemsize
    rate = 7e6 if tile.rows >= 64 else 3e6
    step = max(loaded / 7e4, multiplied / rate)
    return 2 + turns * (steps * step + tile.rows * tile.columns * product.itemsize / 3e4 + 0.3)


@lru_cache(maxsize=1024)
def choose(product: Product, target: Target) -> SizeClasses[Tile]:
    work = product.groups * product.rows
    low, high = dims.interval(work)
    first = int(max(low, min(high, 16)))
    sizes = [round(first * 2 ** (half / 2)) for half in range(40)]
    sizes = [size for size in sizes if size <= min(high, _MOST_ROWS)] or [max(first, 1)]

    tiles = candidates(product, target)
    times = {tile: [predict(product, size, tile, target) for size in sizes] for tile in tiles}
    best = [min(column) for column in zip(*times.values(), strict=True)]
    # losses[tile][i] is what the tile loses to the best one, over the first i sizes.
    losses = {
        tile: [
            0,
            *itertools.accumulate(math.log(t / b) for t, b in zip(times[tile], best, strict=True)),
        ]
        for tile in tiles
    }

    @lru_cache
    def cover(start: int, classes: int) -> tuple[float, tuple[tuple[Tile, int], ...]]:
        """The least loss over `sizes[start:]`, and each class's tile and end."""
        if start == len(sizes):
            return 0, ()
        options = []
        for stop in range(start + 1, len(sizes) + 1) if classes > 1 else [len(sizes)]:
            tile = min(tiles, key=lambda tile: losses[tile][stop] - losses[tile][start])  # noqa: B023
            loss, rest = cover(stop, classes - 1)
            options.append(
                (loss + losses[tile][stop] - losses[tile][start] + 0.05, ((tile, stop), *rest))
            )
        return min(options, key=lambda option: option[0])

    _, classes = cover(0, _MOST_CLASSES)
    limits = tuple(math.isqrt(sizes[stop - 1] * sizes[stop]) for _, stop in classes[:-1])
    return SizeClasses(tuple(tile for tile, _ in classes), work, limits)
