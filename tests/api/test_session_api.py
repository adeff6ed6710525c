"""Options, profiles, logs and pickles. Tests that take `ort` run on ONNX Runtime too."""

import gc
import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import preheat
from preheat.api import logs
from preheat.api.providers import TENSORRT
from preheat.errors import Fail, InvalidArgument
from preheat.runtime import rng
from preheat.runtime.cpu import command_list
from tests.support.models import CPU, CUDA, assert_close, noise, parse_model

W, X = noise(16, 16), noise(3, 16)
MODEL = parse_model(
    """f (float[rows, 16] x) => (float[rows, 16] y) {
        [first] p = MatMul(x, w)  [clamp] q = Relu(p)  [second] y = MatMul(q, w)
    }""",
    {"w": W},
)
EXACT = {CPU: [CPU], CUDA: [(CUDA, {"use_tf32": 0})]}


def check(session, x=X, w=W, options=None):
    assert_close(session.run(None, {"x": x}, options), [np.maximum(x @ w, 0) @ w])


@pytest.fixture(params=[onnxruntime, preheat], ids=["onnxruntime", "preheat"])
def ort(request):
    return request.param


def error(ort, name):
    module = preheat.errors if ort is preheat else ort.capi.onnxruntime_pybind11_state
    return getattr(module, name)


def storing(ort):
    """By default no plan is stored for weights from memory, so none could be found by mistake."""
    (options := ort.SessionOptions()).add_session_config_entry("preheat.cache_weights", "1")
    return options


# Overrides


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_a_free_dimension_can_be_fixed(ort, by):
    proto = onnx.load_from_string(MODEL)
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model, options = proto.SerializeToString(), storing(ort)
    check(ort.InferenceSession(model, storing(ort)), X[:2])
    if by == "name":
        options.add_free_dimension_override_by_name("rows", 3)
    else:
        options.add_free_dimension_override_by_denotation("data_batch", 3)
    session = ort.InferenceSession(model, options)
    assert session.get_inputs()[0].shape == [3, 16]
    check(session)
    with pytest.raises(error(ort, "InvalidArgument")):
        check(session, X[:2])
    check(ort.InferenceSession(model, storing(ort)), X[:2])


def test_a_replaced_initializer_never_meets_the_plan_of_another(ort):
    for w in (W, 2 * W, 3 * W):
        options, value = storing(ort), ort.OrtValue.ortvalue_from_numpy(w)
        options.add_initializer("w", value)
        options.add_initializer("meant for another model", value)
        check(ort.InferenceSession(MODEL, options), w=w)
        check(ort.InferenceSession(MODEL, storing(ort)))
    with pytest.raises(RuntimeError, match="already"):
        options.add_initializer("w", value)


def test_external_data_may_come_from_memory(ort, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "data"
    external = {"save_as_external_data": True, "location": data.name, "size_threshold": 0}
    onnx.save(onnx.load_from_string(MODEL), path, **external)
    data.unlink()
    for w in (W, 2 * W):
        options, value = storing(ort), ort.OrtValue.ortvalue_from_numpy(w)
        options.add_external_initializers(["w"], [value])
        check(ort.InferenceSession(path, options), w=w)
        options, contents = storing(ort), w.tobytes()
        options.add_external_initializers_from_files_in_memory(["data"], [contents], [w.nbytes])
        check(ort.InferenceSession(path.read_bytes(), options), w=w)
    options.add_external_initializers(["nonesuch"], [value])
    with pytest.raises(error(ort, "Fail"), match="nonesuch"):
        ort.InferenceSession(path, options)


@pytest.mark.parametrize("wrong", [W[:8], W.astype(np.float16)])
def test_a_replacement_must_fit(wrong):
    options = preheat.SessionOptions()
    options.add_initializer("w", preheat.OrtValue.ortvalue_from_numpy(wrong))
    with pytest.raises(InvalidArgument, match=r"'w' is float32 of shape \(16, 16\)"):
        preheat.InferenceSession(MODEL, options)


def test_the_saved_model_gives_the_same_results(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(MODEL, options)
    check(onnxruntime.InferenceSession(tmp_path / "saved.onnx"))


def test_a_seed_repeats_the_draws(monkeypatch):
    monkeypatch.setattr(rng, "_entropy", rng._entropy)
    model = parse_model("f (float[3, 16] x) => (float[3, 16] y) { y = RandomNormalLike(x) }")
    drawn = []
    for seed in (1, 1, 2):
        preheat.set_seed(seed)
        drawn.append(preheat.InferenceSession(model).run(None, {"x": X})[0].tobytes())
    assert drawn[0] == drawn[1] != drawn[2]


# Calls


def test_terminate_refuses_calls_until_it_is_cleared(ort):
    session, options = ort.InferenceSession(MODEL), ort.RunOptions()
    options.terminate = True
    with pytest.raises(error(ort, "Fail"), match="terminate flag"):
        check(session, options=options)
    options.terminate = False
    check(session, options=options)


def test_terminate_stops_a_call_between_steps(monkeypatch):
    monkeypatch.setattr(command_list, "CHUNK_CYCLES", 0)
    session, options, chunks = preheat.InferenceSession(MODEL), preheat.RunOptions(), []
    pool = session._backend.device.pool

    def run_and_terminate(*chunk):
        chunks.append(chunk)
        options.terminate = True

    with monkeypatch.context() as patch:
        patch.setattr(pool, "run", run_and_terminate)
        with pytest.raises(Fail, match="terminate flag"):
            check(session, options=options)
    assert len(chunks) == 1
    check(session)


def test_run_async_reports_results_and_errors(ort):
    options, replies = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    session.run_async(None, {"x": X}, lambda *reply: replies.put(reply), "good")
    outputs, *rest = replies.get(timeout=60)
    assert_close(outputs, session.run(None, {"x": X}))
    assert rest == ["good", ""]
    session.run_async(["y"], {"x": W[:, :3].copy()}, lambda *reply: replies.put(reply), "bad")
    outputs, data, message = replies.get(timeout=60)
    assert (outputs, data, "16" in message) == ([], "bad", True)


# Profiles and logs


def profiled(ort, folder, providers=None):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "trace")
    return ort.InferenceSession(MODEL, options, providers)


def test_a_profile_is_a_chrome_trace(ort, tmp_path):
    check(session := profiled(ort, tmp_path))
    events = json.loads(Path(session.end_profiling()).read_text())
    names = {event["name"] for event in events}
    assert names >= {"session_initialization", "model_run", "second_kernel_time"}
    assert all(x.keys() == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"} for x in events)
    assert session.get_profiling_start_time_ns() > 0
    assert session.end_profiling() == ""
    check(session)


def test_a_profile_names_the_nodes_of_each_kernel(provider, tmp_path):
    session = profiled(preheat, tmp_path, EXACT[provider])
    for _ in range(3):
        check(session)
    del session
    gc.collect()
    (path,) = tmp_path.iterdir()
    steps = [event for event in json.loads(path.read_text()) if event["cat"] == "Node"]
    found = [(x["name"], x["args"]["op_name"], x["args"]["nodes"]) for x in steps]
    assert found == 3 * [
        ("first_kernel_time", "MatMul+Relu", ["first", "clamp"]),
        ("second_kernel_time", "MatMul", ["second"]),
    ]
    assert all(x["dur"] > 0 and x["args"]["provider"] == provider for x in steps)


def test_severities_filter_messages(monkeypatch, capsys):
    monkeypatch.setattr(logs, "_default", logs._Default())
    options = preheat.SessionOptions(log_severity_level=1, logid="mine")
    with pytest.warns(UserWarning, match="Nonesuch") as caught:
        session = preheat.InferenceSession(MODEL, options, ["Nonesuch"])
    assert caught[0].filename == __file__
    check(session)
    assert [line.split()[:2] for line in capsys.readouterr().err.splitlines()] == [
        ["[I:preheat:mine]", "Compiling"],
        ["[I:preheat:mine]", "Ready"],
    ]
    messages = []
    preheat.set_default_logger_callback(lambda *message: messages.append(message), severity=3)
    check(preheat.InferenceSession(MODEL, providers=["Nonesuch"]))
    check(session, options=preheat.RunOptions(log_severity_level=0, logid="call"))
    assert [message[:3] for message in messages] == [(0, "preheat", "call")]
    with pytest.raises(RuntimeError, match="severity"):
        preheat.set_default_logger_severity(5)


# Providers, subclasses and pickles


def test_what_libraries_read(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    for model, want in ((path, (str(path), None)), (MODEL, (None, MODEL))):
        session = ort.InferenceSession(model, enable_fallback=0, disabled_optimizers=[])
        assert (session._model_path, session._model_bytes) == want
        assert session._providers == [CPU]
        assert session._provider_options == session.get_provider_options() == {CPU: {}}
        assert [x.name for x in session.get_input_memory_infos()] == ["Cpu"]


def test_providers_can_be_changed_and_their_options_given_back(cuda):
    session = preheat.InferenceSession(MODEL)
    session.set_providers([cuda], [{"use_tf32": False}])
    options = session.get_provider_options()
    assert options[cuda].items() >= {"device_id": "0", "use_tf32": "0"}.items()
    session.set_providers(list(options), list(options.values()))
    with pytest.raises(InvalidArgument):
        session.set_providers([(cuda, {"nonesuch": 1})])
    assert (session.get_providers(), session.get_provider_options()) == ([cuda, CPU], options)
    check(session)
    settings = preheat.SessionOptions()
    settings.add_provider(cuda, {"use_tf32": "0"})
    assert preheat.InferenceSession(MODEL, settings).get_provider_options() == options


class Counting(preheat.InferenceSession):
    def __init__(self, path, **kwargs):
        super().__init__(path, **kwargs)
        self.calls = 0

    def run(self, *arguments):
        self.calls += 1
        return super().run(*arguments)


def test_a_subclass_survives_pickling_without_compiling(provider, tmp_path, monkeypatch, builds):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(MODEL)
    options = preheat.SessionOptions()
    options.add_initializer("w", preheat.OrtValue.ortvalue_from_numpy(2 * W))
    options.add_session_config_entry("preheat.cache_weights", "1")
    session = Counting("model.onnx", sess_options=options, providers=EXACT[provider])
    check(session, w=2 * W, options=preheat.RunOptions())
    monkeypatch.chdir(tmp_path.parent)
    twin = pickle.loads(pickle.dumps(session))
    check(twin, w=2 * W)
    assert (type(twin), twin.calls, len(builds)) == (Counting, 2, 1)
    assert twin.get_provider_options() == session.get_provider_options()


def test_a_pickle_holds_the_options_that_the_session_read():
    options = preheat.SessionOptions()
    session = preheat.InferenceSession(MODEL, options)
    options.add_initializer("w", preheat.OrtValue.ortvalue_from_numpy(2 * W))
    check(pickle.loads(pickle.dumps(session)))


def test_outputs_are_asked_for_by_name():
    session = preheat.InferenceSession(MODEL)
    with pytest.raises(TypeError, match=r"must be a list of names, not \[NodeArg"):
        session.run(session.get_outputs(), {})


def test_a_seed_may_be_a_numpy_integer(monkeypatch):
    monkeypatch.setattr(rng, "_entropy", rng._entropy)
    draws = [preheat.set_seed(seed) or rng._entropy(8) for seed in (-3, np.int64(-3))]
    assert draws[0] == draws[1]


def test_a_switch_may_be_given_as_a_number():
    options = preheat.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", 1)
    with pytest.raises(preheat.errors.Fail, match="lists none for a GPU"):
        preheat.InferenceSession(MODEL, options)


def test_a_stream_cannot_be_pickled(fake_driver):
    session = preheat.InferenceSession(MODEL, providers=[(CUDA, {"user_compute_stream": 77})])
    with pytest.raises(TypeError, match="user_compute_stream"):
        pickle.dumps(session)


@pytest.mark.parametrize(
    ("providers", "want"),
    [
        ([CUDA], "float32"),
        ([(CUDA, {"precision": "bfloat16"})], "bfloat16"),
        ([(TENSORRT, {"trt_fp16_enable": True, "trt_bf16_enable": True})], "float16"),
        ([(TENSORRT, {"trt_bf16_enable": 1}), (CUDA, {"precision": "float16"})], "bfloat16"),
    ],
)
def test_half_precision_can_be_asked_for(fake_driver, providers, want):
    session = preheat.InferenceSession(MODEL, providers=providers)
    assert str(session._backend.options.precision) == want


def test_strings_and_sequences_are_warmed_up_and_bound(provider):
    model = parse_model(
        """f (string[n] words, seq(float[?]) parts) => (float[n] y, string[n] same, seq(float[?]) z)
        { y = Cast<to = 1>(words)  same = Identity(words)  z = SequenceInsert(parts, y) }"""
    )
    session = preheat.InferenceSession(model, providers=EXACT[provider])
    with pytest.raises(InvalidArgument, match="value for the input 'parts'"):
        session.warm_up({"words": (2,)})
    session.warm_up({"words": (2,), "parts": [X[0]]})
    binding = session.io_binding()
    binding.bind_cpu_input("words", np.array(["2.5"]))
    binding.bind_cpu_input("parts", [X[0]])
    for name in ("y", "same", "z"):
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    kinds = [value.data_type() for value in binding.get_outputs()]
    assert kinds == ["tensor(float)", "tensor(string)", "seq(tensor(float))"]
    y, same, z = binding.copy_outputs_to_cpu()
    assert (y.tolist(), same.tolist()) == ([2.5], ["2.5"])
    assert_close(z, [X[0], y])
