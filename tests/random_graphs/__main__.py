"""Runs a range of seeds on a device, and prints each graph that fails, cut down."""

import argparse
import math
import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.random_graphs.compare import ORACLE, PEER
from tests.random_graphs.generate import FAMILIES, SCALES, generate
from tests.random_graphs.shrink import shrink
from tests.random_graphs.worker import DEVICES, Worker


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.random_graphs", description=__doc__)
    parser.add_argument("seeds", type=seed_range, nargs="+", help="such as 17, or 0:20000")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="of each CPU session")
    parser.add_argument("--scale", choices=SCALES, help="by default each seed draws one")
    parser.add_argument("--family", choices=FAMILIES, help="by default each seed draws one")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no graph after this")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--save", type=Path, help="a folder for the cases that fail")
    return parser.parse_args()


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def report(seed, fault, worker, options):
    kind = fault.partition("\n")[0]
    print(f"Seed {seed} {fault}", flush=True)
    case = generate(seed, options.scale, options.family)
    if not options.no_shrink:
        case = shrink(case, lambda x: worker.check(x).fault.partition("\n")[0] == kind)
        print(f"Seed {seed}, cut down:\n{case}\n", flush=True)
    if options.save:
        case.save(options.save / str(seed))


def main():
    options, start = parse_arguments(), time.monotonic()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    pending, verdicts = iter([seed for seeds in options.seeds for seed in seeds]), {}

    def serve(_):
        with closing(Worker(options.device, options.threads)) as worker:
            while time.monotonic() - start < options.seconds:
                if (seed := next(pending, None)) is None:
                    return
                verdicts[seed] = verdict = worker.check_seed(seed, options.scale, options.family)
                if verdict.fault:
                    report(seed, verdict.fault, worker, options)
                if len(verdicts) % 20 == 0:
                    print(f"{len(verdicts)} graphs so far", file=sys.stderr)

    with ThreadPoolExecutor(options.processes) as threads:
        list(threads.map(serve, range(options.processes)))
    failed = sorted(seed for seed, verdict in verdicts.items() if verdict.fault)
    agreed = Counter(judge for x in verdicts.values() for judge in x.judges)
    unjudged = sum(not (x.fault or x.judges) for x in verdicts.values())
    print(
        f"{len(verdicts)} graphs on {options.device}, up to seed {max(verdicts, default=None)}, "
        f"in {time.monotonic() - start:.0f} s. {agreed[ORACLE]} match {ORACLE} and {agreed[PEER]} "
        f"match {PEER}. Neither could run {unjudged}. {len(failed)} failed: {failed}"
    )
    return bool(failed) if agreed or failed else "No graph was judged."


if __name__ == "__main__":
    raise SystemExit(main())
