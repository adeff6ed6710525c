"""Export the models of the GPU benchmarks, each to a folder with its inputs."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness.processes import Failure, in_parallel
from corpus.layout import write_case
from corpus.synthetic.models import MODELS, select


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.export_models", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help="part of a name, such as bert")
    args = parser.parse_args()
    missing = [m for m in select(MODELS, args.names) if not (args.folder / m.name).exists()]
    jobs = [partial(write_case, args.folder / model.name, model.write) for model in missing]
    failed = False
    for model, failure in zip(missing, in_parallel(jobs, timeout=900), strict=True):
        print(f"{model.name}: {failure.reason if failure else 'written'}", flush=True)
        failed |= isinstance(failure, Failure)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
