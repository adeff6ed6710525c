"""Time the kernels of Phi-3.5-mini's layers, and try each tuning candidate in place."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import preheat
from benchmarks.generation.steps import in_blocks, step_feeds
from benchmarks.harness.tables import show
from corpus.layout import MODEL, Array, Feeds
from corpus.random_phi import Phi
from preheat import dims
from preheat.compiler import pipeline
from preheat.compiler.codegen.assemble import Buffers, assemble, launch_of
from preheat.compiler.frontend.onnx import ParsedModel, lower
from preheat.compiler.schedule.schedule import Schedule
from preheat.compiler.tuning.keys import tuning_key
from preheat.engine import Backend, CpuBackend, GpuBackend
from preheat.errors import Fail
from preheat.genai.contract import paged_name
from preheat.genai.folder.config import Config, ModelConfig
from preheat.genai.graphs.decoder import read_decoder
from preheat.options import CompileOptions
from preheat.plan import Launch, Space
from preheat.runtime.benchmarker import Benchmarker
from preheat.runtime.work import BoundLaunch
from preheat.sources import ModelSource

CASES = {
    "decode": (1, 1, 1024),
    "batch": (16, 1, 128),
    "large-batch": (64, 1, 128),
    "prefill": (1, 1024, 0),
}
"""Each case's batch size, new tokens and past tokens."""
_REPLAYS = 7
_LIMIT = 2e-2


def feeds_for(phi: Phi, batch: int, new: int, past: int) -> Feeds:
    random, capacity = np.random.default_rng(0), past + new + 63
    shape = batch, phi.kv_heads, capacity, phi.head_size
    cache = random.standard_normal(shape, np.float32).astype(phi.dtype)
    names = (f"past_key_values.{n}.{part}" for n in range(phi.layers) for part in ("key", "value"))
    return {
        "input_ids": random.integers(0, phi.vocabulary, (batch, new)),
        "attention_mask": np.tile(np.arange(capacity) < past + new, (batch, 1)).astype(np.int64),
        **dict.fromkeys(names, cache),
    }


def for_generation(path: Path, feeds: Feeds) -> tuple[ParsedModel, Feeds]:
    """The decoder as `preheat.genai` edits it, which is given a step and a paged KV cache."""
    model_config = ModelConfig.of(Config(path.parent))
    io, size = model_config.io, model_config.batching.block_size
    ids, capacity = feeds[io.ids], feeds[io.mask].shape[1]
    step = step_feeds(ids, int(feeds[io.mask][0].sum()) - ids.shape[1], -(-capacity // size), size)
    caches = dict.fromkeys(map(paged_name, io.pasts), in_blocks(feeds[io.pasts[0]], size))
    return read_decoder(ModelSource(path), io, size), step | caches


class Trial:
    """A plan on a device with an in-place KV cache, in which any step's kernel can be swapped."""

    def __init__(
        self, backend: Backend, bench: Benchmarker, model: ParsedModel, feeds: Feeds
    ) -> None:
        self._backend, self._bench = backend, bench
        self.draft = pipeline.draft_for(lower(model, feeds), backend.target, backend.options)
        self._buffers = Buffers(self.draft.schedule)
        plan = assemble(self.draft, buffers=self._buffers)
        self.sizes = plan.signature.bind(feeds) or {}
        self.launches = [step.launch_for(self.sizes) for step in plan.steps]
        inputs = [bench.upload(feeds[tensor.name]) for tensor in plan.inputs]
        logits = plan.outputs[0]
        self._type = logits.dtype.numpy
        size = dims.evaluate(dims.product(logits.shape), self.sizes) * self._type.itemsize
        outputs = {0: bench.allocate(size)} | {new: inputs[old] for old, new in plan.in_place}
        self._read = bench.reader(outputs[0], size)
        self._addresses: dict[Space, Any] = {
            Space.INPUT: inputs,
            Space.OUTPUT: outputs,
            Space.WEIGHT: [],
            Space.SCRATCH: list(map(bench.allocate, plan.slot_bytes(self.sizes))),
            Space.ERROR_FLAG: [bench.allocate(16) for _ in plan.error_sites],
        }

    def alike(self) -> list[list[int]]:
        """Step numbers, in groups that differ only in their layer."""
        found = defaultdict(list)
        for number, template in enumerate(self.draft.templates):
            found[tuning_key(template)].append(number)
        return list(found.values())

    def with_choice(self, steps: Sequence[int], choice: object) -> dict[int, Launch]:
        templates = self.draft.templates
        return {n: launch_of(templates[n].emit(choice), self._buffers, str(choice)) for n in steps}

    def load(self, launches: Sequence[Launch]) -> set[object]:
        """Returns the kernels that could not be built."""
        kernels, failed = list(dict.fromkeys(x.kernel for x in launches)), set[object]()
        for kernel, code in pipeline.build_each(kernels, self._backend.target, self._backend.store):
            if isinstance(code, Fail):
                print(code)
                failed.add(kernel)
            else:
                self._bench.load(kernel, code)
        return failed

    def microseconds(self, launches: Sequence[Launch]) -> float:
        bound = list(map(self._bound, launches))
        timer = self._bench.device.timer(bound[0], bound)
        return statistics.median(timer() for _ in range(_REPLAYS)) * 1e6

    def logits(self, launches: Sequence[Launch]) -> Array:
        self._bench.device.run(list(map(self._bound, launches)))
        return self._read().view(self._type).astype(np.float32)

    def _bound(self, launch: Launch) -> BoundLaunch:
        weights = self._addresses[Space.WEIGHT]  # A candidate may want some packed its own way.
        weights += [self._bench.upload(pack()) for pack in self._buffers.weights[len(weights) :]]
        pointers = [self._addresses[x.space][x.number] for x in launch.buffers]
        formulas = launch.blocks, launch.cycles, *launch.sizes
        blocks, cycles, *sizes = (dims.evaluate(x, self.sizes) for x in formulas)
        return self._bench.launch(launch.kernel, blocks, pointers, sizes, cycles)


def error_of(got: Array, want: Array) -> float:
    return float(np.linalg.norm(got - want.ravel()) / np.linalg.norm(want))


def checked_error(trial: Trial, want: Array, case: str) -> float:
    if not (error := error_of(trial.logits(trial.launches), want)) < _LIMIT:
        raise SystemExit(f"{case}: its logits are {error:.1e} from the CPU's.")
    return error


def profile(trial: Trial, layers: int) -> None:
    rows = []
    for steps in trial.alike():
        launches = [trial.launches[n] for n in steps]
        trial.logits(trial.launches[: steps[0]])  # Lengths lie in memory that later steps reuse.
        each = trial.microseconds(launches) / len(steps)
        rows.append([launches[0].kernel.name, launches[0].summary, str(len(steps)), f"{each:.1f}"])
    show(["Kind", "Problem", "Steps", "µs each, back to back"], rows)
    print(f"\n{trial.microseconds(trial.launches) / layers:.1f} µs a layer", flush=True)


def sweep(trial: Trial, layers: int, want: Array) -> bool:
    """Returns whether every candidate was right.

    Kernels overlap, so a candidate is judged by the time of the whole. The best one stays.
    """
    options = {}
    for steps in (steps for steps in trial.alike() if 2 * len(steps) >= layers):
        choices = trial.draft.templates[steps[0]].shortlist(trial.sizes)
        options[steps[0]] = [trial.with_choice(steps, choice) for choice in choices]
    failed = trial.load([y for some in options.values() for x in some for y in x.values()])
    best, is_right = trial.launches, True
    for first, some in options.items():
        timed, notes = [], []
        for option in (x for x in some if failed.isdisjoint(y.kernel for y in x.values())):
            launches = [option.get(n, launch) for n, launch in enumerate(best)]
            if (error := error_of(trial.logits(launches), want)) < _LIMIT:
                timed.append(
                    (trial.microseconds(launches) / layers, option[first].summary, launches)
                )
            else:
                notes.append(f"WRONG by {error:.1e}: {option[first].summary}")
        is_right &= not notes
        timed.sort(key=lambda entry: entry[0])
        notes += (f"{taken:.1f} µs a layer with {choice}" for taken, choice, _ in timed[:6])
        print(f"\n{trial.launches[first].summary}", *notes, sep="\n  ", flush=True)
        best = timed[0][2] if timed else best
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--layers", type=int, default=8, help="enough that the weights do not fit in a cache")
    add("--block", type=int, default=128, help="how many weights share a scale; 0 for float16")
    add("--heads", type=int, default=32, help="fewer make every width smaller, for a dry run")
    add("--kv-heads", type=int, help="by default, as many")
    add("--head-size", type=int, default=Phi.head_size)
    add("--sweep", action="store_true", help="also try every candidate")
    add("--late", action="store_true", help="release no kernel before the one ahead has ended")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    backend = GpuBackend(0, CompileOptions()) if on_gpu else CpuBackend(0)
    dtype = np.float16 if on_gpu else np.float32
    widths = {"heads": args.heads, "kv_heads": args.kv_heads or args.heads}
    widths |= {"head_size": args.head_size, "inner": 256 * args.heads}
    phi = Phi(args.layers, vocabulary=256, block=args.block, dtype=dtype, **widths)
    is_right = True
    late = mock.patch.object(Schedule, "streams_weights", False)
    with tempfile.TemporaryDirectory() as folder, late if args.late else contextlib.nullcontext():
        path = phi.write(Path(folder)) / MODEL
        on_cpu = preheat.InferenceSession(path, providers=["CPUExecutionProvider"])
        for name in args.cases:
            feeds = feeds_for(phi, *CASES[name])
            want = on_cpu.run(["logits"], feeds)[0][:, -1].astype(np.float32)
            with Benchmarker(backend.device).scope() as bench:
                trial = Trial(backend, bench, *for_generation(path, feeds))
                trial.load(trial.launches)
                error = checked_error(trial, want, name)
                print(f"\n## {name}: {error:.1e} from the CPU's logits in relative L2\n")
                profile(trial, args.layers)
                if args.sweep:
                    is_right &= sweep(trial, args.layers, want)
    return int(not is_right)
