"""The two sides. Each holds one case in a process of its own, with its tensors on the card."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness.measure import steady_ms
from benchmarks.harness.sides import PROVIDERS
from benchmarks.inference.large.cases import CASES, device
from corpus.layout import MODEL, Array

_held: list[Any] = []
"""The call that is timed, and then whatever it needs to be kept alive."""


def export(folder: Path) -> None:
    """Exports the case that `folder` is named for, unless it is there."""
    CASES[folder.name].export(folder)


def start_preheat(folder: Path, precision: str) -> Array:
    """Returns the output."""
    import preheat

    case, where = CASES[folder.name], device()
    export(folder)
    options = {"precision": precision} if where == "cuda" else {}
    session = preheat.InferenceSession(folder / MODEL, providers=[(PROVIDERS[where], options)])
    session.warm_up(case.feeds)
    binding = session.io_binding()
    for name, feed in case.feeds.items():
        binding.bind_ortvalue_input(name, preheat.OrtValue.ortvalue_from_numpy(feed, where))
    binding.bind_output("output", where)
    _held[:] = [lambda: session.run_with_iobinding(binding)]
    for _ in range(3):
        call()
    output: Array = binding.copy_outputs_to_cpu()[0]
    return output


def start_float16(folder: Path) -> tuple[Array, Array]:
    """The model as it is. As FP8's peer, it is the reference too."""
    output = start_preheat(folder, "float32")
    return output, output


def start_peer(name: str) -> tuple[Array, Array]:
    """torch.compile with frozen weights, channels-last and cuDNN's attention, as one CUDA graph.

    Returns its output, and that of the same weights in float32. `capture_peer` must follow.
    """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    case = CASES[name]
    module = case.module()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    expected = module.float()(**case.inputs(torch.float32))[0].cpu().numpy()

    module = module.half().to(memory_format=torch.channels_last)
    compiled = torch.compile(module, options={"freezing": True})
    inputs = {
        name: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        for name, x in case.inputs(torch.half).items()
    }
    fastest_first = "CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"

    def forward() -> Any:
        backends = [getattr(SDPBackend, backend) for backend in fastest_first]
        with torch.no_grad(), sdpa_kernel(backends, set_priority=True):
            return compiled(**inputs)[0]

    _held[:] = [forward]
    return forward().cpu().numpy(), expected


def capture_peer() -> None:
    """cuDNN times its algorithms now, with the card to itself. Its picks are per thread."""
    import torch

    def capture(forward: Callable[[], Any]) -> None:
        _held.clear()  # If this fails, nothing is timed.
        torch.backends.cudnn.benchmark = True
        forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            forward()
        _held[:] = [lambda: (graph.replay(), torch.cuda.synchronize()), forward]

    if device() == "cuda":
        with ThreadPoolExecutor(1) as thread:
            thread.submit(capture, _held[0]).result()


def call() -> Any:
    return _held[0]()


def time_calls(seconds: float) -> float:
    return steady_ms(call, seconds, least_calls=3)
