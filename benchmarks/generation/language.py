"""Time generation: Phi-3.5 beside ONNX Runtime on a GPU, or a decoder beside its CPU peers."""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import preheat.genai
from benchmarks.generation.bound_decoder import BoundDecoder
from benchmarks.generation.cpu_peers import on_cpu
from benchmarks.generation.loop import Loop, Workload, open_loop
from benchmarks.harness.counting import count_passes
from benchmarks.harness.floors import Ceilings, Demand, Floor, measure_ceilings, show_floors
from benchmarks.harness.memory import DeviceMemory
from benchmarks.harness.processes import Failure, attempt
from benchmarks.harness.tables import show
from corpus.layout import MODEL, Array
from corpus.random_phi import Phi
from corpus.reference import worst_error

_FLOAT16_LIMIT = 2e-2
_BATCH = 16
_PHI_FOR_CPUS = Phi(block=32, dtype=np.float32, accuracy_level=4, builder_defaults=True)
"""It has as many bits for each weight as Q4_0."""


def on_gpu(folder: Path, phi: Phi, work: Workload, peer_device: str, ceilings: Ceilings) -> bool:
    weights = (phi.write_once(folder) / f"{MODEL}.data").stat().st_size
    tokens = np.random.default_rng(0).integers(1, phi.vocabulary, (_BATCH, work.long + 3), np.int32)
    prompt, then = tokens[:1, : work.long], tokens[:1, work.long :]
    capacity = work.long + work.steps + 1

    memory = DeviceMemory() if peer_device == "cuda" else None
    ours = open_loop(preheat.genai, folder, "cuda")
    got = ours.logits(prompt, then)
    ours.steps_ms(prompt, work.steps)
    used = memory.used_bytes() / 2**20 if memory else 0
    spare = used - (weights + capacity * phi.token_bytes) / 2**20
    show(["Device MiB", "Beyond weights and KV cache"], [[f"{used:.0f}", f"{spare:.0f}"]])

    peer = attempt(
        lambda: _peer(BoundDecoder(folder / MODEL, phi, capacity, peer_device), prompt, then, work)
    )
    if isinstance(peer, Failure):  # The run then fails, but still shows one side.
        error = their_token = their_prompt = math.nan
    else:
        wanted, their_token, their_prompt = peer
        error = worst_error(got, wanted)
    token_ms = ours.median_step_ms(prompt, work.steps)
    prompt_ms = _median(lambda: ours.prefill_ms(prompt, work.steps + 1), work.repeats)
    # The median token has half of the steps behind it.
    token, whole = count_passes(
        folder, capacity, [(work.long + work.steps // 2, 1), (0, work.long)]
    )
    cases = [
        (f"Phi-3.5, a token after {work.long:,}", token_ms, their_token, token),
        (f"Phi-3.5, a prompt of {work.long:,}", prompt_ms, their_prompt, whole),
    ]
    report(cases, error, ceilings)
    return _batches(ours, tokens[:, : work.short], work.steps) and error < _FLOAT16_LIMIT


def report(cases: list[tuple[str, float, float, Demand]], error: float, ceilings: Ceilings) -> None:
    """Each case has its name, preheat's ms, ONNX Runtime's and its demand."""
    rows = (
        [case, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}", f"{error:.1e}"]
        for case, ours, theirs, _ in cases
    )
    show(["Case", "preheat, ms", "ORT best, ms", "Ratio to best", "Relative L2"], rows)
    show_floors((case, Floor.of(demand, ceilings), ours) for case, ours, _, demand in cases)


def _batches(ours: Loop, prompts: Array, steps: int) -> bool:
    """A step of many rows against a step of one. Each row must get its own logits."""
    one, error = ours.median_step_ms(prompts[:1], steps), ours.error_in_batch(prompts)
    many = ours.median_step_ms(prompts, steps)
    header = ["A step of one row, ms", f"Of {len(prompts)}, ms", "Gain in tokens a second"]
    figures = [f"{one:.3f}", f"{many:.3f}", f"{len(prompts) * one / many:.1f}", f"{error:.1e}"]
    show([*header, "Relative L2 against a row alone"], [figures])
    return error < _FLOAT16_LIMIT


def _peer(
    peer: BoundDecoder, prompt: Array, then: Array, work: Workload
) -> tuple[list[Array], float, float]:
    """Its logits, as `Loop.logits` gives them, and the times of a token and of the prompt."""
    calls = [peer.call(prompt, work.long)]
    calls += (peer.call(x, n) for n, x in enumerate(np.hsplit(then, then.size), work.long + 1))
    logits = [call.logits() for call in calls]
    return logits, _median(calls[-1].time_ms, work.steps), _median(calls[0].time_ms, work.repeats)


def _median(timer: Callable[[], float], repeats: int) -> float:
    """The median time, after two runs that capture CUDA graphs."""
    return statistics.median([timer() for _ in range(repeats + 2)][2:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", choices=["cuda", "cpu"])
    add("--folder", type=Path, help="where Phi-3.5 is written, once, or else a case of the corpus")
    add("--phi", action="store_true", help="CPU: Phi-3.5 in place of SmolLM2")
    add("--layers", type=int, default=Phi.layers, help="of Phi-3.5")
    add("--threads", type=int, default=0, help="on the CPU, for all sides")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="CPU: its source, built in FOLDER/build")
    add("--steps", type=int, default=Workload.steps, help="tokens in each timing")
    add("--repeats", type=int, default=Workload.repeats)
    args = parser.parse_args()
    work = Workload(steps=args.steps, repeats=args.repeats)
    if args.device == "cpu" and not args.phi:
        from corpus.cases import fetch

        if args.llama_cpp and args.folder:
            parser.error("--llama-cpp runs only SmolLM2 and Phi-3.5.")
        folder = args.folder or fetch("smollm2-int4")
        return int(not on_cpu(folder, work, args.threads, args.llama_cpp, None))
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if args.device == "cpu":
            phi = replace(_PHI_FOR_CPUS, layers=args.layers)
            return int(not on_cpu(phi.write_once(folder), work, args.threads, args.llama_cpp, phi))
        ceilings = measure_ceilings("cuda")
        return int(not on_gpu(folder, Phi(layers=args.layers), work, "cuda", ceilings))
