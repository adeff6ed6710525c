"""Predicts how long a product takes with a given tile."""

from __future__ import annotations

import math
from typing import NamedTuple

from preheat.compiler.codegen.triton.template import Tile
from preheat.plan import GpuTarget

_REGISTERS = 65536
_WARPGROUP_ROWS = 64
"""Shorter tiles cannot use Hopper's asynchronous matrix instruction."""


class Costs(NamedTuple):
    """Microseconds on one multiprocessor, fitted on Hopper by `benchmarks/tiles.py`."""

    launch: float
    block: float
    """To start a block and fill its pipeline."""
    latency: float
    """For a load to come back."""
    step: float
    """For one turn of the main loop, apart from its work."""
    load: float
    """For a megabyte of operands."""
    shared_load: float
    """The same, when all multiprocessors draw on the L2 cache at once."""
    multiply: float
    """For a million products of one byte."""
    short_multiply: float
    store: float
    """For a megabyte of results."""
    overlap: float
    """The norm that combines overlapping times: 1 would add them, and infinity take the longest."""


FITTED = Costs(
    launch=0.766,
    block=0.456,
    latency=0.86,
    step=0.0364,
    load=9.23,
    shared_load=7.93,
    multiply=0.0867,
    short_multiply=0.313,
    store=80.4,
    overlap=1.56,
)
_SCALAR_SLOWDOWN = 40
"""For cards with no tensor cores. It comes from their peak rates, and was not fitted."""


class Size(NamedTuple):
    rows: int
    columns: int
    depth: int
    itemsize: int
    share: float = 1
    """Of the processors. With less than all, later kernels fill those that it leaves idle."""


def shared_bytes(tile: Tile, itemsize: int) -> int:
    return tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize


def predict(size: Size, tile: Tile, target: GpuTarget, costs: Costs = FITTED) -> float:
    steps = math.ceil(size.depth / tile.depth)
    blocks = math.ceil(size.rows / tile.rows) * math.ceil(size.columns / tile.columns)
    whole = math.ceil if size.share == 1 else lambda turns: max(turns, 1)
    processors = target.processors * size.share
    in_turn = whole(blocks / processors)
    registers = tile.rows * tile.columns + 32 * tile.warps * 64
    resident = min(
        target.shared_bytes // shared_bytes(tile, size.itemsize), _REGISTERS // registers
    )
    waves = whole(in_turn / max(resident, 1))

    operands = steps * (tile.rows + tile.columns) * tile.depth * size.itemsize / 1e6
    products = steps * tile.rows * tile.columns * tile.depth * size.itemsize / 1e6
    # Requantising a result takes about as long as storing a second byte would.
    results = tile.rows * tile.columns * max(size.itemsize, 2) / 1e6
    multiply = costs.multiply if tile.rows >= _WARPGROUP_ROWS else costs.short_multiply
    if not target.architecture.matrix_types:
        multiply *= _SCALAR_SLOWDOWN
    waiting = costs.block + steps * (costs.step + costs.latency / (tile.stages - 1))
    limits = (
        waves * (waiting + products * multiply + results * costs.store),
        in_turn * operands * costs.load,
        in_turn * products * multiply,
        blocks / processors * operands * costs.shared_load,
    )
    return float(costs.launch + sum(time**costs.overlap for time in limits) ** (1 / costs.overlap))
