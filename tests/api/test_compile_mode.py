"""`PREHEAT_COMPILE`, and what the log says of each compilation."""

import numpy as np
import pytest

from preheat import InferenceSession, SessionOptions, cli, errors
from tests.support.models import parse_model

SUM_OVER = """f (float[n, m] x, int64[1] axes) => (float[?] y) {
    y = ReduceSum<keepdims=0>(x, axes)
}"""
BROADCAST = "f (float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }"
PARTITIONED = """f (float[n] x) => (float[?] y) {
    kept = Unique(x)
    y = Neg(kept)
}"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "model.onnx").write_bytes(parse_model(text))
        return path

    return save


def with_mode(mode):
    options = SessionOptions()
    options.add_session_config_entry("preheat.compile", mode)
    return options


def sum_over(session, axis):
    return session.run(None, {"x": X, "axes": np.array([axis], np.int64)})[0].tolist()


def test_a_model_with_no_plan_is_refused_by_name(saved, monkeypatch):
    monkeypatch.setenv("PREHEAT_COMPILE", "never")
    with pytest.raises(errors.Fail, match=r"model\.onnx.*has no stored plan.*'never'"):
        InferenceSession(saved(BROADCAST))


def test_the_entry_overrides_the_variable(saved, monkeypatch):
    path = saved(BROADCAST)
    with pytest.raises(errors.Fail, match="'never'"):
        InferenceSession(path, with_mode("never"))
    monkeypatch.setenv("PREHEAT_COMPILE", "never")
    session = InferenceSession(path, with_mode("wait"))
    assert session.run(None, {"x": X[0], "z": X[1]})[0].tolist() == [3, 5, 7]


def test_a_refused_call_leaves_the_stored_plans_working(saved):
    sum_over(InferenceSession(path := saved(SUM_OVER)), 0)
    session = InferenceSession(path, with_mode("never"))
    with pytest.raises(errors.Fail, match="'axes' has another value"):
        sum_over(session, 1)
    assert sum_over(session, 0) == [3, 5, 7]
    sum_over(InferenceSession(path), 1)
    assert sum_over(session, 1) == [3, 12]


def test_the_guard_that_failed_is_named(saved):
    InferenceSession(path := saved(BROADCAST))
    session = InferenceSession(path, with_mode("never"))
    with pytest.raises(errors.Fail, match=r"the guard `.* == .*` fails"):
        session.run(None, {"x": X[0], "z": X[1, :1]})


def test_a_segment_is_named(saved):
    InferenceSession(path := saved(PARTITIONED))
    session = InferenceSession(path, with_mode("never"))
    with pytest.raises(errors.Fail, match=r"the segment that gives 'y' in .*model\.onnx"):
        session.run(None, {"x": X[1]})
    InferenceSession(path).run(None, {"x": X[1]})
    assert session.run(None, {"x": X[1]})[0].tolist() == [-3, -4, -5]


def test_a_bundle_is_built_and_runs_under_never(saved, monkeypatch, tmp_path):
    path, bundle = saved(BROADCAST), tmp_path / "model.preheat"
    monkeypatch.setenv("PREHEAT_COMPILE", "never")
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["build", str(path), "-o", str(bundle)])
    monkeypatch.setenv("PREHEAT_CACHE_DIR", str(tmp_path / "empty"))
    assert InferenceSession(bundle).run(None, {"x": X[0], "z": X[1]})[0].tolist() == [3, 5, 7]


def test_each_compilation_is_logged_with_its_reason(saved, capsys):
    options = SessionOptions()
    options.log_severity_level = 1
    session = InferenceSession(saved(SUM_OVER), options)
    sum_over(session, 0)
    capsys.readouterr()
    sum_over(session, 1)
    sum_over(session, 0)
    (line,) = capsys.readouterr().err.splitlines()
    assert "model.onnx" in line
    assert "because the input 'axes' has another value" in line


def test_an_unknown_mode_is_refused(saved, monkeypatch):
    with pytest.raises(errors.InvalidArgument, match=r"preheat\.compile must be 'background'"):
        with_mode("later")
    monkeypatch.setenv("PREHEAT_COMPILE", "0")
    with pytest.raises(errors.InvalidArgument, match="PREHEAT_COMPILE must be"):
        InferenceSession(saved(BROADCAST))
