"""Embeddings: pooled as the folder says, and batched by length."""

import base64
import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import tokenizers

import preheat
from preheat.errors import InvalidArgument
from preheat.serve.embedding_model import EmbeddingModel
from preheat.serve.pooling import Pooling, read_pooling
from preheat.sources.hub import locate_encoder
from tests.support.genai import write_folder
from tests.support.jobs import eventually
from tests.support.serving import LETTERS, PLACES, WORDS, read_reply, write_encoder

ROUTE = "/v1/embeddings"


def expected(text, width=8):
    ids = [1, *map(LETTERS.index, text), 2]
    mean = (WORDS[ids] + PLACES[: len(ids)] + len(ids)).mean(0)[:width]
    return mean / np.linalg.norm(mean)


def embed(client, texts, **options):
    reply = client(ROUTE, {"model": "encoder", "input": texts, **options}).ok
    return [x["embedding"] for x in reply["data"]]


def test_embeddings_are_those_of_each_text_alone(client):
    texts = ["abc", "z" * 30, "", "a[SEP]b", "hello"]
    np.testing.assert_allclose(embed(client, texts), list(map(expected, texts)), atol=1e-6)
    (packed,) = embed(client, [1, 4, 2], encoding_format="base64", dimensions=3)
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(packed), "<f4"), expected("a", 3), atol=1e-6
    )


def test_a_special_token_that_is_also_a_piece_stays_text(tmp_path):
    """As in XLM-RoBERTa's vocabulary."""
    files = locate_encoder(str(write_encoder(tmp_path)))
    tokenizer = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    tokenizer.model = tokenizers.models.Unigram([(x, -1) for x in LETTERS], 3)
    tokenizer.save(path)
    model = EmbeddingModel("encoder", preheat.InferenceSession(files.graph), files, None, 8)
    model.close()
    assert model.encode(["a[SEP]"], None) == [[1, *map(LETTERS.index, "a[SEP]"), 2]]
    assert model.encode(["a[SEP]"], 5) == [[1, *map(LETTERS.index, "a[S"), 2]]


def test_a_text_is_cut_only_on_request(client):
    found = embed(client, ["ab" * 5000], truncate_prompt_tokens=-1)
    found += embed(client, "abcdef", truncate_prompt_tokens=4)
    np.testing.assert_allclose(found, [expected("ab" * 15), expected("ab")], atol=1e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a" * 31, "400 An input has 33 tokens"),
        ("a" * 5000, "400 An input has 5000 characters"),
        ([[9906, 1917]], "400 .*check_embedding_ctx_length=False"),
        ([[]], "400 An input is empty"),
        (["a", 1], "400 .* mixes"),
        (["a"] * 2049, "400 .* may have 2048"),
    ],
)
def test_a_bad_input_is_explained(client, given, message):
    assert re.match(message, client(ROUTE, {"model": "encoder", "input": given}).error)


def test_texts_of_like_length_share_a_batch_across_requests(server, client, gate):
    model, waiting = server.catalog.models["encoder"], []
    gate(model._session, "run")
    for texts in (["a"], ["bc", "d" * 20], ["e" * 19, "f"]):
        waiting.append((texts, client.begin(ROUTE, {"model": "encoder", "input": texts})))
        eventually(lambda: gate.calls and model.batcher.requests == len(waiting))
    gate.open()
    for texts, connection in waiting:
        found = [x["embedding"] for x in read_reply(connection).ok["data"]]
        np.testing.assert_allclose(found, list(map(expected, texts)), atol=1e-6)
    assert [feeds["input_ids"].shape for _, feeds in gate.calls] == [(1, 8), (2, 8), (2, 24)]


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [("cls_token", [2, 1]), ("mean_tokens", [3, 2]), ("max_tokens", [6, 3]), ("lasttoken", [1, 3])],
)
def test_pooling_is_the_folders_and_leaves_out_padding(tmp_path, mode, wanted):
    pooling = read_pooling(write_encoder(tmp_path, mode, ["Transformer", "Pooling"]), "mean")
    hidden = np.array([[2, 6, 1], [1, 3, 99]], np.float32)[..., None]
    assert pooling(hidden, np.array([3, 2])).ravel().tolist() == wanted


def test_pooling_is_never_guessed(tmp_path):
    write_encoder(tmp_path, modules=["Transformer", "Pooling", "Dense"])
    with pytest.raises(InvalidArgument, match="lists Transformer, Pooling, Dense"):
        read_pooling(tmp_path, None)
    (tmp_path / "modules.json").unlink()
    with pytest.raises(InvalidArgument, match="Give --pooling"):
        read_pooling(tmp_path, None)
    assert read_pooling(tmp_path, "cls") == Pooling("cls", normalizes=True)


def test_an_export_on_the_hub_is_pooled_as_its_origin(tmp_path, monkeypatch):
    export = shutil.copytree(write_encoder(tmp_path / "a/origin", "cls_token"), tmp_path / "b/onnx")
    (export / "modules.json").unlink()
    (export / "config.json").write_text('{"_name_or_path": "a/origin"}')

    def files(repo, revision):
        return [x.relative_to(tmp_path / repo).as_posix() for x in (tmp_path / repo).rglob("*.*")]

    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda x, y, revision: tmp_path / x / y)
    found = locate_encoder("hf://b/onnx")
    assert (found.folder, found.graph) == (export, export / "model.onnx")
    assert read_pooling(found.settings, None) == Pooling("cls")
    (export / "genai_config.json").touch()
    assert locate_encoder("hf://b/onnx") is locate_encoder(str(export)) is None
    (export / "genai_config.json").unlink()
    shutil.copy(write_folder(tmp_path / "decoder") / "model.onnx", export)  # It has a KV cache.
    assert locate_encoder("hf://b/onnx") is locate_encoder(str(export)) is None
    (export / "model.onnx").rename(export / "model_q4.onnx")
    (export / "model.onnx").write_text("This one must not decide.")
    assert locate_encoder("hf://b/onnx", "q4") is None
