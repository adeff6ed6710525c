"""Time a step of decoding on a GPU, as a share of the time that reading its bytes would take."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import preheat
from benchmarks.generation.kernels import Trial, checked_error, feeds_for, for_generation
from benchmarks.harness.floors import measure_ceilings
from benchmarks.harness.tables import rounded, show
from corpus.layout import MODEL, Feeds
from corpus.random_phi import Phi
from preheat.engine import GpuBackend
from preheat.options import CompileOptions
from preheat.runtime.benchmarker import Benchmarker

MODELS = {
    "mini": Phi(),
    "moe": Phi(layers=4, kv_heads=8, head_size=128, inner=6400, vocabulary=4008, experts=16),
}
"""Phi-3.5-mini, and an eighth of Phi-3.5-MoE's layers and of its vocabulary."""
CASES = {
    "mini": ["1x1024", "1x3900", "4x1024", "16x128", "16x1024", "32x128", "32x1024"],
    "moe": ["1x1024"],
}


def bytes_read(phi: Phi, rows: int, context: int) -> float:
    """The weights and the keys and values. Of a mixture, only one token's two experts count.

    `Phi` leaves the output head in float16, as the published model does.
    """
    itemsize, cached = np.dtype(phi.dtype).itemsize, 2 * phi.kv_heads * phi.head_size
    mlp = 3 * phi.inner * (2 if phi.experts else 1)
    each = 0.5 + itemsize / phi.block if phi.block else itemsize
    layer = phi.hidden * (2 * phi.hidden + cached + mlp) * each + rows * context * cached * itemsize
    return phi.layers * layer + phi.hidden * phi.vocabulary * itemsize


def _repeated(feeds: Feeds, rows: int) -> Feeds:
    """Every row gets its own copy of the cache on the device, and has the same logits."""
    return {name: np.broadcast_to(x, (rows, *x.shape[1:])) for name, x in feeds.items()}


def _rows(
    path: Path, phi: Phi, cases: list[tuple[int, ...]], bandwidth: float
) -> Iterator[list[str]]:
    backend, shares = GpuBackend(0, CompileOptions()), []
    on_cpu = preheat.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows, context in cases:
        case, feeds = f"{rows}x{context}", feeds_for(phi, 1, 1, context)
        want = on_cpu.run(["logits"], feeds)[0].astype(np.float32).repeat(rows, 0)
        with Benchmarker(backend.device).scope() as bench:
            trial = Trial(backend, bench, *for_generation(path, _repeated(feeds, rows)))
            trial.load(trial.launches)
            error = checked_error(trial, want, case)
            seconds = trial.microseconds(trial.launches) / 1e6
        shares.append(bytes_read(phi, rows, context) / bandwidth / seconds)
        yield [case, rounded(seconds * 1e3), f"{shares[-1]:.0%}", f"{error:.1e}"]
    yield ["Geometric mean", "", f"{statistics.geometric_mean(shares):.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="ROWSxCONTEXT", help="by default, those of the model")
    add("--model", choices=MODELS, default="mini")
    add("--layers", type=int)
    add("--block", type=int, default=128, help="how many weights share a scale; 0 for float16")
    add("--bandwidth", type=float, help="in TB/s; by default PyTorch's copy measures it")
    add("--folder", type=Path, help="where the model is kept from one run to the next")
    args = parser.parse_args()
    phi = MODELS[args.model]
    phi = replace(phi, layers=args.layers or phi.layers, block=args.block)
    bandwidth = (args.bandwidth or 0) * 1e12 or measure_ceilings("cuda").memory_bytes
    with tempfile.TemporaryDirectory() as scratch:
        path = phi.write_once(args.folder or Path(scratch)) / MODEL
        cases = [tuple(map(int, case.split("x"))) for case in args.cases or CASES[args.model]]
        show(
            ["Rows x context", "A step, ms", "Share of bandwidth", "Relative L2"],
            _rows(path, phi, cases, bandwidth),
        )
