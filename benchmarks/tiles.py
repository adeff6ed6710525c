"""Time every candidate tile on the products of some models, and fit the tile rule to the times."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.kernels import plan_for, sizes_of, step_microseconds
from benchmarks.models import MODELS, Model, select
from benchmarks.networks import NETWORKS
from benchmarks.report import table
from preheat import dims
from preheat.compiler import pipeline
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.codegen.triton import tiling
from preheat.compiler.codegen.triton.template import Tile
from preheat.compiler.codegen.triton.tile_cost import FITTED, Costs, Size, predict
from preheat.plan import GpuTarget

_BATCHES = (32, 16, 8, 4, 2, 1)
_TARGET = GpuTarget.named("sm_90")

Times = dict[tuple[str, Size], dict[Tile, float]]
"""For each case and size of product, the microseconds that all such steps take with each tile."""


def measure(folder: Path, model: Model) -> Iterator[dict[str, Any]]:
    products: list[tuple[tiling.Product, list[Tile]]] = []

    def every_tile(product: tiling.Product, target: GpuTarget) -> SizeClasses[Tile]:
        products.append((product, tiling.usual_tiles(product, target)))
        return SizeClasses(tuple(products[-1][1]))

    with mock.patch.object(tiling, "choose", every_tile):
        plan = plan_for(folder, model)
    binaries = pipeline.build_kernels(plan)
    calls = [model.feeds((batch, *NETWORKS[model.network].timed[0][1:])) for batch in _BATCHES]
    where = [n for n, step in enumerate(plan.steps) if step.kind in ("matmul", "convolution")]
    for choice in range(max(len(tiles) for _, tiles in products)):
        steps = list(plan.steps)
        for n in where:
            steps[n] = replace(steps[n], launches=steps[n].launches[: choice + 1][-1:])
        profiles = step_microseconds(replace(plan, steps=tuple(steps)), binaries, calls)
        for batch, feeds, times in zip(_BATCHES, calls, profiles, strict=True):
            for n, (p, tiles) in zip(where, products, strict=True):
                if choice < len(tiles):
                    extents = (p.groups * p.rows, p.columns, p.depth, p.itemsize)
                    yield {
                        "case": f"{model.name}, batch {batch}",
                        "size": [dims.evaluate(x, sizes_of(plan, feeds)) for x in extents],
                        "tile": astuple(tiles[choice]),
                        "microseconds": times[n],
                    }


def read_times(path: Path) -> Times:
    times: Times = defaultdict(lambda: defaultdict(float))
    for record in map(json.loads, path.read_text().splitlines()):
        if "size" in record and "microseconds" in record:  # benchmarks.tuning writes others too.
            by_tile = times[record["case"], Size(*record["size"])]
            by_tile[Tile(*record["tile"])] += record["microseconds"]
    return times


def regrets(times: Times, costs: Costs, sharpness: float = 1e3) -> dict[str, float]:
    """For each case, the time with the predicted tiles over the time with the best ones."""
    totals: dict[str, Any] = defaultdict(lambda: np.zeros(2))
    for (case, size), by_tile in times.items():
        predicted = np.array([predict(size, tile, _TARGET, costs) for tile in by_tile])
        weights = (predicted.min() / predicted) ** sharpness
        measured = list(by_tile.values())
        totals[case] += np.average(measured, weights=weights), min(measured)
    return {case: chosen / best for case, (chosen, best) in totals.items()}


def fit(times: Times) -> Costs:
    """Only the ranking matters, so the search is on the regret, softened to give it a slope."""
    from scipy.optimize import minimize

    def loss(logarithms: Any) -> float:
        drift = np.sum((logarithms - np.log(FITTED)) ** 2)  # Holds still what makes no difference.
        regret = np.mean(list(regrets(times, Costs(*np.exp(logarithms)), 40).values()))
        return float(regret + 1e-3 * drift)

    found = minimize(loss, np.log(FITTED), method="Powell", options={"maxfev": 400, "xtol": 0.1})
    return Costs(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    add = parser.add_argument
    add("times", type=Path, metavar="FILE", help="the measurements, as JSON lines")
    add("--measure", type=Path, metavar="DIR", help="first add those of the models in DIR")
    add("--only", nargs="+", default=[], metavar="NAME", help="part of a name, such as float16")
    add("--fit", action="store_true", help="print better constants for tile_cost.py; needs SciPy")
    args = parser.parse_args()
    if args.measure:
        for model in select([model for model in MODELS if not model.fused], args.only):
            with args.times.open("a") as file:
                file.writelines(f"{json.dumps(x)}\n" for x in measure(args.measure, model))
    times = read_times(args.times)
    costs = fit(times) if args.fit else FITTED
    rows = [[case, f"{regret:.2f}"] for case, regret in regrets(times, costs).items()]
    print(f"{costs}\n\n{table(['Case', 'Predicted tiles over best tiles'], rows)}")


if __name__ == "__main__":
    main()
