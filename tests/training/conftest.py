"""These tests need PyTorch, and are skipped without it."""

import contextlib
from functools import partial

import pytest

from tests.conftest import NO_GPU

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Threads that spin would slow the tests that run beside these.
    yield
    torch.compiler.reset()


@pytest.fixture
def best_device():
    return "cpu" if NO_GPU else "cuda"


@pytest.fixture
def interpreted(fake_driver, monkeypatch):
    """Runs CUDA plans on the fake driver, over tensors that are really the host's."""
    from preheat.runtime.gpu.driver import DEFAULT_STREAM
    from preheat.training import devices

    class Interpreted(devices.TorchGpu):
        current = contextlib.nullcontext

        def _stream(self):
            return 0, False

    def at_once(enqueue, *arguments):
        enqueue(*arguments)
        fake_driver.synchronize(fake_driver.foreign_stream(DEFAULT_STREAM))

    for name in ("enqueue", "replay"):
        monkeypatch.setattr(fake_driver, name, partial(at_once, getattr(fake_driver, name)))
    monkeypatch.setattr(fake_driver, "_check", lambda *_, **__: None)
    monkeypatch.setattr(
        devices, "TorchCpu", lambda tuning: Interpreted(torch.device("cpu"), tuning)
    )
    return fake_driver


@pytest.fixture(params=["cpu", "cuda"])
def either_device(request):
    if request.param == "cuda" and NO_GPU:
        request.getfixturevalue("interpreted")
        return "cpu"
    return request.param


@pytest.fixture
def bound(monkeypatch):
    """Each part that has been readied to run, with its sizes."""
    from preheat.training.segments import SegmentRunner

    found, at = [], SegmentRunner.at
    monkeypatch.setattr(SegmentRunner, "at", lambda *given: found.append(given) or at(*given))
    return found
