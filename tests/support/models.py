"""Small models in ONNX's text syntax, and ways to run and compare them."""

import numpy as np
import onnx
import onnxruntime

import preheat
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.options import CompileOptions
from preheat.plan import GpuTarget

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def parse_model(text, constants=None, opset=20):
    graph = onnx.parser.parse_graph(text)
    for name, array in (constants or {}).items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    opsets = [onnx.helper.make_opsetid("", opset)]
    opsets += [onnx.helper.make_opsetid("com.microsoft", 1)] * ("com.microsoft." in text)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def noise(*shape, dtype=np.float32, scale=1.0, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def random_feeds(model, **sizes):
    """Floats are normal, integers are from 0 to 4, and `sizes` gives the named axes."""
    graph = onnx.load_from_string(model).graph
    defaults = {tensor.name for tensor in graph.initializer}
    random = np.random.default_rng(0)
    feeds = {}
    for value in (value for value in graph.input if value.name not in defaults):
        kind = value.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if dtype.kind in "iub":
            numbers = random.integers(0, 2 if dtype.kind == "b" else 5, shape)
        else:
            numbers = random.standard_normal(shape)
        feeds[value.name] = np.asarray(numbers).astype(dtype)
    return feeds


def open_session(model, provider, use_tf32=False):
    options = {"use_tf32": int(use_tf32)} if provider == CUDA else {}
    return preheat.InferenceSession(model, providers=[(provider, options)])


def run(model, feeds, provider, use_tf32=False):
    return open_session(model, provider, use_tf32).run(None, feeds)


def reference(model, feeds):
    return reference_session(model).run(None, feeds)


def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=[CPU])


def plan_for(model, target="sm_90", feeds=None, **options):
    lowered = lower(read_model(model), feeds)
    return pipeline.plan_by_rule(lowered, GpuTarget.named(target), CompileOptions(**options))


def assert_close(got, want, tolerance=None):
    """Integers must be equal. A float's error is judged against its size plus the typical size."""
    if isinstance(want, np.ndarray):
        got, want = [got], [want]
    for actual, expected in zip(got, want, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(actual, expected)
            continue
        allowed = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
        wide = expected.astype(np.float64)
        finite = np.abs(wide[np.isfinite(wide) & (wide != 0)])
        typical = float(np.median(finite)) if finite.size else 0
        np.testing.assert_allclose(actual.astype(np.float64), wide, allowed, allowed * typical)
