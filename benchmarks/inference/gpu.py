"""Time preheat beside ONNX Runtime on the GPU, from host arrays to host arrays."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.harness.floors import Demand, Floor, measure_ceilings
from benchmarks.harness.measure import Measurement, measure, store_expected
from benchmarks.harness.processes import TIMEOUT, Failure, in_parallel, isolated
from benchmarks.harness.sides import PROVIDERS, SIDES
from benchmarks.inference.gpu_report import report
from corpus.layout import MODEL
from corpus.synthetic.models import TIMED, Model, select
from corpus.synthetic.networks import NETWORKS, Shape

_TITLES = {"resnet50": "ResNet-50", "bert": "BERT-base"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="filled by tools.export_models")
    add("--only", nargs="+", default=[], metavar="NAME", help="part of a name, such as float16")
    add("--sides", nargs="+", default=list(SIDES), choices=SIDES)
    add("--seconds", type=float, default=0.4, help="how long each case is timed")
    add("--timeout", type=float, default=TIMEOUT, help="seconds allowed to one side on one model")
    add("--no-floors", action="store_true", help="saves a few seconds, and needs no PyTorch")
    add("--device", default="cuda", choices=PROVIDERS, help="cpu is a dry run")
    return parser.parse_args()


def case_name(model: Model, shape: Shape) -> str:
    size = "x".join(map(str, shape)) if len(shape) > 1 else f"batch {shape[0]}"
    return f"{_TITLES[model.network]} {model.dtype}, {size}"


def count_cases(folder: Path, model: Model) -> dict[str, Demand]:
    # Each side's process imports this file, and must not find the compiler already loaded.
    from benchmarks.harness.counting import count
    from preheat.compiler.frontend.onnx import read_model

    read, shapes = read_model(folder / model.name / MODEL), NETWORKS[model.network].timed
    return {case_name(model, shape): count(read, model.feeds(shape)) for shape in shapes}


def find_floors(
    folder: Path, models: Sequence[Model], device: str, timeout: float
) -> dict[str, Floor]:
    ceilings = measure_ceilings(device)
    floors: dict[str, Floor] = {}
    for counted in in_parallel([partial(count_cases, folder, x) for x in models], timeout):
        if isinstance(counted, Failure):
            sys.exit(f"A model was not counted: {counted.reason}")
        floors |= {case: Floor.of(demand, ceilings) for case, demand in counted.items()}
    return floors


def main() -> int:
    args = parse_arguments()
    models = select(TIMED, args.only)
    networks = dict.fromkeys(model.network for model in models)
    references = [partial(store_expected, args.folder, network) for network in networks]
    for failure in filter(None, in_parallel(references, args.timeout)):
        print(f"No reference results: {failure.reason}", file=sys.stderr)
    floors = {} if args.no_floors else find_floors(args.folder, models, args.device, args.timeout)

    rows: dict[str, dict[str, Measurement | Failure]] = defaultdict(dict)
    for model in models:
        shapes = NETWORKS[model.network].timed
        for side in args.sides:
            work = partial(measure, args.folder, model, side, args.device, args.seconds)
            outcome = isolated(work, args.timeout)
            results = [outcome] * len(shapes) if isinstance(outcome, Failure) else outcome
            for shape, result in zip(shapes, results, strict=True):
                case = case_name(model, shape)
                rows[case][side] = result
                brief = result.reason if isinstance(result, Failure) else f"{result.median_ms:.3f}"
                print(f"{case}, {side}: {brief}", file=sys.stderr, flush=True)
    report(rows, args.sides, floors)
    return int(any(isinstance(result, Failure) for row in rows.values() for result in row.values()))
