"""`preheat serve` with real models, and the published clients unchanged."""

import sys

import numpy as np
import pytest
import tokenizers

from benchmarks.server import throughput
from benchmarks.server.harness import events, request, served
from corpus.cases import fetch
from corpus.layout import MODEL, read_inputs
from corpus.reference import reference_outputs, worst_error
from preheat.sources.hub import locate_encoder
from tests.support.genai import TINY, built
from tests.support.serving import published_client

ENCODER = "hf://Xenova/all-MiniLM-L6-v2"
TEXTS = ["A short text.", "A longer one, which falls in another batch. " * 20, "Ça va?"]


def reference_embedding(files, text):
    tokenizer = tokenizers.Tokenizer.from_file(str(files.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids = np.array([tokenizer.encode(text).ids])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    mean = reference_outputs(files.graph, [feeds])[0][0][0].mean(0)
    return mean / np.linalg.norm(mean)


@pytest.mark.corpus
@pytest.mark.long
def test_published_clients_get_right_answers(tmp_path, monkeypatch):
    run_clients = published_client("use_serve.py")
    models = f"chat={built('smollm2-int4')}", f"embed={ENCODER}"
    resnet = fetch("resnet50") / MODEL
    feeds = {name: x[:1] for name, x in read_inputs(resnet.parent)[0].items()}
    np.save(images := tmp_path / "images.npy", *feeds.values())
    monkeypatch.setenv("PREHEAT_API_KEY", "key")
    with served(*models, f"resnet={resnet}", "--device", "cpu") as server:
        openai, langchain, triton = run_clients(server.url, "key", images, *TEXTS)
    assert openai["models"] == ["chat", "embed"]
    assert openai["plain"] == " 5"
    assert openai["texts"] + langchain["texts"] == ["The capital of France is Paris."] * 5
    assert openai["cities"] + langchain["cities"] == ["Paris"] * 4
    assert all(openai["refusals"] + langchain["refusals"] + triton["refusals"] + triton["ready"])
    files = locate_encoder(ENCODER)
    wanted = [reference_embedding(files, x) for x in TEXTS]
    np.testing.assert_allclose(
        [openai["embeddings"], langchain["embeddings"]], [wanted] * 2, atol=1e-5
    )
    (logits,) = reference_outputs(resnet, [feeds])
    assert max(worst_error([np.float32(x)], logits) for x in triton["logits"]) < 1e-4


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_sigterm_drains_a_stream_and_the_benchmark_runs(tmp_path, monkeypatch, capsys):
    folder = throughput.random_phi(tmp_path, TINY)
    body = {"model": "m", "prompt": "a", "max_tokens": 399, "n": 8, "ignore_eos": True}
    with served(f"m={folder}", "--device", "cpu") as (url, process):
        with request(url, "/v1/completions", body | {"stream": True}) as reply:
            process.terminate()
            reasons = [x["choices"][0]["finish_reason"] for x in events(reply)]
        assert (reasons.count("length"), process.wait()) == (8, 0)
    arguments = f"--device cpu --prompt 9 --tokens 5 --repeats 1 --folder {folder}".split()
    monkeypatch.setattr(sys, "argv", ["http", *arguments])
    throughput.main()
    assert "| 8 | The bare engine |" in capsys.readouterr().out
