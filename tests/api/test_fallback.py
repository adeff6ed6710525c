"""A model that preheat refuses runs on ONNX Runtime, behind preheat's classes."""

import copy
import json
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import preheat
from preheat import OrtValue, errors
from preheat.stand_in.fallback import InferenceSession, RunOptions, SessionOptions
from tests.support.models import CPU, assert_close, noise, parse_model

W, X = noise(8, 8), noise(3, 8)
MODEL = parse_model(
    "f (float[n, 8] x) => (float[n, 8] y, float[n, 8] z) { y = MatMul(x, w) z = Neg(y) }", {"w": W}
)


def as_ort_file(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model, options, providers=[CPU])
    return path


@pytest.fixture
def ort_file(tmp_path):
    return as_ort_file(MODEL, tmp_path / "model.ort")


@pytest.fixture
def reference(ort_file):
    return onnxruntime.InferenceSession(ort_file, providers=[CPU])


def refused(*arguments, **keywords):
    with pytest.warns(UserWarning, match="runs on ONNX Runtime, because preheat refuses") as caught:
        session = InferenceSession(*arguments, **keywords)
    assert len(caught) == 1
    return session


@pytest.fixture
def refusing_calls(monkeypatch):
    """As when only real inputs show that a model cannot be compiled."""

    def refuse(*_):
        raise errors.NotImplemented("The node 'late' is not supported.")

    for method in ("run", "run_into", "warm_up"):
        monkeypatch.setattr(f"preheat.engine.Engine.{method}", refuse)


@pytest.mark.filterwarnings("error")
def test_other_models_stay_with_preheat_and_keep_its_errors(builds):
    (options := SessionOptions()).register_custom_ops_library("not needed.so")
    session = InferenceSession(MODEL, options)
    np.testing.assert_allclose(session.run(["y"], {"x": X})[0], X @ W, rtol=1e-5, atol=1e-6)
    with pytest.raises(errors.InvalidArgument, match="'x'"):
        session.run(None, {"x": X[0]})
    assert len(builds) == 1


@pytest.mark.filterwarnings("error")
def test_every_way_to_run_gives_onnxruntimes_bits(ort_file, reference):
    session, expected = refused(ort_file), reference.run(None, {"x": X})
    value, finished = OrtValue.ortvalue_from_numpy(X), queue.Queue()
    session.run_async(None, {"x": X}, lambda outputs, *_: finished.put(outputs), None)
    binding, memory = preheat.IOBinding(session), np.empty_like(X)
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, X.shape, memory.ctypes.data)
    session.run_with_iobinding(binding)
    session.set_providers([CPU])
    for outputs in (
        session.run(None, {"x": X}),
        session.run(None, {"x": value}, preheat.RunOptions(logid="a call")),
        [x.numpy() for x in session.run_with_ort_values(["y", "z"], {"x": value})],
        finished.get(timeout=60),
        [memory, binding.copy_outputs_to_cpu()[0]],
    ):
        np.testing.assert_array_equal(outputs, expected)


def test_tensors_on_a_gpu_can_be_bound(ort_file, reference, cuda):
    binding = (session := refused(ort_file)).io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X, "cuda"))
    binding.bind_output("z", "cuda")
    session.run_with_iobinding(binding)
    [z] = binding.get_outputs()
    assert z.device_name() == "cuda"
    np.testing.assert_array_equal(z.numpy(), reference.run(["z"], {"x": X})[0])


def test_it_describes_itself_as_onnxruntime_does(ort_file, reference):
    session = refused(ort_file)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        theirs = getattr(reference, method)()
        assert getattr(session, method)() == [
            preheat.NodeArg(x.name, x.type, x.shape) for x in theirs
        ]
    assert session.get_modelmeta().graph_name == reference.get_modelmeta().graph_name
    assert session.get_providers() == [CPU]
    assert [x.name for x in session.get_output_memory_infos()] == ["Cpu", "Cpu"]
    assert session._model_path == str(ort_file)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_can_be_copied(ort_file, reference, duplicate):
    session = refused(ort_file.read_bytes())
    with pytest.warns(UserWarning, match="A model given as bytes runs on ONNX Runtime"):
        other = duplicate(session)
    np.testing.assert_array_equal(other.run(None, {"x": X}), reference.run(None, {"x": X}))
    assert_close(duplicate(InferenceSession(MODEL)).run(["y"], {"x": X}), [X @ W])


def test_onnxruntimes_errors_are_the_stand_ins(ort_file):
    with pytest.raises(errors.InvalidArgument, match="Invalid rank for input: x"):
        refused(ort_file).run(None, {"x": X[0]})
    with pytest.raises(errors.InvalidProtobuf, match="protobuf parsing failed") as failure:
        InferenceSession(b"<html>")
    assert "an HTML page" in str(failure.value.__cause__.__context__)


def test_options_reach_onnxruntime(tmp_path):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "profile")
    options.optimized_model_filepath = tmp_path / "saved.ort"  # Which preheat refuses.
    options.graph_optimization_level = preheat.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(np.eye(8, dtype=np.float32)))
    session = refused(MODEL, options)
    assert session.get_inputs()[0].shape == [3, 8]
    np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], X)
    assert "model_run" in {x["name"] for x in json.loads(Path(session.end_profiling()).read_text())}
    assert (tmp_path / "saved.ort").read_bytes()[4:8] == b"ORTM"


def test_a_refused_entry_falls_back_with_data_from_memory(tmp_path):
    model = onnx.load_model_from_string(MODEL)
    onnx.save(model, tmp_path / "m", save_as_external_data=True, location="w", size_threshold=0)
    options, data = SessionOptions(), (tmp_path / "w").read_bytes()
    options.add_external_initializers_from_files_in_memory(["w"], [data], [len(data)])
    options.add_session_config_entry("session.function_expansion_node_limit", "1000")
    [y] = refused((tmp_path / "m").read_bytes(), options).run(["y"], {"x": X})
    np.testing.assert_allclose(y, X @ W, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_session_with_custom_operators_never_falls_back():
    """ONNX Runtime would run its own Gelu in place of the registered one."""
    model = parse_model("f (float[n, 8] x) => (float[n, 8] y) { y = com.microsoft.Gelu(x) }")
    options = SessionOptions()
    options.register_numpy_op("com.microsoft.Gelu", np.negative, lambda x: (x.shape, x.dtype))
    options.add_session_config_entry("session.function_expansion_node_limit", "1000")
    with pytest.raises(errors.InvalidArgument, match=r"(?s)cannot honour.*custom operators"):
        InferenceSession(model, options)
    (options := SessionOptions()).register_onnx_op("Op (x) => (y")
    with pytest.raises(errors.InvalidArgument, match=r"not an ONNX function\. \[ParseError"):
        InferenceSession(MODEL, options)


def test_a_damaged_bundle_keeps_preheats_error(tmp_path):
    (path := tmp_path / "model.preheat").write_bytes(b"damaged")
    with pytest.raises(errors.InvalidProtobuf) as own:
        preheat.InferenceSession(path)
    with pytest.raises(errors.InvalidProtobuf) as failure:
        InferenceSession(path)
    assert str(failure.value) == str(own.value)


def bound_call(session):
    (binding := session.io_binding()).bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    "call", [lambda x: x.run(None, {"x": X}), lambda x: x.warm_up({"x": X.shape}), bound_call]
)
def test_a_refusal_in_a_call_falls_back_with_the_options_as_they_were(
    reference, refusing_calls, call
):
    session = InferenceSession(MODEL, options := SessionOptions())
    options.add_free_dimension_override_by_name("n", 100)
    with pytest.warns(UserWarning, match="ONNX Runtime.*'late' is not supported") as caught:
        call(session), call(session)
    assert len(caught) == 1
    np.testing.assert_array_equal(session.run(None, {"x": X}), reference.run(None, {"x": X}))


def test_another_thread_can_terminate_a_call(tmp_path):
    endless = parse_model("""f (int64 n, bool go, float x) => (float y) {
        y = Loop<body = g (int64 i, bool a, float b) => (bool c, float d) {
            c = Identity(a)
            d = Neg(b)
        }>(n, go, x)
    }""")
    session, options = refused(as_ort_file(endless, tmp_path / "loop.ort")), RunOptions()
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    feeds = {"n": np.array(10**8), "go": np.array(True), "x": np.array(1, np.float32)}
    with pytest.raises(errors.Fail, match="terminate flag"):
        session.run(None, feeds, options)


def test_without_it_refusals_name_it(ort_file):
    options = preheat.SessionOptions()
    assert not hasattr(options, "register_custom_ops_library")
    with pytest.raises(AttributeError, match=r"in Python.*`preheat exec --fallback`"):
        options.register_custom_ops_library("library.so")
    unknown = onnx.load_model_from_string(MODEL)
    unknown.graph.node[1].domain = unknown.opset_import.add(domain="example", version=1).domain
    with pytest.raises(errors.NotImplemented, match=r"(?s)example.Neg.*`preheat exec --fallback`"):
        preheat.InferenceSession(unknown.SerializeToString())
    with pytest.raises(errors.InvalidProtobuf, match=r"\.onnx file.*`preheat exec --fallback`"):
        preheat.InferenceSession(ort_file)
    with pytest.raises(errors.InvalidArgument, match=r"\.onnx file.*`preheat exec --fallback`"):
        options.add_session_config_entry("session.load_model_format", "ORT")
