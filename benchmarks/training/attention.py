"""Attention's forward and backward plans beside PyTorch's, in bfloat16.

BERT and GPT-2 have dropout at 0.1. Each plan here also builds the block mask, which a model
does once for all its layers.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import timeit
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness.tables import show
from corpus.synthetic.attention_graphs import Layer
from preheat import dims
from preheat.compiler.ir import oracle
from preheat.dtypes import Array, DType
from preheat.engine.backends import PlanVariant
from preheat.options import TuningOptions
from preheat.training import devices
from preheat.training.arrays import TORCH_TYPES, to_array, to_tensor

Tensors: TypeAlias = Mapping[str, torch.Tensor]

_PLAIN = Layer(12, 12, 64, 64, DType.BFLOAT16, rate=0.1, scale=0.125)
_MASKED = replace(_PLAIN, bias=DType.BOOL)


def _without_dropout(heads: int, groups: int, depth: int, *, causal: bool) -> Layer:
    return Layer(heads, groups, depth, depth, DType.BFLOAT16, causal, scale=depth**-0.5)


CASES = {
    "BERT-base": (_PLAIN, 32, 128),
    "BERT-base, padding mask": (_MASKED, 32, 128),
    "GPT-2, causal": (replace(_PLAIN, causal=True), 8, 1024),
    "GPT-2, causal as a mask": (_MASKED, 8, 1024),
    "32 heads of 64 in 8 groups, causal": (_without_dropout(32, 8, 64, causal=True), 2, 2048),
    "32 heads of 128 in 8 groups, causal": (_without_dropout(32, 8, 128, causal=True), 4, 2048),
    "8 heads of 40": (_without_dropout(8, 8, 40, causal=False), 2, 4096),
    "32 heads of 96, causal": (_without_dropout(32, 32, 96, causal=True), 2, 2048),
    "16 heads of 128": (_without_dropout(16, 16, 128, causal=False), 2, 4096),
    "8 heads of 256, causal": (_without_dropout(8, 8, 256, causal=True), 4, 4096),
}
_BACKENDS = None, SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
"""PyTorch's own choice, and the two that may beat it."""
_REPEATS, _ROUNDS = 10, 9
_CHECKED_SIZE = 1, 150
_PASSES = "Forward", "Backward", "Total"


def feeds_for(case: str, batch: int, length: int) -> dict[str, Array]:
    feeds = CASES[case][0].feeds(batch, length)
    if "padding" in case:
        lengths = np.random.default_rng(0).integers(length // 2, length + 1, (batch, 1, 1, 1))
        feeds["bias"][:] = np.arange(length) < lengths
    elif "bias" in feeds:
        feeds["bias"][:] = np.tri(length, dtype=bool)
    return feeds


def compiled(
    layer: Layer, feeds: Mapping[str, Array], outputs: Sequence[str], device: str
) -> Callable[[Tensors], dict[str, torch.Tensor]]:
    """A function that runs the plan, once its results on `feeds` match the oracle's."""
    lowered, runner = layer.lower(feeds, outputs), devices.open_device(device, TuningOptions())
    built = runner.backend.build(lowered, None)
    with runner.current():
        variant = runner.backend.load(built)
    assert isinstance(variant, PlanVariant)
    plan, loaded = built.plan, runner.load(variant)

    def run(given: Tensors) -> dict[str, torch.Tensor]:
        sizes = dict(zip("bq", given["q"].shape, strict=False))
        results = {
            x.name: given["q"].new_empty(
                [dims.evaluate(n, sizes) for n in x.shape], dtype=TORCH_TYPES[x.dtype]
            )
            for x in plan.outputs
        }
        inputs = [given[x.name].data_ptr() for x in plan.inputs]
        loaded(sizes)(inputs, [x.data_ptr() for x in results.values()])
        return results

    found = run({name: to_tensor(feed, device) for name, feed in feeds.items()})
    wanted = oracle.run(lowered.graph, feeds, plan.signature.bind(feeds) or {})
    for got, want in zip(found.values(), wanted, strict=True):
        np.testing.assert_allclose(to_array(got).astype(float), want.astype(float), 0.03, 0.03)
    return run


def in_pytorch(layer: Layer, given: Tensors, backend: SDPBackend | None, *, backward: bool) -> None:
    q, k, v, grad = (
        given[name].unflatten(2, (-1, layer.depth)).transpose(1, 2).requires_grad_()
        for name in ("q", "k", "v", "grad")
    )
    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        out = torch.nn.functional.scaled_dot_product_attention(
            q,
            k,
            v,
            given.get("bias"),
            layer.rate,
            layer.causal,
            enable_gqa=layer.groups < layer.heads,
        )
    if backward:
        torch.autograd.grad(out, (q, k, v), grad.detach())


def timer(call: Callable[[], object], device: str) -> Callable[[], float]:
    """Gives a call's µs. A GPU replays it in a CUDA graph, so the host's time does not count."""
    call()
    if device == "cpu":
        return lambda: timeit.timeit(call, number=1) * 1e6
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_REPEATS):
            call()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1e3 / _REPEATS)

    return replay


def microseconds(timers: Sequence[Callable[[], float]]) -> Array:
    """Each one's median. They alternate, since the clock drifts."""
    medians: Array = np.median([[x() for x in timers] for _ in range(_ROUNDS)], axis=0)
    return medians


def _usable_backends(layer: Layer, given: Tensors) -> Iterator[SDPBackend | None]:
    """PyTorch refuses a back end that lacks the case's mask or its size of head."""
    for backend in _BACKENDS:
        try:
            with warnings.catch_warnings(action="ignore"):
                in_pytorch(layer, given, backend, backward=True)
        except RuntimeError as error:
            print(f"{backend}: {error}", file=sys.stderr)
        else:
            yield backend


def measure(case: str, device: str) -> list[str]:
    layer, batch, length = CASES[case]
    small = feeds_for(case, *_CHECKED_SIZE)
    forward = compiled(layer, small, ("out", "lse"), device)
    saved = forward({name: to_tensor(x, device) for name, x in small.items()})
    small |= {name: to_array(x) for name, x in saved.items()}
    backward = compiled(layer, small, ("buffer",), device)

    size = (batch, length) if device == "cuda" else _CHECKED_SIZE
    given = {name: to_tensor(x, device) for name, x in feeds_for(case, *size).items()}
    calls: list[Callable[[], object]] = [
        lambda: forward(given),
        lambda: backward(given | forward(given)),
    ]
    for backend in _usable_backends(layer, given):
        calls += (partial(in_pytorch, layer, given, backend, backward=x) for x in (False, True))
    first, both = microseconds([timer(call, device) for call in calls]).reshape(-1, 2).T
    row = [f"{case}, {size[0]}x{size[1]}"]
    for ours, *peers in (first, both - first, both):
        row += f"{ours:.0f}", f"{min(peers):.0f}", f"{min(peers) / ours:.2f}"
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    header = ["Case"]
    for name in _PASSES:
        header += f"{name}, µs", f"PyTorch's {name.lower()}, µs", f"{name}, ratio"
    show(header, (measure(case, args.device) for case in CASES if args.only in case))
    return 0
