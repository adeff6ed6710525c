"""Measuring one side on one model, in a process that has not yet touched the GPU."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.memory import DeviceMemory
from benchmarks.harness.processes import CORES, Failure, attempt
from benchmarks.harness.sides import SIDES, Call
from corpus.layout import MODEL
from corpus.reference import reference_outputs, worst_error
from corpus.synthetic.models import Model
from corpus.synthetic.networks import NETWORKS, Shape

ERROR_LIMIT = 1e-2


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    error: float
    """Relative L2 against ONNX Runtime's CPU result on the float32 model."""
    start_seconds: float
    """Importing the library and creating the session."""
    first_call_ms: float
    device_mib: float
    """It includes the CUDA context and earlier cases."""


def measure(
    folder: Path, model: Model, side_name: str, device: str, seconds: float
) -> list[Measurement | Failure]:
    """One result for each of the model's timed shapes."""
    memory = DeviceMemory() if device == "cuda" else None
    started = time.perf_counter()
    side = SIDES[side_name](folder, model, device)
    start_seconds = time.perf_counter() - started

    def measure_shape(shape: Shape) -> Measurement | Failure:
        expected = [np.load(expected_path(folder, model.network, shape))]
        call = side.prepare(side.model.feeds(shape))
        called = time.perf_counter()
        outputs = call()
        first_call_ms = (time.perf_counter() - called) * 1e3
        if (error := worst_error(outputs, expected)) > ERROR_LIMIT:
            return Failure(f"the first result is wrong: relative L2 {error:.1e}")
        taken = steady_ms(call, seconds)
        if (error := max(error, worst_error(call(), expected))) > ERROR_LIMIT:
            return Failure(f"a repeated result is wrong: relative L2 {error:.1e}")
        device_mib = memory.used_bytes() / 2**20 if memory else 0
        return Measurement(taken, error, start_seconds, first_call_ms, device_mib)

    return [attempt(partial(measure_shape, shape)) for shape in NETWORKS[model.network].timed]


def store_expected(folder: Path, network: str) -> None:
    """Compute the reference results that `folder` does not hold yet."""
    model = Model(network, "float32")
    paths = {shape: expected_path(folder, network, shape) for shape in NETWORKS[network].timed}
    if missing := [shape for shape, path in paths.items() if not path.exists()]:
        inputs = map(model.feeds, missing)
        results = reference_outputs(folder / model.name / MODEL, inputs, max(1, CORES // 2))
        for shape, (output,) in zip(missing, results, strict=True):
            np.save(paths[shape], output)


def expected_path(folder: Path, network: str, shape: Shape) -> Path:
    return folder / Model(network, "float32").name / f"expected_{'x'.join(map(str, shape))}.npy"


def steady_ms(call: Call, seconds: float, least_calls: int = 10) -> float:
    """The median after a warm-up, in which clocks settle and CUDA graphs are captured."""
    median_ms(call, seconds / 2, least_calls)
    return median_ms(call, seconds, least_calls)


def median_ms(call: Call, seconds: float, least_calls: int = 10) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < least_calls:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
