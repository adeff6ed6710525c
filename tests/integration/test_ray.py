"""`Predictor`, and the example that uses it, on a local Ray cluster."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from preheat import errors
from preheat.cli import main
from preheat.distributed import Predictor
from tests.support.genai import write_folder
from tests.support.models import CPU, assert_close, noise, open_session, parse_model
from tests.support.paths import ROOT

ENCODER = """
    encoder (int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids)
        => (float[b, s, 16] last_hidden_state) {
        places = Add(input_ids, token_type_ids)
        real = Mul(places, attention_mask)
        word = Gather(words, real)
        mixed = MatMul(word, w)
        last_hidden_state = Tanh(mixed)
    }"""
TOTAL = "summed (float[n] x) => (float total) { total = ReduceSum<keepdims = 0>(x) }"


def write_job(folder):
    """Gives the lines of each file."""
    write_folder(folder)  # For its tokenizer.
    model = parse_model(ENCODER, {"words": noise(260, 24), "w": noise(24, 16, scale=0.2)})
    (folder / "model.onnx").write_bytes(model)
    (folder / "total.onnx").write_bytes(parse_model(TOTAL))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["build", str(folder / "total.onnx"), "-o", str(folder / "total.preheat")])
    (folder / "texts").mkdir()
    texts = {f"{n}.txt": [f"Line {i}{'!' * (i % 7)} of {n}" for i in range(100)] for n in range(4)}
    for name, lines in texts.items():
        (folder / "texts" / name).write_text("\n".join(lines))
    return texts


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_a_cluster_gives_one_process_s_results_though_a_worker_is_killed(tmp_path):
    import pyarrow.parquet

    texts = write_job(tmp_path)
    command = [sys.executable, "-m", "tests.support.ray_job", tmp_path]
    job = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False
    )
    assert job.returncode == 0, job.stderr

    batches = [line.split() for line in (tmp_path / "batches").read_text().splitlines()]
    assert (tmp_path / "killed").exists()
    assert len({worker for worker, _ in batches}) > 1
    assert {has_compiled for _, has_compiled in batches} == {"False"}

    rows = pyarrow.parquet.read_table(tmp_path / "vectors").to_pylist()
    found = sorted((Path(row["path"]).name, row["text"]) for row in rows)
    assert found == sorted((name, line) for name, lines in texts.items() for line in lines)
    session = open_session(tmp_path / "model.onnx", CPU)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for row in rows:
        ids = np.array([tokenizer.encode(row["text"]).ids])
        feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        total = session.run(None, feeds)[0][0].sum(axis=0)
        assert_close(np.array(row["embedding"], np.float32), total / np.linalg.norm(total))


def test_a_predictor_says_what_it_lacks(monkeypatch):
    with pytest.raises(TypeError, match=r"Give what Predictor\.compile returns, not str"):
        Predictor("model.onnx")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(errors.EPFail, match=r"its \[ray\] extra"):
        Predictor.compile(parse_model(TOTAL))
