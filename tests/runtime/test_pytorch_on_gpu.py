"""PyTorch's CUDA tensors and streams, which only a real GPU can show."""

import numpy as np
import pytest

import preheat
from tests.support.models import CUDA, assert_close, noise, parse_model

pytestmark = pytest.mark.gpu

W, X = noise(64, 64), noise(300, 64)
MODEL = parse_model(
    "f (float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w)  y = MatMul(p, w) }", {"w": W}
)
DELAY_CYCLES = 100_000_000
"""Keeps a stream busy for long enough that a call which did not wait would read stale data."""


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


def session_with(**options):
    return preheat.InferenceSession(MODEL, providers=[(CUDA, {"use_tf32": 0, **options})])


@pytest.mark.parametrize("way", ["default stream", "user stream", "synchronize_inputs"])
def test_raw_pointers_follow_pytorchs_work(torch, way):
    stream = torch.cuda.default_stream() if way == "default stream" else torch.cuda.Stream()
    session = session_with(user_compute_stream=stream.cuda_stream if way == "user stream" else 0)
    base, x, y = (torch.tensor(X, device="cuda") for _ in range(3))
    torch.cuda.synchronize()
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    for scale in range(2, 7):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
            torch.mul(base, scale, out=x)
        if way == "synchronize_inputs":
            binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert_close(y.cpu().numpy(), scale * X @ W @ W, 1e-4)
    assert_close(session.run(None, {"x": X}), [X @ W @ W], 1e-4)


def test_dlpack_follows_the_stream_that_made_the_tensor(torch):
    session, base = session_with(), torch.tensor(X, device="cuda")
    torch.cuda.synchronize()
    for scale in range(2, 7):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY_CYCLES)
            value = preheat.OrtValue.from_dlpack(x := base * scale)
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        (output,) = binding.get_outputs()
        y = torch.from_dlpack(output)
        assert (value.data_ptr(), y.data_ptr(), y.is_cuda) == (
            x.data_ptr(),
            output.data_ptr(),
            True,
        )
        del binding, output
        assert_close([y.cpu().numpy(), *session.run(None, {"x": x})], [scale * X @ W @ W] * 2, 1e-4)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 1, 3)])
def test_types_and_shapes_survive_the_round_trip(torch, shape):
    for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.bool):
        tensor = torch.tensor(noise(*shape), device="cuda").to(dtype)
        back = torch.from_dlpack(preheat.OrtValue.from_dlpack(tensor))
        assert (back.dtype, back.device) == (dtype, tensor.device)
        assert torch.equal(back, tensor)
