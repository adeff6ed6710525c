"""An option that would change what a caller gets is honoured or refused, and never ignored."""

import pickle
import re

import numpy as np
import onnx
import pytest

import preheat
from preheat import InferenceSession, SessionOptions, errors
from preheat.api import config_entries, provider_options
from preheat.api.config_entries import DATA_FOLDER, NO_CPU_FALLBACK
from preheat.dtypes import DType
from tests.support.models import CPU, parse_model
from tests.support.paths import ROOT
from tests.support.stored import assert_runs, save_model

NEGATE = parse_model("f (float[n] x) => (float[n] y) { y = Neg(x) }")


def options_with(entries=(), **fields):
    options = SessionOptions(**fields)
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    return options


class TestDataFolder:
    @pytest.mark.parametrize("as_bytes", [False, True])
    def test_it_replaces_the_models_own(self, tmp_path, as_bytes):
        (other := tmp_path / "other").mkdir()
        model = save_model(tmp_path / "m.onnx", external=True)
        save_model(other / "m.onnx", seed=1, external=True)
        assert_runs(InferenceSession(model))
        given = model.read_bytes() if as_bytes else model
        assert_runs(InferenceSession(given, options_with({DATA_FOLDER: str(other)})), seed=1)

    def test_data_cannot_leave_it(self, tmp_path):
        (other := tmp_path / "other").mkdir()
        model = save_model(tmp_path / "m.onnx", external=True)
        options = options_with({DATA_FOLDER: str(other)})
        with pytest.raises(errors.NoSuchFile, match=r"other.w\.bin"):
            InferenceSession(model, options)
        (other / "w.bin").symlink_to(tmp_path / "w.bin")
        with pytest.raises(errors.InvalidGraph, match="outside"):
            InferenceSession(model, options)


class TestNoFallback:
    OPTIONS = options_with({NO_CPU_FALLBACK: "1"})

    def test_the_cpu_is_neither_listed_nor_the_default(self, cuda):
        with pytest.raises(errors.InvalidArgument, match=f"must not list {CPU}"):
            InferenceSession(NEGATE, self.OPTIONS, [cuda, CPU])
        with pytest.raises(errors.Fail, match="lists none for a GPU"):
            InferenceSession(NEGATE, self.OPTIONS)

    def test_a_model_that_stays_on_the_gpu_runs_and_pickles(self, cuda):
        session = pickle.loads(pickle.dumps(InferenceSession(NEGATE, self.OPTIONS, [cuda])))
        assert session.get_providers() == [cuda]
        assert session.run(None, {"x": [1.0]})[0].tolist() == [-1]

    def test_a_host_call_is_refused_even_from_the_cache(self, cuda, tmp_path):
        text = "f (float[n] x) => (int64[1, ?] y) { y = NonZero(x) }"
        (model := tmp_path / "m.onnx").write_bytes(parse_model(text))
        for _ in range(2):
            with pytest.raises(errors.Fail, match=r"NonZero.*runs on the CPU"):
                InferenceSession(model, self.OPTIONS, [cuda])
            InferenceSession(model, providers=[cuda])


@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_deterministic_compute_refuses_only_atomic_float_sums(provider, dtype):
    model = parse_model(f"""f ({dtype}[2] x, int64[3] at, {dtype}[3] more) => ({dtype}[2] y) {{
        y = ScatterElements<reduction="add">(x, at, more)
    }}""")
    options = SessionOptions(use_deterministic_compute=True)
    if dtype == "float" and provider != CPU:
        with pytest.raises(errors.InvalidArgument, match=r"ScatterElements.*no fixed order"):
            InferenceSession(model, options, [provider])
    else:
        feeds = {"x": [1, 1], "at": np.array([0, 0, 1]), "more": [1, 2, 4]}
        assert InferenceSession(model, options, [provider]).run(None, feeds)[0].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("m.ort", {}),
        ("m.onnx", {config_entries.SAVE_FORMAT: "ORT"}),
        ("m.onnx", {config_entries.SAVED_DATA_FILE: "m.data"}),
    ],
)
def test_a_file_is_not_saved_in_another_form_than_was_asked(tmp_path, name, entries):
    with pytest.raises(errors.InvalidArgument, match="preheat cannot"):
        InferenceSession(NEGATE, options_with(entries, optimized_model_filepath=tmp_path / name))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("key", config_entries.REFUSED)
def test_an_entry_that_cannot_be_honoured_is_refused_unless_it_is_off(key):
    options_with({key: "0"})
    with pytest.raises(errors.InvalidArgument, match=re.escape(key)):
        options_with({key: "1"})


def test_the_docs_list_the_entries_that_are_refused():
    page = (ROOT / "docs" / "compatibility.md").read_text("utf-8")
    section = page.split("\n## Configuration entries\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| Refused \|", section, re.MULTILINE)
    when_saving = config_entries.SAVE_FORMAT, config_entries.SAVED_DATA_FILE
    assert {*re.findall("`(.*?)`", "".join(rows))} == {*config_entries.REFUSED, *when_saving}


def test_entries_at_their_defaults_are_accepted():
    entries = {"session.load_model_format": "ONNX", "session.gqa_value_layout": "BNSH"}
    session = InferenceSession(NEGATE, options_with(entries | {"an.unknown.key": "1"}))
    assert session.run(None, {"x": [1.0]})[0].tolist() == [-1]


def test_entries_that_change_no_result_are_accepted():
    entries = {
        "session.intra_op_thread_affinities": "1",
        "session.strict_shape_type_inference": "1",
    }
    session = InferenceSession(NEGATE, options_with(entries, intra_op_num_threads=2))
    assert session.run(None, {"x": [1.0]})[0].tolist() == [-1]


def test_options_inside_a_model_are_refused_only_if_they_are_asked_for(monkeypatch):
    proto = onnx.load_from_string(NEGATE)
    onnx.helper.set_model_props(proto, {"ort_config": '{"session_options": {}}'})
    InferenceSession(NEGATE, read_config_from_model=True)
    InferenceSession(proto.SerializeToString())
    with pytest.raises(errors.InvalidArgument, match="ort_config"):
        InferenceSession(proto.SerializeToString(), read_config_from_model=True)
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    InferenceSession(proto.SerializeToString(), read_config_from_model=False)
    with pytest.raises(errors.InvalidArgument, match="ort_config"):
        InferenceSession(proto.SerializeToString())


def test_a_limit_on_a_shared_allocator_is_refused():
    preheat.OrtArenaCfg(0, -1, -1, -1)
    preheat.OrtArenaCfg({"arena_extend_strategy": 1})
    for settings in (1 << 30, -1, -1, -1), ({"max_mem": 1 << 30},):
        with pytest.raises(errors.InvalidArgument, match="gpu_mem_limit"):
            preheat.OrtArenaCfg(*settings)


@pytest.mark.parametrize(
    ("excluded", "precision"), [("NonZero", DType.FLOAT16), ("NonZero,Conv", DType.FLOAT32)]
)
def test_matmuls_that_tensorrt_must_leave_out_keep_their_precision(excluded, precision):
    given = {"trt_fp16_enable": 1, "trt_op_types_to_exclude": excluded}
    settings = provider_options.read_tensorrt_options(given, provider_options.read_cuda_options({}))
    assert settings.compile.precision is precision
