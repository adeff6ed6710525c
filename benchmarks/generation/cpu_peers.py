"""Generation on a CPU, beside onnxruntime-genai and llama.cpp."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import preheat.genai
from benchmarks.generation.loop import Loop, Workload, open_loop
from benchmarks.harness.interleaved import wait_until_quiet
from benchmarks.harness.tables import rounded, show
from benchmarks.server.harness import request
from benchmarks.server.llama_cpp import llama_server, random_phi, smollm2
from corpus.layout import Array
from corpus.random_phi import Phi
from corpus.reference import worst_error

_INT8_LIMIT = 0.1
"""Both sides round activations to int8 on the CPU, each in its own way."""


@dataclass(frozen=True)
class LlamaCpp:
    """`Loop`'s timers, by llama-server's own clock, which leaves HTTP out."""

    url: str

    def complete(self, prompt: Array, count: int) -> Any:
        body = {"prompt": prompt[0].tolist(), "n_predict": count, "temperature": 0}
        body |= {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        with request(self.url, "/completion", body) as reply:
            return json.load(reply)

    def prefill_ms(self, prompt: Array, room: int) -> float:
        return float(self.complete(prompt, 1)["timings"]["prompt_ms"])

    def token_ms(self, prompt: Array, steps: int) -> float:
        """The mean step. The first token comes with the prompt."""
        return float(self.complete(prompt, steps + 1)["timings"]["predicted_ms"]) / steps


def on_cpu(
    folder: Path, work: Workload, threads: int, llama_cpp: Path | None, phi: Phi | None
) -> bool:
    """With `phi`, the folder has that shape and random weights. llama.cpp's are drawn apart."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai

    ours, genai = (open_loop(x, folder, "cpu", threads) for x in (preheat.genai, onnxruntime_genai))
    if phi:
        text = np.random.default_rng(0).integers(1, phi.vocabulary, (1, work.long), np.int32)
    else:
        with np.load(folder / "inputs_0.npz") as feeds:
            text = np.resize(feeds["input_ids"], (1, work.long)).astype(np.int32)
    error = worst_error(*(x.logits(text[:, :20], text[:, 20:23]) for x in (ours, genai)))
    show(["Relative L2 of the logits"], [[f"{error:.1e}"]])

    sides: list[Loop | LlamaCpp] = [ours, genai]
    with contextlib.ExitStack() as servers:
        for flash in ("on", "off") if llama_cpp else ():
            assert llama_cpp
            options = "-fa", flash, *(("-t", str(threads)) if threads else ())
            model = random_phi(llama_cpp, phi) if phi else smollm2(llama_cpp)
            server = llama_server(llama_cpp, model, 1, work.long + work.steps + 2, *options)
            sides.append(peer := LlamaCpp(servers.enter_context(server)))
            if not phi and not _continues_alike(ours, peer):
                print("llama.cpp's greedy tokens DIFFER")
                return False
        peers = ["onnxruntime-genai", "llama.cpp"][: 1 + bool(llama_cpp)]
        titles = (title for x in peers for title in (f"{x}, ms", f"Ratio to {x}"))
        rows = (
            [f"{label} {length:,}", *_compare(sides, timer, text[:, :length], work)]
            for label, timer in (("A token after", "token_ms"), ("A prompt of", "prefill_ms"))
            for length in (work.short, work.long)
        )
        show(["Case", "preheat, ms", *titles], rows)
    return error < _INT8_LIMIT


def _continues_alike(ours: Loop, peer: LlamaCpp) -> bool:
    """Its weights are quantised apart from ours, so only an obvious text comes out the same."""
    prompt = preheat.genai.Tokenizer(ours.model).encode("One, two, three, four, five, six,")[None]
    generator = ours.start(prompt, 4)
    while not generator.is_done():
        generator.generate_next_token()
    return bool(generator.get_sequence(0)[-4:].tolist() == peer.complete(prompt, 4)["tokens"])


def _compare(sides: list[Loop | LlamaCpp], timer: str, prompt: Array, work: Workload) -> list[str]:
    """Interleaved, so that a slow spell of the machine falls on all. llama.cpp's best counts."""

    def time_ms(side: Loop | LlamaCpp) -> float:
        wait_until_quiet(0.05)
        return float(getattr(side, timer)(prompt, work.steps))

    rounds = [list(map(time_ms, sides)) for _ in range(work.repeats)]
    ours, genai, *llama = np.median(rounds, axis=0)
    peers = [genai, min(llama)] if llama else [genai]
    return [rounded(ours), *(cell for x in peers for cell in (rounded(x), f"{x / ours:.2f}"))]
