"""Whole scripts: two nodes under torchrun, and the example."""

import os
import runpy
import socket
import subprocess
import sys

import pytest
import torch

from tests.support.paths import ROOT
from tests.training import ranks, sharded_ranks
from tests.training.support import TOLERANCE, distance

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def on_two_nodes(module, folder, device):
    """The weights of one process in PyTorch, and those that each of two nodes has saved."""
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    script = ["-m", module.__name__, folder, device]
    nodes = [
        subprocess.Popen(
            [sys.executable, *torchrun.split(), f"--node-rank={rank}", *script],
            cwd=ROOT,
            env={**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        expected = module.train(lambda model: model, slice(None), device)
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    return expected, *(torch.load(folder / f"{rank}.pt") for rank in range(2))


def assert_same_weights(expected, first, second):
    for name, weight in expected.items():
        assert first[name].equal(second[name])
        assert distance(first[name], weight) < TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
def test_two_nodes_end_with_the_weights_of_one_process(tmp_path, device):
    assert_same_weights(*on_two_nodes(ranks, tmp_path, device))


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp2_gives_the_weights_of_one_process_wherever_the_model_is_wrapped(tmp_path, device):
    expected, first, second = on_two_nodes(sharded_ranks, tmp_path, device)
    for order in sharded_ranks.ORDERS:
        assert_same_weights(expected, first[order], second[order])


def test_the_example_trains_and_saves_an_ordinary_model(tmp_path, monkeypatch, capsys):
    pytest.importorskip("accelerate")
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = ["[UNK]", "the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran"]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    (
        tokenizer := tokenizers.Tokenizer(model)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(" ".join(words[1:] * 100))
    options = f"--model {tmp_path} --output {tmp_path / 'out'} --steps 30 --length 16 --rate 0.01"
    monkeypatch.setattr(sys, "argv", ["finetune.py", str(text), *options.split()])
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")
    runpy.run_path(str(ROOT / "examples" / "finetune.py"), run_name="__main__")
    assert "backward preheat" in capsys.readouterr().out
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ids = torch.arange(1, len(words))[None]
    assert tuned(ids).logits.argmax(-1)[0, :-1].equal(ids[0, 1:])
