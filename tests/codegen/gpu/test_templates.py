"""Each template, in each float type and size class. This is the file to run under a sanitizer."""

import numpy as np
import pytest

from preheat.compiler.schedule import schedule
from tests.support.isolated import run_every_size_class
from tests.support.layers import FLOATS, LAYERS
from tests.support.models import assert_close, noise, parse_model, reference
from tests.support.oracle import run_oracle
from tests.support.templates import ROUNDING, check
from tests.support.tuning import EXHAUSTIVE, session_with


@pytest.mark.parametrize("name", LAYERS)
def test_oracle_matches_onnx_runtime(name):
    model = LAYERS[name].model()
    for feeds in LAYERS[name].calls():
        assert_close(run_oracle(model, feeds), reference(model, feeds), ROUNDING["float32"])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LAYERS)
def test_kernels_match_oracle(cuda, name, dtype):
    check(name, dtype, ROUNDING[dtype])


@pytest.mark.parametrize(
    "name", ["dense", "batched-matmul", "conv", "sliced-conv", "stem-conv", "attention"]
)
def test_tf32_kernels_match_oracle(cuda, tf32_at_any_size, name):
    check(name, "float32", ROUNDING["tf32"], use_tf32=True)


@pytest.mark.parametrize("name", ["pointwise", "embedding", "long-softmax", "column-mean", "pool"])
def test_every_candidate_of_a_search_passes_its_check(cuda, name):
    model = LAYERS[name].model("float16")
    feeds = max(LAYERS[name].calls("float16"), key=lambda call: sum(x.size for x in call.values()))
    session = session_with(EXHAUSTIVE, cuda, model)
    session._backend.observe = (tasks := []).append
    assert_close(session.run(None, feeds), run_oracle(model, feeds), ROUNDING["float16"])
    assert max(len(task.outcome.seconds) for task in tasks) > 2
    assert not any(task.outcome.rejected for task in tasks)


@pytest.mark.parametrize("name", ["pointwise", "embedding", "long-softmax", "conv", "attention"])
def test_64_bit_offsets_match_oracle(cuda, name, monkeypatch):
    monkeypatch.setattr(schedule, "INT32_INDEX_LIMIT", -1)
    check(name, "float32", ROUNDING["float32"])


@pytest.mark.parametrize("view", ["Unsqueeze(r, axis)", "Transpose(r)"])
def test_a_matmul_stays_inside_a_stored_view_of_a_padded_operand(cuda, view):
    """`r` is padded to whole vectors, but the matmul reads `x`, which is an output and is not."""
    text = f"""g (float16[3, 257] a) => (float16[] x, float16[] y) {{
        r = Relu(a)  x = {view}  y = MatMul(x, w)
    }}"""
    w = noise(3 if "Transpose" in view else 257, 128, dtype=np.float16, scale=0.06)
    model, a = parse_model(text, {"w": w, "axis": [0]}), noise(3, 257, dtype=np.float16)
    a[1, 0] = np.nan
    for feeds, outputs in run_every_size_class(model, [{"a": a}]):
        assert_close(outputs, run_oracle(model, feeds), ROUNDING["float16"])
