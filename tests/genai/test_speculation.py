"""Speculation changes how many steps the tokens take, and not the tokens."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest

import preheat.genai as og
from corpus.reference import worst_error
from preheat.errors import Fail
from tests.support.genai import (
    TINY,
    Reference,
    assert_as_alone,
    begin,
    drain,
    finish,
    open_model,
    some_tokens,
    start,
    tokens_of,
    write_folder,
)

PROMPT = some_tokens(5).tolist() * 3
NGRAMS = {"ngram_size": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def model(folder):
    return open_model(folder)


def decoder_of(folder):
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]


@pytest.fixture(scope="module")
def with_draft(folder, tmp_path_factory):
    """Two layers, whose draft model is the first of them."""
    target = write_folder(tmp_path_factory.mktemp("pair"), replace(TINY, layers=2))
    shutil.copytree(folder, target / "draft")
    draft = {"filename": "draft/model.onnx", "num_hidden_layers": 1}
    return target, {"draft": decoder_of(target) | draft}


@pytest.mark.parametrize(
    "speculation",
    [
        NGRAMS,
        {"ngram_size": 3, "ngram_chained_lookup": True, "min_adaptive_k": 1, "cooldown": True},
    ],
    ids=["plain", "adaptive"],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 2, "random_seed": 3}, {"frequency_penalty": 0.2}],
    ids=str,
)
def test_ngrams_give_the_same_tokens(model, speculation, options):
    generator = start(model, PROMPT, speculation=speculation, max_length=200, **options)
    assert finish(generator) == finish(start(model, PROMPT, max_length=200, **options))
    stats = generator.get_speculative_stats()
    assert 0 < stats["draft_tokens_accepted"] < stats["draft_tokens_proposed"]
    assert stats["rounds"] == stats["bonus_tokens"] + stats["correction_tokens"]


def test_greedy_tokens_equal_onnxruntime_genais(folder):
    peer = pytest.importorskip("onnxruntime_genai")
    ours, theirs = (
        finish(start(open_model(folder, og=x), PROMPT, x, speculation=NGRAMS, max_length=100))
        for x in (og, peer)
    )
    assert ours == theirs


def test_the_user_sees_no_token_early(folder, model):
    generator, reference = start(model, PROMPT, speculation=NGRAMS), Reference(folder)
    for count in range(1, 80):
        generator.generate_next_token()
        assert generator.token_count() == len(PROMPT) + count
        assert (
            worst_error([generator.get_logits()[0, 0]], [reference(generator.get_sequence(0))])
            < 1e-5
        )
    assert generator.get_speculative_stats()["draft_tokens_accepted"]


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "random_seed": 0}], ids=str)
def test_a_draft_model_gives_the_same_tokens(folder, model, with_draft, options):
    for plain, pair in (
        (open_model(with_draft[0]), open_model(with_draft[0], **with_draft[1])),
        (model, open_model(folder, draft=decoder_of(folder))),
    ):
        generator = start(pair, PROMPT, max_length=50, **options)
        assert finish(generator) == finish(start(plain, PROMPT, max_length=50, **options))
        assert (stats := generator.get_speculative_stats())["rounds"]
        assert (stats["acceptance_rate"] == 1) == (plain is model)
        del generator
        assert pair._draft_model.core.scheduler.blocks.used == 0


def test_a_draft_model_keeps_the_prefixes_of_different_salts_apart(folder):
    engine = og.Engine(
        pair := open_model(folder, draft=decoder_of(folder), batching={"block_size": 4})
    )
    first_blocks = []
    for salt in "aab":
        (options := og.RequestOptions()).set_cache_salt(salt)
        request = engine.create_request(options=options)
        begin(engine, PROMPT, request=request, max_generated_tokens=4)
        drain(engine)
        first_blocks.append(pair._draft_model._followers[request._sequence].blocks[0])
    assert first_blocks[0] == first_blocks[1] != first_blocks[2]


def test_a_multi_token_prediction_head_is_refused(model):
    with pytest.raises(RuntimeError, match="does not run multi-token prediction heads"):
        og.MtpGenerator(model, model, og.GeneratorParams(model))


def test_an_engine_checks_drafts_from_the_folder_and_from_the_client(folder, model):
    config = og.Config(folder)
    config.clear_providers()
    config.overlay(json.dumps({"speculative": NGRAMS}))
    engine, prompts = og.Engine(og.Model(config)), [PROMPT, PROMPT[1:], PROMPT[:7]]
    requests = [begin(engine, x, max_generated_tokens=60, logprobs=1) for x in prompts]
    events = drain(engine)
    for request, prompt in zip(requests, prompts, strict=True):
        assert_as_alone(prompt, events[request], Reference(folder))
    assert engine.get_speculative_stats()["draft_tokens_accepted"]

    engine, right = og.Engine(model), tokens_of(events[requests[0]])
    request, buffer = begin(engine, PROMPT), engine.create_event_buffer(9)
    engine.run(buffer)
    request.set_draft_tokens([*right[1:3], right[3] ^ 1, right[4]])
    assert tokens_of(engine.run(buffer)) == right[1:4]


@pytest.mark.gpu
def test_a_real_gpu_speculates_as_the_cpu_does(folder, model):
    generator = start(open_model(folder, "cuda"), PROMPT, speculation=NGRAMS, max_length=150)
    assert finish(generator) == finish(start(model, PROMPT, max_length=150))
    assert generator.get_speculative_stats()["draft_tokens_accepted"]


def test_faulty_options_are_explained(model):
    params = og.GeneratorParams(model)
    for options, message in (
        ({"ngram_size": 1}, "must be 2 to 16"),
        ({"max_draft_tokens": 17}, "must be 1 to 16"),
        ({"width": 2}, "no speculative option 'width'"),
    ):
        with pytest.raises(RuntimeError, match=message):
            params.set_speculative_options(**options)
    assert params.get_speculative_options()["max_draft_tokens"] == 4


def test_a_draft_model_that_fails_costs_only_its_drafts(folder, model, monkeypatch):
    fail = mock.Mock(side_effect=Fail("It has too few positions."))
    pair = open_model(folder, draft=decoder_of(folder))
    monkeypatch.setattr(pair._draft_model.core.runner, "start", fail)
    assert finish(start(pair, PROMPT, max_length=20)) == finish(start(model, PROMPT, max_length=20))
    assert fail.called
