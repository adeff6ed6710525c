"""Run older cards' kernels on this GPU, and check them against ONNX Runtime on the CPU."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from benchmarks.harness.processes import CORES, Failure, isolated
from benchmarks.harness.sides import PROVIDERS
from corpus.layout import MODEL, Array, read_inputs
from corpus.reference import reference_session, worst_error
from corpus.synthetic import cut_down

_TARGETS = "sm_60", "sm_75", "sm_86"
_COMPILERS_EACH = 3
"""Many sessions compile at once, and each would take every core."""
_FULL_PRECISION, _ROUNDED = 1e-4, 1e-2
"""The relative L2 error allowed in float32, and with TF32 or float16."""


def reference(case: Path) -> tuple[dict[str, int], list[Array]]:
    """The length of each named axis in the case's last call, and the outputs."""
    feeds, session = read_inputs(case)[-1], reference_session(case / MODEL, threads=1)
    axes = (zip(x.shape, feeds[x.name].shape, strict=True) for x in session.get_inputs())
    lengths = {name: length for some in axes for name, length in some if isinstance(name, str)}
    if case.name.startswith("scatter-add"):  # ONNX Runtime has none for float16.
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(str(case / MODEL))
    return lengths, session.run(None, feeds)


def run(case: Path, target: str, device: str, lengths: dict[str, int]) -> list[list[Array]]:
    os.environ["PREHEAT_TARGET"] = target
    import preheat

    preheat.machine.logical_cores = lambda root=Path(): _COMPILERS_EACH
    # Fixed sizes need one kernel a step, where free ones need up to three.
    options = preheat.SessionOptions()
    for name, length in lengths.items():
        options.add_free_dimension_override_by_name(name, length)
    session = preheat.InferenceSession(case / MODEL, options, providers=[PROVIDERS[device]])
    feeds = read_inputs(case)[-1]
    return [session.run(None, feeds) for _ in range(3)]  # Launched, captured and replayed.


def limit_for(case: Path, target: str) -> float:
    from preheat.dtypes import DType
    from preheat.plan import GpuTarget

    has_tf32 = GpuTarget.named(target).has_tensor_cores(DType.FLOAT32)
    return _FULL_PRECISION if "float32" in case.name and not has_tf32 else _ROUNDED


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.older_cards", description=__doc__)
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        type=Path,
        metavar="FOLDER",
        help="in place of the cut-down ResNet and BERT",
    )
    add("--target", action="append", help=f"by default {', '.join(_TARGETS)}")
    add("--seconds", type=float, default=600, help="allowed to the whole check")
    add("--device", default="cuda", choices=PROVIDERS, help="cpu is a dry run")
    args = parser.parse_args()
    start = time.monotonic()

    def left() -> float:
        return max(0.0, float(start + args.seconds - time.monotonic()))

    def check(case: Path, target: str) -> str:
        if isinstance(known := references[case].result(), Failure):
            return f"{case.name} has no reference: {known.reason}"
        results = isolated(partial(run, case, target, args.device, known[0]), left())
        if isinstance(results, Failure):
            return f"{case.name} {target}: {results.reason}"
        error, limit = max(worst_error(x, known[1]) for x in results), limit_for(case, target)
        verdict = "ok" if error < limit else "over the limit"
        return f"{case.name} {target}: error {error:.1e} of {limit:.0e}, {verdict}"

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(CORES) as pool:
        replaced = ("resnet", "bert") if args.cases else ()
        own = [x for x in cut_down.write_all(Path(scratch)) if not x.name.startswith(replaced)]
        cases = [*args.cases, *own]
        references = {x: pool.submit(isolated, partial(reference, x), left()) for x in cases}
        checks = [pool.submit(check, x, name) for x in cases for name in args.target or _TARGETS]
        for done in as_completed(checks):
            print(f"{time.monotonic() - start:3.0f} s  {done.result()}", flush=True)
    passed = sum(done.result().endswith(", ok") for done in checks)
    print(f"{passed} of {len(checks)} are right.")
    return int(passed < len(checks))


if __name__ == "__main__":
    sys.exit(main())
