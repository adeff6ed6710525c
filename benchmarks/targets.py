"""Build models for every GPU target, with no GPU, and check that each kernel fits its target."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import cut_down
from benchmarks.processes import Failure, attempt
from corpus.layout import MODEL, read_inputs
from preheat.compiler import pipeline
from preheat.compiler.codegen.triton import builder, worker
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.options import CompileOptions
from preheat.plan import GpuTarget, Kernel, Plan
from preheat.plan.gpus import ARCHITECTURES


def sample(plans: Sequence[Plan], turn: int, half: int) -> list[Kernel]:
    """The largest kernel of each kind and type that multiplies, since only those come near a limit.

    The others are dealt out among the targets, and `turn` says whose share to add. Each
    `half` takes every second kernel of the lot.
    """
    largest = dict.fromkeys(step.launches[-1].kernel for plan in plans for step in plan.steps)
    products = sorted(
        (x for x in largest if "tl.dot(" in x.source), key=lambda x: (x.warps, x.stages)
    )
    kinds = {(x.name == "attention", _buffer_types(x)): x for x in products}
    others = [x for x in largest if x not in products]
    return [*kinds.values(), *others[turn :: len(ARCHITECTURES)]][(turn + half) % 2 :: 2]


def _buffer_types(kernel: Kernel) -> frozenset[str]:
    return frozenset(kind for kind in kernel.parameters if kind.startswith("*"))


def check(kernels: Sequence[Kernel], target: GpuTarget, folder: Path) -> bool:
    """Builds in this process, so that all targets share one start of Triton."""
    most, faults = 0, []
    for kernel in kernels:
        built = attempt(partial(worker.compile_kernel, builder.request_for(kernel, target), folder))
        if isinstance(built, Failure):
            faults.append(f"{kernel.name} does not build: {built.reason}")
            continue
        most = max(most, built["shared_bytes"])
        if built["shared_bytes"] > target.shared_bytes:
            faults.append(f"{kernel.name} needs {built['shared_bytes']} bytes")
    summary = f"{len(kernels)} kernels, at most {most} of {target.shared_bytes} bytes shared"
    print(f"{target}: {summary}", *faults, sep="\n  ", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=Path, metavar="FOLDER", help="by default, the cut-down models")
    add("--target", action="append", choices=ARCHITECTURES, help="by default, all")
    add(
        "--quick", type=int, choices=(0, 1), help="that half of a sample, with ptxas not optimising"
    )
    args = parser.parse_args()
    is_quick = args.quick is not None

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TRITON_CACHE_DIR=scratch, TRITON_DISABLE_LINE_INFO="1")
        os.environ["DISABLE_PTXAS_OPT"] = str(int(is_quick))
        import triton

        print(f"Triton {triton.__version__}")
        cases = args.cases or cut_down.write_all(Path(scratch))
        models = [lower(read_model(case / MODEL), read_inputs(case)[-1]) for case in cases]
        passed = True
        for turn, target in enumerate(map(GpuTarget.named, args.target or ARCHITECTURES)):
            plans = [pipeline.plan_for_cuda(model, target, CompileOptions()) for model in models]
            every = list(dict.fromkeys(kernel for plan in plans for kernel in plan.kernels))
            kernels = sample(plans, turn, args.quick) if is_quick else every
            passed &= check(kernels, target, Path(scratch))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
