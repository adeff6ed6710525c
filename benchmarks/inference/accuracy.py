"""Check preheat on the GPU, with and without TF32, against ONNX Runtime on the CPU."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness.processes import TIMEOUT, Failure, in_parallel
from benchmarks.harness.sides import PROVIDERS, open_onnxruntime
from benchmarks.harness.tables import show
from corpus.layout import MODEL, read_inputs
from corpus.reference import reference_outputs, worst_error

LIMITS = {True: 1e-2, False: 1e-4}
"""The relative L2 error allowed with TF32 and without."""


def check(folder: Path, use_tf32: bool, device: str) -> float | Failure:
    import preheat

    inputs = read_inputs(folder)
    options = {"use_tf32": use_tf32}
    session = preheat.InferenceSession(folder / MODEL, providers=[(PROVIDERS[device], options)])
    error = max(
        worst_error(session.run(None, feeds), expected)
        for feeds, expected in zip(inputs, reference_outputs(folder / MODEL, inputs), strict=True)
        for _ in range(3)  # A shape is launched directly at first, then captured and replayed.
    )
    return error if error < LIMITS[use_tf32] else Failure(f"{error:.1e} is over the limit")


def check_peer(folder: Path, use_tf32: bool, device: str) -> float:
    """ONNX Runtime's own error on the device, which shows how sensitive the model is."""
    inputs = read_inputs(folder)
    session = open_onnxruntime(folder / MODEL, device, {"use_tf32": str(int(use_tf32))})
    outputs = [session.run(None, feeds) for feeds in inputs]
    return max(map(worst_error, outputs, reference_outputs(folder / MODEL, inputs)))


def find_cases(folder: Path) -> list[Path]:
    """The folder itself, or the float32 models that `tools.export_models` wrote into it."""
    cases = [folder] if (folder / MODEL).exists() else sorted(folder.glob("*-float32"))
    if not cases:
        sys.exit(f"{folder} holds neither {MODEL} nor exported float32 models.")
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER")
    add("--timeout", type=float, default=TIMEOUT, help="seconds allowed to one check")
    add("--device", default="cuda", choices=PROVIDERS, help="cpu is a dry run")
    args = parser.parse_args()

    cases = [case for root in args.folders for case in find_cases(root)]
    runs = [(case, use_tf32) for case in cases for use_tf32 in LIMITS]
    results = in_parallel([partial(check, *run, args.device) for run in runs], args.timeout)
    peers = in_parallel([partial(check_peer, *run, args.device) for run in runs], args.timeout)
    rows, has_failed = {case: [case.name] for case in cases}, False
    for (case, _), error, peer in zip(runs, results, peers, strict=True):
        has_failed |= isinstance(error, Failure)
        rows[case] += (x.cell if isinstance(x, Failure) else f"{x:.1e}" for x in (error, peer))
    header = ["Model", "With TF32", "ORT with TF32", "Without TF32", "ORT without TF32"]
    show(header, rows.values())
    return int(has_failed)
