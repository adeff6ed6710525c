"""Call one session from several threads at changing shapes. Check each result, and the memory."""

from __future__ import annotations

import argparse
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The checks already run in parallel.

import numpy as np
import onnx
import psutil

import preheat
from benchmarks.harness.memory import DeviceMemory
from benchmarks.harness.tables import show
from preheat.dtypes import Array

_WIDTH, _HEADS, _WORDS = 64, 4, 500
_MOST_ROWS, _MOST_TOKENS = 8, 200
"""More shapes than a session keeps bindings for."""
_SAMPLES = 40
_SLACK_BYTES, _SLACK_SHARE = 8 << 20, 0.02
_MODEL = f"""
    <ir_version: 10, opset_import: ["": 20]>
    layer (int64[rows, tokens] ids, int64[1] axes) => (float[?, ?, ?] y, float[?, ?, ?] z)
    <int64[4] split = {{0, 0, {_HEADS}, -1}}, int64[3] joined = {{0, 0, -1}}> {{
        x = Gather(table, ids)
        p = MatMul(x, inward)  r = Reshape(p, split)
        q = Transpose<perm = [0, 2, 1, 3]>(r)  k = Transpose<perm = [0, 2, 3, 1]>(r)
        scores = MatMul(q, k)  weights = Softmax(scores)  mixed = MatMul(weights, q)
        t = Transpose<perm = [0, 2, 1, 3]>(mixed)  m = Reshape(t, joined)
        o = MatMul(m, outward)  s = Add(o, x)  y = LayerNormalization(s, gain)
        z = ReduceMax(y, axes)
    }}"""


class Layer:
    """Each value of `axes` is a variant, so threads also compile and switch beside each other."""

    def __init__(self) -> None:
        normal = np.random.default_rng(0).standard_normal
        self._weights: dict[str, Array] = {
            "table": normal((_WORDS, _WIDTH), np.float32),
            "inward": normal((_WIDTH, _WIDTH), np.float32) / 24,
            "outward": normal((_WIDTH, _WIDTH), np.float32) / 4,
            "gain": normal(_WIDTH, np.float32),
        }

    def model(self) -> bytes:
        proto = onnx.parser.parse_model(_MODEL)
        tensors = (onnx.numpy_helper.from_array(x, name) for name, x in self._weights.items())
        proto.graph.initializer.extend(tensors)
        return proto.SerializeToString()

    def expected(self, ids: Array, axis: int) -> list[Array]:
        table, inward, outward, gain = self._weights.values()
        x = table[ids]
        q = (x @ inward).reshape(*ids.shape, _HEADS, -1).swapaxes(1, 2)
        weights = np.exp(q @ q.swapaxes(2, 3))
        mixed = weights @ q / weights.sum(-1, keepdims=True)
        s = mixed.swapaxes(1, 2).reshape(x.shape) @ outward + x
        y = gain * (s - s.mean(-1, keepdims=True)) / np.sqrt(s.var(-1, keepdims=True) + 1e-5)
        return [y, y.max(axis, keepdims=True)]


def call_until(stop: threading.Event, session: preheat.InferenceSession, seed: int) -> int:
    """Counts the calls. A result is checked after the next call, which must not touch it."""
    layer, random, calls = Layer(), np.random.default_rng(seed), 0
    earlier: list[tuple[Array, Array]] = []
    try:
        while not stop.is_set():
            shape = random.integers(1, [_MOST_ROWS + 1, _MOST_TOKENS + 1])
            for _ in range(random.integers(1, 4)):  # On a GPU, a repeated shape replays a graph.
                ids, axis = random.integers(0, _WORDS, shape), int(random.integers(3))
                results = session.run(None, {"ids": ids, "axes": np.array([axis])})
                _check(earlier)
                earlier = list(zip(results, layer.expected(ids, axis), strict=True))
                calls += 1
        _check(earlier)
    finally:
        stop.set()
    return calls


def _check(pairs: list[tuple[Array, Array]]) -> None:
    for got, want in pairs:
        if got.shape != want.shape or not np.abs(got - want).max() < 1e-4:
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, strict=True)


def bytes_in_use(device: DeviceMemory | None) -> dict[str, int]:
    host = {"Host": psutil.Process().memory_info().rss}
    return host | {"Device": device.used_bytes()} if device else host


def by_quarter(samples: list[int]) -> list[float]:
    step = len(samples) // 4
    return [statistics.median(samples[n * step :][:step]) for n in range(4)]


def is_flat(quarters: list[float]) -> bool:
    """Whether memory stopped growing. The first half is left for arenas and caches to fill."""
    return quarters[3] - quarters[2] <= max(_SLACK_BYTES, _SLACK_SHARE * quarters[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, help="by default 600 on a CPU and 120 on a GPU")
    parser.add_argument("--threads", type=int, default=8)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    seconds = options.seconds or (120 if on_gpu else 600)
    device = DeviceMemory() if on_gpu else None
    provider = f"{options.device.upper()}ExecutionProvider"
    settings = {"use_tf32": "0"} if on_gpu else {}
    session = preheat.InferenceSession(Layer().model(), providers=[(provider, settings)])
    if session.get_providers()[0] != provider:
        raise SystemExit(f"{provider} did not start.")

    samples: list[dict[str, int]] = []
    stop, start = threading.Event(), time.monotonic()
    with ThreadPoolExecutor(options.threads) as pool:
        callers = [pool.submit(call_until, stop, session, n) for n in range(options.threads)]
        try:
            while len(samples) < _SAMPLES and not stop.wait(seconds / _SAMPLES):
                samples.append(bytes_in_use(device))
        finally:
            stop.set()
    calls, elapsed = sum(x.result() for x in callers), time.monotonic() - start
    show(
        ["Right results", "Threads", "Seconds"],
        [[f"{calls:,}", f"{options.threads}", f"{elapsed:.0f}"]],
    )
    memory = {place: by_quarter([x[place] for x in samples]) for place in samples[0]}
    is_whole_card = device and not device.is_listed
    rows = (
        [
            place,
            ", ".join(f"{x / 2**20:.0f}" for x in quarters),
            "yes" if is_flat(quarters) else "NO",
            "the whole card" if place == "Device" and is_whole_card else "this process",
        ]
        for place, quarters in memory.items()
    )
    show(["Memory", "MiB in each quarter", "Flat", "Counted for"], rows)
    return int(not all(map(is_flat, memory.values())))
