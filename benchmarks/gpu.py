"""Time preheat beside ONNX Runtime, from host arrays to host arrays."""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.measure import Measurement, describe_device, measure, store_expected
from benchmarks.models import TIMED, select
from benchmarks.networks import NETWORKS
from benchmarks.processes import Failure, in_parallel, isolated
from benchmarks.report import render
from benchmarks.sides import PROVIDERS, SIDES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="filled by benchmarks.models")
    add("--json", type=Path, metavar="FILE", help="also keep the results here, as they arrive")
    add("--only", nargs="+", default=[], metavar="NAME", help="part of a name, such as float16")
    add("--sides", nargs="+", default=list(SIDES), choices=SIDES)
    add("--seconds", type=float, default=0.4, help="how long each case is timed")
    add("--timeout", type=float, default=120, help="seconds allowed to one side on one model")
    add("--device", default="cuda", choices=PROVIDERS, help="cpu rehearses the benchmark")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    models = select(TIMED, args.only)
    device = describe_device(args.device)
    networks = dict.fromkeys(model.network for model in models)
    references = [partial(store_expected, args.folder, network) for network in networks]
    for failure in filter(None, in_parallel(references, args.timeout)):
        print(f"No reference results: {failure.reason}", file=sys.stderr)

    rows: dict[str, dict[str, Measurement | Failure]] = defaultdict(dict)
    for model in models:
        shapes = NETWORKS[model.network].timed
        for side in args.sides:
            work = partial(measure, args.folder, model, side, args.device, args.seconds)
            outcome = isolated(work, args.timeout)
            results = [outcome] * len(shapes) if isinstance(outcome, Failure) else outcome
            for shape, result in zip(shapes, results, strict=True):
                case = f"{model.name} {'x'.join(map(str, shape))}"
                rows[case][side] = result
                brief = result.reason if isinstance(result, Failure) else f"{result.median_ms:.3f}"
                print(f"{case}, {side}: {brief}", file=sys.stderr, flush=True)
            if args.json:
                record = {"device": device, "cases": rows}
                args.json.write_text(json.dumps(record, indent=2, default=asdict))

    print(f"{device}\n\n{render(rows, args.sides)}")
    return int(any(isinstance(result, Failure) for row in rows.values() for result in row.values()))


if __name__ == "__main__":
    sys.exit(main())
