"""Write the generated kernels of some models to a folder, to show that a refactoring changed none.

Run it before and after, and compare the two folders with `diff -r`.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from corpus.layout import MODEL, read_inputs
from corpus.synthetic import cut_down
from preheat.compiler import pipeline
from preheat.compiler.codegen.assemble import Draft, assemble
from preheat.compiler.frontend.onnx import NeedsHost, lower, read_model
from preheat.compiler.tuning.keys import tuning_key
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget

TARGETS = "avx512-amx", "avx2", "neon-dot", "sm_90", "sm_75", "gfx942"


def listing(draft: Draft) -> Iterator[str]:
    """Each step's launches and tuning key, and then the source of each distinct kernel.

    Stored tuning results are found by those keys, so a refactoring must keep them too.
    """
    plan = assemble(draft)
    numbers = {kernel: number for number, kernel in enumerate(plan.kernels)}
    for template, step in zip(draft.templates, plan.steps, strict=True):
        yield f"{step.kind} {tuning_key(template)} classes {step.limits} of {step.work}"
        for launch in step.launches:
            buffers = " ".join(f"{x.space.name}{x.number}" for x in launch.buffers)
            yield f"  kernel {numbers[launch.kernel]} x {launch.blocks}: {buffers} {launch.sizes}"
    for kernel, number in numbers.items():
        yield f"\nkernel {number}: {kernel.warps} warps, {kernel.stages} stages"
        yield kernel.source


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.kernel_sources", description=__doc__)
    add = parser.add_argument
    add("output", type=Path, help="a folder")
    add("cases", nargs="*", type=Path, metavar="CASE", help="by default, the cut-down models")
    add("--target", action="append", help=f"by default, {', '.join(TARGETS)}")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases or cut_down.write_all(Path(scratch)):
            try:
                lowered = lower(read_model(case / MODEL), read_inputs(case)[-1])
            except NeedsHost:
                print(f"Skipping {case.name}, which needs more than one plan.")
                continue
            for name in args.target or TARGETS:
                target = CPU_TARGETS.get(name) or GpuTarget.named(name)
                text = "\n".join(listing(pipeline.draft_for(lowered, target, CompileOptions())))
                (args.output / f"{case.name}.{name}.txt").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
