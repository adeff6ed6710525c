"""Exported models generate what Transformers does, and Whisper what onnxruntime-genai does."""

import json

import numpy as np
import pytest

import preheat.genai as og
from corpus.cases import fetch
from corpus.samples import SENTENCES
from corpus.speech import TEXT
from preheat.genai.audio import read_audio
from tests.support.audio import SPEECH, encode, whisper_model
from tests.support.genai import built, finish, open_model, start

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
exhaustive = pytest.mark.exhaustive

SEARCHES = [
    {},
    {"num_beams": 3, "num_return_sequences": 3},
    {"num_beams": 4, "length_penalty": 2.0, "min_length": 9, "no_repeat_ngram_size": 2},
    {"num_beams": 2, "repetition_penalty": 1.4, "early_stopping": True},
    {"num_beams": 3, "length_penalty": -0.5},
]
SETTINGS = [
    {"early_stopping": "never", "forced_bos_token_id": 0},
    {"renormalize_logits": True, "suppress_tokens": [57], "begin_suppress_tokens": [2, 4]},
    {"bad_words_ids": [[57, 57], [25], [2]], "min_new_tokens": 5},
    {"encoder_no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 2, "forced_bos_token_id": 57},
    {"begin_suppress_tokens": [2, 25, 57], "forced_bos_token_id": 0},
]


def exported(name):
    try:
        return fetch(f"{name}-optimum")
    except ImportError as missing:
        pytest.skip(f"the corpus is not built, and a tool is missing (docs/testing.md): {missing}")


def assert_as_transformers(model, reference, texts, settings=None, **options):
    """One ragged batch of ours, against each text alone. Ours leave out the end of sequence."""
    tokenizer, each = og.Tokenizer(model), options.get("num_return_sequences", 1)
    [end], pad = tokenizer.eos_token_ids, tokenizer.pad_token_id

    def cut(tokens, prompt):
        tokens = list(tokens)
        return tokens[: [*tokens, end].index(end, prompt)]

    is_pair = reference.config.is_encoder_decoder
    for batch in [texts] if is_pair else [[x] for x in texts]:  # Padding counts in max_length.
        generator = start(model, tokenizer.encode_batch(batch), batch_size=len(batch), **options)
        prompt = generator.token_count()
        found = [cut(x, prompt) for x in finish(generator, len(batch) * each)]
        wanted = []
        for ids in (torch.tensor(tokenizer.encode(x)[None]).long() for x in batch):
            given = {"attention_mask": torch.ones_like(ids), "pad_token_id": pad}
            rows = reference.generate(ids, **given, **options, **settings or {})
            wanted += [cut(x, prompt) for x in rows.tolist()]
        assert found == wanted


@pytest.mark.parametrize(
    "family",
    ["bart", *(pytest.param(x, marks=exhaustive) for x in ("marian", "t5", "gpt2", "llama"))],
)
def test_tiny_models_search_as_transformers_does(family):
    model = open_model(folder := exported(f"{family}-tiny"))
    kind = "AutoModelForSeq2SeqLM" if model._model_config.source else "AutoModelForCausalLM"
    reference = getattr(transformers, kind).from_pretrained(folder / "checkpoint")
    texts = ["hello", "a", "Thequickbrownfox", "zebra99"]
    for options in SEARCHES:
        assert_as_transformers(model, reference, texts, max_length=24, **options)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda x: next(iter(x)))
def test_generation_config_is_obeyed_as_transformers_does(settings):
    config = og.Config(folder := exported("bart-tiny"))
    config.clear_providers()
    config.overlay(json.dumps({"generation_config": settings}))
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "checkpoint")
    model, texts = og.Model(config), ["hello", "Thequickbrownfox", "zebra99", "112v11v"]
    for beams in (1, 3):
        own = {k: x for k, x in settings.items() if beams > 1 or k != "early_stopping"}
        assert_as_transformers(model, reference, texts, own, max_length=14, num_beams=beams)


@exhaustive
def test_t5_small_translates_as_transformers_does():
    model = open_model(exported("t5-small"))
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    texts = [f"translate English to German: {x}" for x in SENTENCES]
    for beams in (1, 4):
        assert_as_transformers(model, reference, texts, max_length=64, num_beams=beams)


@exhaustive
def test_bart_large_cnn_summarises_as_transformers_does():
    """With its own settings, which force two tokens and ban repeats."""
    model = open_model(exported("bart-large-cnn"))
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-large-cnn")
    words = TEXT.split()
    assert_as_transformers(model, reference, [" ".join(words[:260]), " ".join(words[260:400])])


@exhaustive
@pytest.mark.parametrize("layout", ["genai", "optimum"])
def test_whisper_tiny_searches_as_its_peer_does(layout):
    """Optimum's folder has a generation_config.json, and so its peer is Transformers."""
    peer = pytest.importorskip("onnxruntime_genai")
    model = whisper_model() if layout == "genai" else open_model(exported("whisper-tiny"))
    theirs = peer.Model(str(built("whisper-tiny-genai")))
    clips = [encode(read_audio(SPEECH)[x]) for x in (slice(40_000), slice(40_000, 130_000))]
    prompts = ["<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"] * 2
    processor, audios = theirs.create_multimodal_processor(), peer.Audios.open_bytes(*clips)
    inputs = processor(prompts, audios=audios)
    arrays = {name: inputs[name].as_numpy().copy() for name in ("input_ids", "audio_features")}

    def search(module, loaded, given, beams):
        params = module.GeneratorParams(loaded)
        params.set_search_options(batch_size=2, num_beams=beams, max_length=40)
        generator = module.Generator(loaded, params)
        generator.set_inputs(given)
        return finish(generator, 2)

    for beams in (1, 4):
        if layout == "genai":
            wanted = search(peer, theirs, processor(prompts, audios=audios), beams)
        else:
            wanted = whisper_in_transformers(arrays, num_beams=beams, max_length=40)
        found = search(og, model, og.NamedTensors(arrays), beams)
        assert all(len(x) > 8 for x in found)
        assert [[x for x in row if x != 50257] for row in found] == [
            [x for x in row if x != 50257] for row in wanted
        ]


def whisper_in_transformers(arrays, **options):
    reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    features, prompt = torch.tensor(arrays["audio_features"]), arrays["input_ids"].astype(np.int64)
    generate = transformers.GenerationMixin.generate
    return generate(reference, features, decoder_input_ids=torch.tensor(prompt), **options).tolist()
