"""`preheat bench`."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from preheat.api.providers import CPU, CUDA
from preheat.api.session import InferenceSession
from preheat.cache import Store
from preheat.cli.arguments import Device, DeviceOption, InputsOption, ModelArgument, ShapeOption
from preheat.cli.display import format_shape, say, show_table
from preheat.cli.hub import locate
from preheat.cli.inputs import choose_inputs
from preheat.dtypes import Array
from preheat.errors import Fail
from preheat.sources import Source

_PERCENTILES = (50, 90, 99)
_LEAST_CALLS = 3


class Peer(enum.StrEnum):
    ONNXRUNTIME = "onnxruntime"


def bench(
    model: ModelArgument,
    against: Annotated[Peer | None, typer.Option(help="Compare outputs, then speed.")] = None,
    inputs: InputsOption = None,
    shape: ShapeOption = None,
    device: DeviceOption = Device.AUTO,
    seconds: Annotated[float, typer.Option(min=0, help="How long each side is timed.")] = 2.0,
    tolerance: Annotated[float, typer.Option(min=0, help="The relative L2 error allowed.")] = 1e-2,
) -> None:
    """Measure a model's latency, from host arrays to host arrays."""
    path = locate(model)
    feeds = choose_inputs(path, inputs, shape)
    for name, array in feeds.items():
        say(f"{name}: {array.dtype.name} {format_shape(array.shape)}")
    provider = device.provider()
    ours = InferenceSession(path, providers=[provider])
    outputs = ours.run(None, feeds)
    sessions: dict[str, Any] = {"preheat": ours}
    if against:
        sessions[against], expected = _start_onnxruntime(path, provider, feeds)
        _compare([arg.name for arg in ours.get_outputs()], outputs, expected, tolerance)

    rows, medians = [], []
    for name, session in sessions.items():
        times = _latencies_ms(partial(session.run, None, feeds), seconds)
        where = session.get_providers()[0].removesuffix("ExecutionProvider")
        figures = (f"{figure:.3f}" for figure in np.percentile(times, _PERCENTILES))
        rows.append([name, where, str(len(times)), *figures])
        medians.append(np.median(times))
    show_table(["Runtime", "Device", "Calls", *(f"p{p}, ms" for p in _PERCENTILES)], rows)
    if against:
        say()
        say(f"At the median, preheat is {medians[1] / medians[0]:.2f} times as fast as {against}.")


def _start_onnxruntime(path: Path, provider: str, feeds: dict[str, Array]) -> tuple[Any, Any]:
    """Its session, on the same device if it can use that, and its outputs."""
    try:
        import onnxruntime
    except ImportError:
        raise Fail("--against needs the onnxruntime or onnxruntime-gpu package.") from None
    if provider not in onnxruntime.get_available_providers():
        say(f"This onnxruntime has no {provider}, so it runs on the CPU.", "yellow")
        provider = CPU
    if provider == CUDA:
        onnxruntime.preload_dlls()
    options, (model, files) = onnxruntime.SessionOptions(), _unbundled(path)
    try:
        if files:
            buffers = list(files.values())
            lengths = [len(buffer) for buffer in buffers]
            options.add_external_initializers_from_files_in_memory(list(files), buffers, lengths)
        session = onnxruntime.InferenceSession(model, options, providers=[provider])
        return session, session.run(None, feeds)
    except Exception as error:  # Its exceptions share no base class.
        raise Fail(f"onnxruntime cannot run this model: {error}") from error


def _unbundled(path: Path) -> tuple[Path | bytes, dict[str, bytes]]:
    """The ONNX model, and those of its data files that are not beside it."""
    if (bundle := Source(path, Store.open()).bundle) is None:
        return path, {}
    files = {location: bundle.read(name) for location, name in bundle.externals.items()}
    return bundle.read(bundle.graph), files


def _compare(
    names: Sequence[str], outputs: Sequence[Array], expected: Sequence[Array], tolerance: float
) -> None:
    errors = dict(zip(names, map(_relative_l2, outputs, expected), strict=True))
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > tolerance:
        raise Fail(
            f"Output {worst!r} differs from onnxruntime's by {errors[worst]:.1e} in relative L2, "
            f"so nothing was timed. --tolerance allows {tolerance:g}."
        )
    say(f"The outputs agree: relative L2 is at most {errors[worst]:.1e}.")


def _relative_l2(got: Array, want: Array) -> float:
    """NaN and infinity must be in the same places, and are otherwise left out."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    error = np.linalg.norm(got[finite] - want[finite]) / (np.linalg.norm(want[finite]) or 1)
    return math.inf if np.isnan(error) else float(error)


def _latencies_ms(call: Callable[[], object], seconds: float) -> list[float]:
    def sample(duration: float) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + duration
        while (start := time.perf_counter()) < deadline or len(times) < _LEAST_CALLS:
            call()
            times.append((time.perf_counter() - start) * 1e3)
        return times

    sample(seconds / 4)  # Lets the clocks rise and graphs be captured.
    return sample(seconds)
