"""Time the generation engine under load: Phi-3.5 on a GPU, or SmolLM2 on the CPU."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import preheat.genai as og
from benchmarks.harness.floors import measure_ceilings
from benchmarks.harness.tables import rounded, show
from corpus.layout import MODEL, Array
from corpus.random_phi import Phi

_FLOAT16_LIMIT, _INT8_LIMIT = 0.1, 0.5
"""On a log-probability. The CPU's folder rounds its activations to int8."""
_LIKELIEST = 8
_ERROR = "Error in a log-probability"
_PASSAGE = (
    "The lighthouse at the end of the harbour wall was built in 1874, after a winter in which four "
    "ships were lost on the sandbank. Its first keeper stayed for thirty years, and wrote down the "
    "weather twice a day in books that the town's library still holds. The lamp burned oil until "
    "1931. Since 1988 nobody has lived there, but the light still turns every twelve seconds."
)


@dataclass(frozen=True)
class Workload:
    decoding: Sequence[tuple[int, int]] = (
        *((1, 1024), (1, 3900), (4, 1024), (16, 128)),
        *((16, 1024), (32, 128), (32, 1024)),
    )
    """Each case's requests, and the length of their prompts."""
    requests: int = 64
    tokens: int = 1000
    """In each prompt, and in each answer."""
    steps: int = 80
    repeats: int = 5


def open_model(folder: Path, device: str, threads: int = 0) -> og.Model:
    """With no prefix cache, which would spare a repeated prompt its prefill."""
    config = og.Config(folder)
    config.clear_providers()
    config.append_provider(device)
    session = {"decoder": {"session_options": {"intra_op_num_threads": threads}}}
    batching = {"dynamic_batching": {"prefix_caching": False}}
    config.overlay(json.dumps({"model": session, "engine": batching}))
    return og.Model(config)


def run(
    engine: og.Engine, prompts: Sequence[Array], count: int, gap: int = 0, *, checked: bool = False
) -> Iterator[list[og.EngineEvent]]:
    """Each step's events, for greedy answers of `count` tokens. Requests come `gap` steps apart."""
    buffer, waiting = engine.create_event_buffer(len(prompts)), list(prompts)
    for step in itertools.count():
        while waiting and step >= gap * (len(prompts) - len(waiting)):
            options = og.TurnOptions(request := engine.create_request())
            options.set_do_sample(False)
            options.set_ignore_eos(True)
            options.set_max_generated_tokens(count)
            if checked:
                options.set_logprobs(_LIKELIEST)
            request.begin_turn(waiting.pop(0), options)
        if not (waiting or engine.has_pending_requests()):
            return
        yield list(engine.run(buffer))


def error_in_company(engine: og.Engine, prompts: Sequence[Array]) -> float:
    """How far the first request's third log-probability moves when it has company."""
    events = [x for step in run(engine, prompts, 3, checked=True) for x in step]
    *earlier, last = (x for x in events if x.request is events[0].request)
    text = np.append(prompts[0], np.array([x.token for x in earlier]))
    (alone,) = (x for step in run(engine, [text], 1, checked=True) for x in step)
    assert alone.logprob is not None
    assert last.logprob is not None
    return abs(alone.logprob - last.logprob)


def shortfall(engine: og.Engine, prompt: Array, answer: Sequence[int | None]) -> float:
    """How far an answer's last token is behind the likeliest, when the text runs alone."""
    text = np.append(prompt, np.array(answer[:-1]))
    (alone,) = (x for step in run(engine, [text], 1, checked=True) for x in step)
    assert alone.top_logprobs
    assert answer[-1] is not None
    return max(alone.top_logprobs.values()) - alone.top_logprobs.get(answer[-1], -math.inf)


def step_seconds(engine: og.Engine, prompts: Sequence[Array], steps: int) -> float:
    """The median of the steps that hold every request."""
    # A prompt takes a step or less, so the first to come still has `steps` left after the last.
    rows = len(prompts)
    stamps = [time.perf_counter() for x in run(engine, prompts, steps + rows) if len(x) == rows]
    return float(np.median(np.diff(stamps)))


def timed_answers(
    engine: og.Engine, prompts: Sequence[Array], count: int
) -> tuple[float, list[list[int | None]]]:
    began, answers = time.perf_counter(), defaultdict(list)
    for step in run(engine, prompts, count):
        for event in step:
            answers[event.request].append(event.token)
    return time.perf_counter() - began, list(answers.values())


def decoding(
    model: og.Model, phi: Phi, folder: Path, work: Workload, bandwidth: float, limit: float
) -> bool:
    """The median step, and the share of the bandwidth that its weights, keys and values take."""
    engine, shares, errors, lines = og.Engine(model), [], [], []
    embedding = phi.vocabulary * phi.hidden * np.dtype(phi.dtype).itemsize
    weights = (folder / f"{MODEL}.data").stat().st_size - embedding
    for rows, length in work.decoding:
        prompts = _prompts(rows, length)
        errors.append(error_in_company(engine, prompts))
        seconds = step_seconds(engine, prompts, work.steps)
        seen = rows * (length + (work.steps + rows) // 2) * phi.token_bytes
        shares.append((weights + seen) / seconds / bandwidth)
        lines.append(
            [f"{rows}x{length}", rounded(seconds * 1e3), f"{shares[-1]:.0%}", f"{errors[-1]:.1e}"]
        )
    lines.append(["Geometric mean", "", f"{statistics.geometric_mean(shares):.0%}"])
    show(["Rows x context", "A step, ms", "Share of bandwidth", _ERROR], lines)
    return max(errors) < limit


def saturated(model: og.Model, phi: Phi, work: Workload, bandwidth: float, limit: float) -> bool:
    """All requests at once, against the rate at which their keys and values alone could be read."""
    engine, prompts = og.Engine(model), _prompts(work.requests, work.tokens)
    list(run(engine, [x[:2] for x in prompts], 3))  # Loads the kernels for so many rows.
    seconds, answers = timed_answers(engine, prompts, work.tokens)
    rate = sum(map(len, answers)) / seconds
    cap = bandwidth / (1.5 * work.tokens * phi.token_bytes)
    # Near ties may fall either way, and each of their two log-probabilities has an error.
    error = shortfall(engine, prompts[0], answers[0]) / 2
    header = ["Requests", "Tokens in and out", "Tokens a second", "Share of the cap", _ERROR]
    figures = [f"{rate:,.0f}", f"{rate / cap:.0%}", f"{error:.1e}"]
    show(header, [[f"{work.requests}", f"{work.tokens:,}", *figures]])
    return error < limit and list(map(len, answers)) == [work.tokens] * work.requests


def arrivals(model: og.Model, work: Workload, limit: float) -> bool:
    """Eight requests that come a step apart, against one. Prefill is included."""
    engine, prompts = og.Engine(model), _prompts(8, work.steps // 5 + 1)
    error = error_in_company(engine, prompts)

    def rate(count: int) -> float:
        began = time.perf_counter()
        return sum(map(len, run(engine, prompts[:count], 2 * work.steps, gap=1))) / (
            time.perf_counter() - began
        )

    one, eight = np.median([[rate(1), rate(8)] for _ in range(work.repeats)], axis=0)
    header = ["Tokens a second, one request", "Eight requests", "Gain from batching", _ERROR]
    show(header, [[f"{one:.0f}", f"{eight:.0f}", f"{eight / one:.2f}", f"{error:.1e}"]])
    return error < limit


def speculation(model: og.Model, prompt: Array, work: Workload) -> bool:
    """N-gram speculation against plain decoding, after the prefill. The tokens must be equal."""

    def generate(ngram_size: int) -> tuple[float, og.Generator]:
        params, length = og.GeneratorParams(model), len(prompt) + work.steps
        params.set_search_options(do_sample=False, min_length=length, max_length=length)
        params.set_speculative_options(ngram_size=ngram_size, max_draft_tokens=8)
        generator = og.Generator(model, params)
        generator.append_tokens(prompt)
        began = time.perf_counter()
        while not generator.is_done():
            generator.generate_next_token()
        return time.perf_counter() - began, generator

    rounds = [[generate(0), generate(3)] for _ in range(work.repeats + 1)][1:]
    plain, drafted = np.median([[seconds for seconds, _ in x] for x in rounds], axis=0)
    (_, first), (_, second) = rounds[-1]
    is_same = np.array_equal(first.get_sequence(0), second.get_sequence(0))
    accepted = second.get_speculative_stats()["acceptance_rate"]
    figures = [f"{plain / drafted:.2f}", f"{accepted:.0%}", "yes" if is_same else "NO"]
    show(["Gain from n-gram speculation", "Drafts accepted", "Same tokens"], [figures])
    return is_same


def _prompts(count: int, length: int) -> list[Array]:
    return list(np.random.default_rng(0).integers(3, 256, (count, length)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", choices=["cuda", "cpu"])
    add("--folder", type=Path, help="GPU: where Phi-3.5 is written, once. CPU: a trained model")
    add("--bandwidth", type=float, help="GPU: in TB/s, in place of measuring it")
    add("--threads", type=int, default=0, help="on the CPU")
    add("--repeats", type=int, default=Workload.repeats)
    args = parser.parse_args()
    work = Workload(repeats=args.repeats)
    if args.device == "cpu":
        from corpus.cases import fetch

        model = open_model(args.folder or fetch("smollm2-int4"), "cpu", args.threads)
        tokenizer = og.Tokenizer(model)
        task = [{"role": "user", "content": f"Repeat this text exactly.\n\n{_PASSAGE}"}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(task) + _PASSAGE[:14])
        return int(not all([arrivals(model, work, _INT8_LIMIT), speculation(model, prompt, work)]))
    bandwidth = (args.bandwidth or 0) * 1e12 or measure_ceilings("cuda").memory_bytes
    with tempfile.TemporaryDirectory() as scratch:
        folder = (phi := Phi()).write_once(args.folder or Path(scratch))
        model = open_model(folder, "cuda")
        is_right = decoding(model, phi, folder, work, bandwidth, _FLOAT16_LIMIT)
        is_right &= saturated(model, phi, work, bandwidth, _FLOAT16_LIMIT)
    return int(not is_right)
