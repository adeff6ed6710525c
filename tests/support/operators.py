"""Operator test cases: a few nodes in ONNX's text syntax, with their inputs."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

from preheat import errors
from tests.support.models import CPU, CUDA, assert_close, noise, parse_model, reference, run


@dataclass
class Case:
    """Nodes that compute `y`. A tuple among the inputs stands for noise of that shape."""

    nodes: str
    inputs: dict
    constants: dict = field(default_factory=dict)
    opset: int = 20
    outputs: str = "float[] y"

    def feeds(self):
        return {
            name: np.asarray(noise(*x, seed=seed)) if isinstance(x, tuple) else x
            for seed, (name, x) in enumerate(self.inputs.items())
        }

    def model(self, symbolic):
        def declare(name, x):
            kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
            axes = ",".join("?" if symbolic else str(extent) for extent in x.shape)
            return f"{kind.lower()}[{axes}] {name}" if axes else f"{kind.lower()} {name}"

        inputs = ", ".join(declare(name, x) for name, x in self.feeds().items())
        text = f"case ({inputs}) => ({self.outputs}) {{ {self.nodes} }}"
        model = onnx.load_from_string(parse_model(text, self.constants, self.opset))
        for domain, version in {"ai.onnx.ml": 4, "com.microsoft": 1}.items():
            if domain in self.nodes:
                model.opset_import.add(domain=domain, version=version)
        return model.SerializeToString()


def on(x, nodes, opset=20, outputs="float[] y", **constants):
    """A case with the one input `x`."""
    return Case(nodes, {"x": x}, constants, opset, outputs)


def outputs(*kinds):
    return ", ".join(f"{kind}[] {name}" for kind, name in zip(kinds, "yzwv", strict=False))


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def codes(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(
        limits.min, limits.max, shape, dtype, True
    )


def softmax(x):
    weights = np.exp(x.astype(np.float64))
    return f32(weights / weights.sum(-1, keepdims=True))


WIDE_RANGE = f32([-30, -3, -1, -0.5, -1e-4, 0, 1e-4, 0.5, 1, 1.5, 2.5, 30])
IMAGE = (2, 4, 5, 6)
PICTURE = (2, 2, 7, 6)


def each_case(common=(), rare=()):
    """Parametrises a test by `provider`, `case` and `symbolic`.

    A common case runs with fixed and with free sizes on each device. A rare one has free sizes on
    the CPU and fixed ones on the GPU, since ONNX's own cases fix them on the CPU.
    """
    every_way = [(CPU, False), (CPU, True), (CUDA, False), (CUDA, True)]
    rows = [
        pytest.param(provider, case, symbolic, id=_name(provider, case, symbolic))
        for cases, ways in ((common, every_way), (rare, [(CPU, True), (CUDA, False)]))
        for case in cases
        for provider, symbolic in ways
    ]
    return pytest.mark.parametrize(("provider", "case", "symbolic"), rows, indirect=["provider"])


def _name(provider, case, symbolic):
    nodes = " ".join(case.nodes.partition("= ")[2].split())[:70]
    return f"{'cpu' if provider == CPU else 'cuda'}-{'free' if symbolic else 'fixed'}-{nodes}"


def assert_matches_onnx_runtime(case, provider, symbolic):
    model, feeds = case.model(symbolic), case.feeds()
    assert_close(run(model, feeds, provider), reference(model, feeds))


def assert_out_of_range(case, provider):
    with pytest.raises(errors.InvalidArgument, match="out of range in node 'y'"):
        run(case.model(symbolic=True), case.feeds(), provider)
