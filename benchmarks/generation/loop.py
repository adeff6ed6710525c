"""The generation loop that users write, with timers."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpus.layout import Array
from corpus.reference import worst_error


@dataclass(frozen=True)
class Workload:
    long: int = 1024
    short: int = 128
    steps: int = 100
    repeats: int = 7


@dataclass(frozen=True)
class Loop:
    """The code that users write, for either library."""

    og: Any
    model: Any

    def start(self, prompts: Array, room: int) -> Any:
        params, most = self.og.GeneratorParams(self.model), prompts.shape[1] + room
        params.set_search_options(batch_size=len(prompts), max_length=most, do_sample=False)
        generator = self.og.Generator(self.model, params)
        generator.append_tokens(prompts)
        return generator

    def prefill_ms(self, prompts: Array, room: int) -> float:
        """Time to first token, from creating the generator."""
        began = time.perf_counter()
        generator = self.start(prompts, room)
        generator.generate_next_token()
        generator.get_next_tokens()
        return (time.perf_counter() - began) * 1e3

    def token_ms(self, prompts: Array, steps: int) -> float:
        """The mean step, which is all that llama-server's clock gives of its own."""
        return float(self.steps_ms(prompts, steps).mean())

    def median_step_ms(self, prompts: Array, steps: int) -> float:
        return float(np.median(self.steps_ms(prompts, steps)))

    def steps_ms(self, prompts: Array, steps: int) -> Array:
        generator, stamps = self.start(prompts, steps + 1), []
        while not generator.is_done():
            generator.generate_next_token()
            generator.get_next_tokens()[0]
            stamps.append(time.perf_counter())
        return np.diff(stamps) * 1e3

    def logits(self, prompt: Array, then: Array) -> list[Array]:
        """The logits after the prompt, and after each further token."""
        generator = self.start(prompt, then.size + 1)
        found = [np.array(generator.get_logits()[:, 0])]
        for token in np.hsplit(then, then.size):
            generator.append_tokens(token)
            found.append(np.array(generator.get_logits()[:, 0]))
        return found

    def error_in_batch(self, prompts: Array) -> float:
        """The error of the last row's logits after one step, against that row run alone."""
        together = self.start(prompts, 2)
        together.generate_next_token()
        alone = self.start(together.get_sequence(len(prompts) - 1)[None], 1)
        return worst_error([together.get_logits()[-1]], [alone.get_logits()[0]])


def open_loop(og: Any, folder: Path, device: str, threads: int = 0) -> Loop:
    """A loop whose EOS token is hardly ever chosen, so that all runs are equally long."""
    config = og.Config(str(folder))
    config.overlay('{"model": {"eos_token_id": 0, "pad_token_id": 0}}')
    config.clear_providers()
    if device == "cuda":
        config.append_provider(device)
    if threads:
        options = f'{{"session_options": {{"intra_op_num_threads": {threads}}}}}'
        config.overlay(f'{{"model": {{"decoder": {options}}}}}')
    return Loop(og, og.Model(config))
