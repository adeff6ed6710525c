"""The model that `preheat doctor` runs: a matmul, a reduction and a math library call."""

from __future__ import annotations

import numpy as np

import preheat
from preheat.api.providers import CPU

_TEXT = """
    <ir_version: 10, opset_import: ["" : 20]>
    checkup (float[n, 48] x, float[48, 32] w) => (float[n, 32] y) {
        product = MatMul(x, w)
        scores = Tanh(product)
        y = Softmax(scores)
    }"""
_TOLERANCE = 1e-4


def failure_of(provider: str, device_id: int) -> str | None:
    """Compiles and runs the model on a device. Gives what went wrong, if anything did."""
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) / 3 for shape in ((37, 48), (48, 32)))
    weights = np.exp(np.tanh(x @ w))
    expected = weights / weights.sum(axis=1, keepdims=True)
    options = {} if provider == CPU else {"device_id": device_id, "use_tf32": 0}
    try:
        import onnx.parser

        model = onnx.parser.parse_model(_TEXT).SerializeToString()
        session = preheat.InferenceSession(model, providers=[(provider, options)])
        # A GPU launches a shape directly at first, then builds a graph, and then replays that.
        results = [session.run(None, {"x": x, "w": w})[0] for _ in range(3)]
    except Exception as error:  # noqa: BLE001 - whatever it is, it is the finding
        return str(error) or type(error).__name__
    worst = np.max(np.abs(np.divide(results, expected) - 1))
    return None if worst < _TOLERANCE else f"Its result is wrong, by a relative {worst:.1e}."
