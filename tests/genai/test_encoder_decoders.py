"""Encoder-decoders in the engine, on tiny folders. tests/integration/ has the real models."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import tokenizers

import preheat.genai as og
from preheat.cli import main
from preheat.genai.completion import Completer
from preheat.genai.core import kv_cache
from preheat.genai.core.encoder import Encoder
from preheat.genai.core.model_runner import _beams
from preheat.genai.core.sampler import Sampler
from preheat.genai.core.sequence import Chunk, Sequence, Source, int32s
from preheat.genai.decoding import Decoding, complete, step
from preheat.genai.folder.optimum import as_genai_config
from preheat.genai.options import SearchOptions
from preheat.genai.sampling_params import SamplingParams
from preheat.genai.sources import read_features, read_texts
from preheat.sources.hub import locate_folder
from preheat.sources.optimum_files import Graphs, choose_graphs
from tests.support.genai import (
    END,
    begin,
    drain,
    finish,
    log_softmax,
    open_model,
    start,
    tokens_of,
    write_folder,
)
from tests.support.models import noise
from tests.support.paged import Unedited, described
from tests.support.seq2seq import CHANNELS, FRAMES, PAD, POSITIONS, START, write_encoder_decoder

TEXTS = ["oven", "a", "The quick brown fox jumps", "zebra"]
SMALL_BLOCKS = {"block_size": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_encoder_decoder(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def model(folder):
    return open_model(folder, batching=SMALL_BLOCKS)


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    folder = write_encoder_decoder(tmp_path_factory.mktemp("audio"), audio=True)
    return open_model(folder, batching=SMALL_BLOCKS)


@pytest.fixture(scope="module")
def sources(model):
    return [og.Tokenizer(model).encode(text) for text in TEXTS]


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that is encoded."""
    sizes, encode = [], Encoder.encode

    def counting(self, batch, cache):
        sizes.append(len(batch))
        encode(self, batch, cache)

    monkeypatch.setattr(Encoder, "encode", counting)
    return sizes


def greedy(model, source, prompt=(START,), max_length=16):
    """ONNX Runtime's, without the end of sequence."""
    reference, tokens = Unedited(model._model_config), list(prompt)
    while len(tokens) < max_length and (token := reference(tokens, source)[-1].argmax()) != END:
        tokens.append(int(token))
    return tokens


def bare(rows):
    return [[x for x in row if x not in (END, PAD)] for row in rows]


def with_settings(folder, tmp_path, **generation):
    shutil.copytree(folder, copy := tmp_path / "copy")
    path = copy / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation))
    return copy


def test_a_ragged_batch_gives_each_rows_own_text(model, sources, encoded):
    batch = og.Tokenizer(model).encode_batch(TEXTS[:2] + TEXTS[3:])
    found = bare(finish(start(model, batch, batch_size=3, max_length=16), 3))
    assert found == [greedy(model, x) for x in sources[:2] + sources[3:]]
    assert len({len(x) for x in found}) > 1
    assert encoded == [3]


def test_batches_of_one_shape_share_a_call_until_the_cache_moves(folder):
    model = open_model(folder, batching=SMALL_BLOCKS)
    runner, calls = model._core.runner, []
    for texts in (["zebra", "oven"], ["horse", "a"], ["a", "tiger"]):
        if len(calls) == 2:
            runner.cache.grow(2 * runner.cache.capacity)
        tokenizer = og.Tokenizer(model)
        found = finish(start(model, tokenizer.encode_batch(texts), batch_size=2, max_length=16), 2)
        assert bare(found) == [greedy(model, tokenizer.encode(x)) for x in texts]
        calls += runner.encoder._calls.values()
    assert calls[0] is calls[1] is not calls[2]


def test_a_batch_that_ran_out_of_memory_holds_none_while_its_halves_run(folder, monkeypatch):
    model, fill = open_model(folder), Encoder._fill

    def fill_one_only(encoder, inputs, batch):
        if len(batch) > 1:
            raise MemoryError
        fill(encoder, inputs, batch)

    monkeypatch.setattr(Encoder, "_fill", fill_one_only)
    batch = og.Tokenizer(model).encode_batch(["zebra", "horse"])
    start(model, batch, batch_size=2).generate_next_token()
    assert [shape[0] for shape in model._core.runner.encoder._calls._entries] == [1]


def test_kept_encoder_calls_make_way_when_a_gpu_is_short_of_memory(folder, small_gpu):
    runner = open_model(folder, "cuda")._core.runner
    runner.cache.grow(1)
    runner.encode([Source(np.arange(4, 9), 5, blocks=int32s([0]))])
    allocator = runner._device.allocator
    runner._device.holders.shrink()
    assert not runner.encoder._calls
    assert not allocator._idle


@pytest.mark.parametrize(("free", "stays"), [(1 << 30, True), (1 << 10, False)])
def test_a_large_cache_idles_on_a_gpu_only_if_memory_is_plentiful(
    folder, small_gpu, monkeypatch, free, stays
):
    monkeypatch.setattr(kv_cache, "_ROOMY_BYTES", 1)
    core = open_model(folder, "cuda")._core
    core.runner.cache.grow(1)
    monkeypatch.setattr(small_gpu, "free_and_total_bytes", lambda: (free, 1 << 32))
    core.release([Sequence(SamplingParams(9))])
    assert bool(core.runner.cache.tensors) == stays


def test_beams_share_one_encoding_and_rank_as_if_alone(model, sources, encoded):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_length": 14}
    together = finish(
        start(model, og.Tokenizer(model).encode_batch(TEXTS), batch_size=4, **options), 8
    )
    assert sum(encoded) == 4
    assert together == [x for one in sources for x in finish(start(model, one, **options), 2)]


def test_a_beams_score_is_the_models_own(model):
    """So each beam that was forked has attended to its own past."""
    [source] = read_texts([70, 71, 72, END], 1, model._model_config)
    options = SearchOptions(max_length=14, min_length=12, num_beams=4)
    params = replace(options.sampling_params(model._model_config), renormalizes=False)
    [done] = complete([Decoding(model, [START], source, options, params)])
    text = [START, *done.tokens, *[END] * done.has_ended]
    logits = Unedited(model._model_config)(text[:-1], source.values)
    wanted = sum(log_softmax(row)[token] for row, token in zip(logits, text[1:], strict=True))
    assert done.logprob == pytest.approx(wanted, abs=1e-3)


def test_a_preempted_request_is_encoded_again(folder, model, sources, encoded):
    engine = og.Engine(tight := open_model(folder, batching=SMALL_BLOCKS | {"num_blocks": 12}))
    options = {"max_generated_tokens": 15, "ignore_eos": True}
    requests = [begin(engine, x, **options) for x in sources]
    events = drain(engine)
    assert tight._core.scheduler.preemptions
    assert sum(encoded) > len(sources)
    roomy = og.Engine(model)
    for request, source in zip(requests, sources, strict=True):
        alone = begin(roomy, source, **options)
        assert tokens_of(events[request]) == tokens_of(drain(roomy)[alone])
        request.close()
    assert tight._core.scheduler.blocks.used == 0


@pytest.mark.parametrize("blocks", [13, 24, 400])
def test_beams_survive_eviction_and_cancellation_with_steps_overlapped(
    folder, model, sources, encoded, blocks
):
    """A GPU prepares each step during the one before. So does the CPU here, which is quicker."""
    options = SearchOptions(max_length=19, min_length=11, num_beams=4, no_repeat_ngram_size=3)

    def decoding(loaded, tokens):
        [source] = read_texts(tokens, 1, loaded._model_config)
        params = options.sampling_params(loaded._model_config)
        return Decoding(loaded, [START], source, options, params)

    busy = open_model(folder, batching=SMALL_BLOCKS | {"num_blocks": blocks})
    busy._core._overlaps = True
    decodings = [decoding(busy, x) for x in sources * 2]
    for number in range(9):
        step(decodings[: number // 2 + 2])
    decodings.pop(1).close()
    assert len(list(complete(decodings, at_once=5))) == len(decodings)
    assert (sum(encoded) > 2 * len(sources)) == (blocks < 400)
    for found in decodings:
        [wanted] = complete([decoding(model, found._search.sources[0].values)])
        assert found.tokens == wanted.tokens
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-3)
        found.close()
    busy._core.settle()
    assert busy._core.scheduler.blocks.used == 0


def test_a_beam_step_is_prepared_ahead_and_copies_only_what_differs(folder, sources, monkeypatch):
    options = {"num_beams": 4, "num_return_sequences": 4, "min_length": 40, "max_length": 40}
    wanted = finish(start(model := open_model(folder), sources[2], **options), 4)
    core, scheduled, copied = model._core, [], []
    schedule, copy = core.scheduler.schedule, core.runner.cache.copy
    monkeypatch.setattr(core, "_overlaps", True)
    monkeypatch.setattr(core.scheduler, "schedule", lambda: scheduled.append(1) or schedule())
    monkeypatch.setattr(core.runner.cache, "copy", lambda *x: copied.append(x[2:]) or copy(*x))
    assert finish(start(model, sources[2], **options), 4) == wanted
    assert len(scheduled) == 2
    assert 2 * sum(stop - first for first, stop in copied) < sum(stop for _, stop in copied)


def test_beams_that_join_late_share_the_steps_of_the_others(model, sources, monkeypatch):
    monkeypatch.setattr(model._core, "_overlaps", True)
    options, decodings = SearchOptions(max_length=20, min_length=20, num_beams=2), []
    params = options.sampling_params(model._model_config)
    for tokens in sources:
        [source] = read_texts(tokens, 1, model._model_config)
        decodings.append(Decoding(model, [START], source, options, params))
        for _ in range(3):
            step(decodings)
    assert [x._search.length for x in decodings] == [13, 10, 7, 4]


def test_searches_of_all_kinds_share_overlapped_steps(model, sources, monkeypatch):
    """Their sampler's inputs are then worked out before their tokens are known."""
    kinds = [{"num_beams": x} for x in (4, 2, 4, 1)] + [{"do_sample": True, "temperature": 3}]

    def decodings():
        for number, kind in enumerate(kinds):
            [source] = read_texts(sources[number % len(sources)], 1, model._model_config)
            options = SearchOptions(max_length=16 + number, min_length=9 + number, **kind)
            yield Decoding(
                model, [START], source, options, options.sampling_params(model._model_config)
            )

    alone = [x.tokens for x in complete(decodings(), at_once=1)]
    monkeypatch.setattr(model._core, "_overlaps", True)
    assert len(list(complete(together := list(decodings())))) == len(kinds)
    assert [x.tokens for x in together] == alone


def test_each_turn_has_its_own_source_and_no_cached_prefix(model, sources):
    engine, prompt = og.Engine(model), [START, *range(70, 79)]
    request = engine.create_request()
    for source in sources[:3]:
        options = og.TurnOptions(request)
        options.set_max_generated_tokens(6)
        inputs = og.NamedTensors({"input_ids": source, "decoder_input_ids": prompt})
        request.begin_turn(inputs, options)
        events = drain(engine)[request]
        assert prompt + tokens_of(events) == greedy(model, source, prompt)
        assert events[-1].usage.prompt_tokens == len(source) + len(prompt)


def test_a_rewind_keeps_the_source_unless_it_is_to_the_start(model, sources, encoded):
    whole = finish(generator := start(model, sources[2], min_length=8, max_length=8))
    generator.rewind_to(2)
    assert (finish(generator), encoded) == (whole, [1])
    wanted = Unedited(model._model_config)(whole[0], sources[2])[-1]
    np.testing.assert_allclose(generator.get_logits()[0, 0], wanted, atol=1e-4)
    with pytest.raises(RuntimeError, match="has its source already"):
        generator.append_tokens(sources[0])
    generator.rewind_to(0)
    generator.append_tokens(sources[0])
    assert finish(generator) == finish(start(model, sources[0], min_length=8, max_length=8))


def test_the_fake_gpu_gives_the_cpus_beams(folder, model, small_gpu):
    on_gpu, batch = open_model(folder, "cuda"), og.Tokenizer(model).encode_batch(TEXTS[:2])
    options = {"batch_size": 2, "num_beams": 2, "num_return_sequences": 2, "max_length": 5}
    assert finish(start(on_gpu, batch, **options), 4) == finish(start(model, batch, **options), 4)
    [variant] = on_gpu._core.runner.cache.copies._program.variants
    assert len(variant.plan.in_place) == len(variant.plan.steps) == 2


@pytest.mark.parametrize(
    ("runs", "beams"),
    [([4, 4], 4), ([4, 2], 2), ([5], 5), ([4, 1], 1), ([12], 6), ([16, 8], 8), ([11], 1)],
)
def test_a_run_of_rows_never_spans_two_sources(runs, beams):
    sources = [x for count in runs for x in [Source(np.zeros(1), 1)] * count]
    assert _beams([Chunk(Sequence(SamplingParams(9), source=x), 0, 1) for x in sources]) == beams


def check_beams_on_gpu(folder, dtype, searches):
    """Each search is a count of beams, and the lengths of its sources."""
    longest = max(max(lengths) for _, lengths in searches)
    for name in {dtype, "float32"}:
        (folder / name).mkdir()
        write_encoder_decoder(folder / name, dtype=name, positions=longest)
    model = open_model(folder / dtype, "cuda")
    reference = Unedited(open_model(folder / "float32")._model_config)
    engine, random = model._core.network.decoder.engine, np.random.default_rng(0)
    model._core.network.warm_up(model._core.network.decoder)
    variants = len(engine.variants)
    for beams, lengths in searches:
        texts = [random.integers(4, END, n) for n in lengths]
        batch = np.array([np.pad(x, (0, longest - len(x)), constant_values=PAD) for x in texts])
        generator = start(model, batch, batch_size=len(texts), num_beams=beams, min_length=9)
        generator.generate_next_token()
        found = generator.get_logits()[:, 0]
        rows = enumerate(generator._search.tokens[:, :2].tolist())
        wanted = [reference(tokens, texts[row // beams])[-1] for row, tokens in rows]
        np.testing.assert_allclose(found, wanted, atol=1e-3 if dtype == "float32" else 0.06)
    assert {x.beams for x in model._core.runner._buffers._entries} >= {
        x for x, _ in searches if x < 9
    }
    assert len(engine.variants) == variants


@pytest.mark.integration
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sources_beams_attend_together_on_the_fake_gpu(tmp_path, small_gpu, dtype):
    """Six rows are padded to eight, so the third run of three is padding and is cut short."""
    check_beams_on_gpu(tmp_path, dtype, [(3, [200, 5]), (1, [3, 9])])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sources_beams_attend_together_on_a_gpu(tmp_path, dtype):
    searches = [(beams, [1500, 1, 65]) for beams in (1, 2, 3, 5, 8, 12)]
    check_beams_on_gpu(tmp_path, dtype, [*searches, (4, [1500]), (4, range(8, 520, 16))])


@pytest.mark.gpu
def test_a_replayed_encoder_reads_each_batchs_own_features(listener):
    on_gpu = open_model(listener._model_config.folder, "cuda")
    params = og.GeneratorParams(on_gpu)
    params.set_search_options(batch_size=2, max_length=4)
    for features in noise(4, 2, CHANNELS, FRAMES):
        generator = og.Generator(on_gpu, params)
        generator.set_inputs({"audio_features": features, "input_ids": [[START]] * 2})
        wanted = [Unedited(listener._model_config)([START], x) for x in features]
        np.testing.assert_allclose(generator.get_logits(), wanted, atol=1e-3)


@pytest.mark.parametrize("vocabulary", [5001, pytest.param(51866, marks=pytest.mark.gpu)])
def test_a_gpu_normalises_long_rows_in_runs(folder, cuda, vocabulary):
    logits, asks = noise(3, vocabulary, scale=9), np.array([[True], [True], [False]])
    logits[1, :4200] = -np.inf
    sampler = Sampler(described(folder, "cuda")[1], vocabulary)
    [found] = sampler.program("normalize").run({"logits": logits, "is_normalized": asks})
    np.testing.assert_allclose(found, [*map(log_softmax, logits[:2]), logits[2]], atol=2e-5)


def test_generation_config_forces_and_bans_tokens(folder, model, sources, tmp_path):
    plain = greedy(model, sources[2], (START, 5), 4)
    settings = {"forced_bos_token_id": 5, "forced_eos_token_id": END, "min_new_tokens": 9}
    settings |= {"max_new_tokens": 9, "suppress_tokens": [*range(64, 70), 10**6]}
    settings |= {"bad_words_ids": [[5, plain[2]], [END], [70]]}
    obedient = open_model(with_settings(folder, tmp_path, **settings), batching=SMALL_BLOCKS)
    for beams in (1, 2):
        [text] = finish(generator := start(obedient, sources[2], num_beams=beams))
        assert (text[:2], len(text)) == ([START, 5], 9)
        assert text[2] != plain[2]
        assert min(text[2:]) > 70
        assert beams > 1 or generator.get_next_tokens() == [END]
    assert len(finish(start(obedient, sources[2], max_length=5))[0]) == 4


def test_an_end_that_a_forced_token_rules_out_is_no_hypothesis(folder, sources, tmp_path):
    model = open_model(with_settings(folder, tmp_path, forced_bos_token_id=5))
    for source in sources:
        generator = start(model, source, num_beams=32, early_stopping=True)
        generator.generate_next_token()
        assert not any(x.has_ended for x in generator._search.hypotheses(0))
        assert not generator._search._scorers[0]._ended


@pytest.mark.parametrize(
    ("settings", "changes", "is_moot"),
    [
        ({"num_beam_groups": 2}, {"num_beams": 2}, {}),
        ({"typical_p": 0.5}, {"do_sample": True}, {"num_beams": 2}),
        ({"penalty_alpha": 0.6}, {}, {"do_sample": True}),
        ({"stop_strings": ["A"]}, {}, None),
    ],
    ids=lambda x: next(iter(x or [""])),
)
def test_a_setting_that_preheat_lacks_is_refused_where_it_matters(
    folder, sources, tmp_path, settings, changes, is_moot
):
    harmless = {"use_cache": False, "guidance_scale": 1.0, "top_h": None, "a_new_key": 3}
    copy, [name] = with_settings(folder, tmp_path, **settings, **harmless), settings
    with pytest.raises(RuntimeError, match=f"asks for {name}, which .* `--ignore {name}`"):
        start(model := open_model(copy), sources[0], **changes)
    if is_moot is not None:
        assert start(model, sources[0], **is_moot).token_count() == 1
    (config := og.Config(copy, ignore=[name])).clear_providers()
    assert start(og.Model(config), sources[0], **changes).token_count() == 1


def test_a_mistyped_setting_cannot_be_ignored(folder, tmp_path):
    copy = with_settings(folder, tmp_path, a_new_key=3)
    og.Config(copy, ignore=["a_new_key", "stop_strings"])
    with pytest.raises(RuntimeError, match=r"Cannot ignore 'num_beam'.*mean 'num_beams'"):
        og.Config(copy, ignore=["num_beam"])


def test_settings_are_read_as_transformers_reads_them(folder, tmp_path):
    copy = with_settings(folder, tmp_path, min_p=0.25, min_length=9, min_new_tokens=2)
    options = og.GeneratorParams(open_model(copy)).get_search_options()
    assert (options["min_p"], options["min_length"]) == (0.25, 0)
    older = json.loads((copy / "config.json").read_text()) | {"eos_token_id": END}
    older |= {"bos_token_id": 5, "force_bos_token_to_be_generated": True}
    (copy / "config.json").write_text(json.dumps(older))
    (copy / "generation_config.json").unlink()
    assert finish(start(open_model(copy), [70, END], max_length=2)) == [[5, 5]]


def test_mpts_names_for_its_sizes_are_known(tmp_path):
    sizes = {"d_model": 64, "n_heads": 4, "n_layers": 3, "max_seq_len": 160, "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    found = as_genai_config(tmp_path, Graphs("model.onnx"), set())["model"]
    assert found["context_length"] == 160
    assert (found["decoder"]["num_hidden_layers"], found["decoder"]["head_size"]) == (3, 16)


def test_features_come_through_set_inputs(listener):
    features, prompt = noise(2, CHANNELS, FRAMES), [START, 70, 71]
    params = og.GeneratorParams(listener)
    params.set_search_options(batch_size=2, max_length=10)
    at_once, in_parts = og.Generator(listener, params), og.Generator(listener, params)
    at_once.set_inputs(og.NamedTensors({"audio_features": features, "input_ids": [prompt] * 2}))
    in_parts.set_model_input("audio_features", features)
    in_parts.append_tokens([prompt] * 2)
    wanted = [greedy(listener, x, prompt, 10) for x in features]
    assert bare(finish(at_once, 2)) == bare(finish(in_parts, 2)) == wanted


def test_pooled_tokens_compete_as_one(listener, encoded):
    config, options = listener._model_config, SearchOptions(max_length=2)
    [source] = read_features(noise(1, CHANNELS, FRAMES), config)
    odds = np.exp(log_softmax(Unedited(config)([START], source.values)[0]))
    firsts = range(64, 91)
    each = (
        replace(options.sampling_params(config), pooled_from=x, eos=frozenset()) for x in firsts
    )
    decodings = [Decoding(listener, [START], source, options, x) for x in each]
    assert len(list(complete(decodings, at_once=4))) == len(firsts)
    starts = [x * (odds[x:].sum() > odds[:x].max()) for x in firsts]
    assert [x.tokens for x in decodings] == [[x + odds[x:].argmax()] for x in starts]
    assert len({x.tokens[0] for x in decodings}) > 1
    assert encoded == [1]


@pytest.mark.parametrize(
    ("is_audio", "inputs", "message"),
    [
        (False, {"input_ids": [70] * 49}, "49 tokens, but the model reads 48"),
        (False, {"input_ids": [70], "attention_mask": [0]}, "a 1 in every row"),
        (False, {"audio_features": [[[1.0]]]}, "no input 'audio_features'"),
        (True, {"input_ids": [START]}, "needs audio_features"),
        (True, {"input_ids": [START], "audio_features": np.ones((4, 12))}, "must be floats of"),
        (True, {"input_ids": [START], "audio_features": np.ones((2, 4, 12))}, "2 recordings"),
        (True, {"input_ids": [START], "audio_features": np.ones((1, 5, 12))}, "input_features"),
        (True, {"input_ids": [START], "audio_features": np.full((1, 4, 12), np.nan)}, "NaN"),
        (True, {"input_ids": [START], "audio_features": np.float16([[[1, -np.inf]]])}, "infinity"),
        (True, {"input_ids": [START], "audio_features": np.float16([[[np.nan, 1]]])}, "NaN"),
    ],
)
def test_bad_inputs_are_named(model, listener, is_audio, inputs, message):
    chosen = listener if is_audio else model
    with pytest.raises(RuntimeError, match=message):
        og.Generator(chosen, og.GeneratorParams(chosen)).set_inputs(og.NamedTensors(inputs))


HUB = [
    *("config.json", "tokenizer.json", "model.safetensors", "onnx/encoder_model.onnx"),
    *(f"onnx/decoder_model_merged{x}.onnx" for x in ("", "_q4", "_q4f16", "_fp16")),
    *("onnx/decoder_model_merged_q4.onnx_data", "onnx/encoder_model_fp16.onnx"),
    *("onnx/decoder_model.onnx", "onnx/decoder_with_past_model.onnx"),
]


def test_graphs_are_chosen_by_their_weights():
    merged, encoder = "onnx/decoder_model_merged{}.onnx", "onnx/encoder_model{}.onnx"
    for weights, own, encoders in ((None, "", ""), ("fp16", "_fp16", "_fp16"), ("q4", "_q4", "")):
        wanted = Graphs(merged.format(own), encoder.format(encoders), merged.format(own))
        assert choose_graphs(HUB, weights, "It") == wanted
    assert choose_graphs(["model_int8.onnx"], None, "It") == Graphs("model_int8.onnx")
    assert choose_graphs(["encoder_model.onnx", "decoder_model.onnx"], None, "It") is None
    with pytest.raises(RuntimeError, match=r"no graphs in 'q8'\. It has: fp32, fp16, q4, q4f16"):
        choose_graphs(HUB, "q8", "It")


def test_only_the_chosen_graphs_are_downloaded(tmp_path, monkeypatch):
    asked = []

    def download(repo, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: HUB)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert locate_folder("hf://a/b", on_gpu=False, weights="q4") == tmp_path
    graphs = ["decoder_model_merged_q4.onnx", "decoder_model_merged_q4.onnx_data"]
    assert asked == [*HUB[:2], *(f"onnx/{x}" for x in (*graphs, "encoder_model.onnx"))]


def generate(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["generate", *map(str, arguments), "--device", "cpu"])
    return stopped.value.code


def test_the_command_gives_a_line_for_each_line(folder, model, sources, tmp_path, capsys):
    lines = [f" {TEXTS[0]}\t ", "", *TEXTS[1:]]
    (file := tmp_path / "lines.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert generate(folder, "--file", file, "--beams", 2, "--batch-size", 3, "--max-tokens", 9) == 0
    texts = [finish(start(model, x, num_beams=2, max_length=10))[0] for x in sources]
    wanted = og.Tokenizer(model).decode_batch(texts)
    assert capsys.readouterr().out.splitlines() == [wanted[0], "", *wanted[1:]]

    file.write_text("short\n" + "long" * 20)
    assert "Line 2 of" in generate(folder, "--file", file)
    assert not capsys.readouterr().out
    assert generate(folder, "long" * 20, "--truncate", "--max-tokens", 1) == 0
    assert "reached the limit" in capsys.readouterr().err
    file.write_bytes("text".encode("utf-16"))
    assert "is not UTF-8" in generate(folder, "--file", file)
    file.unlink()
    assert generate(folder, "--file", file) == f"Error: {file}: No such file or directory."
    assert generate(folder) == generate(folder, "a", "--beams", 2, "--temperature", 1) == 2


def test_truncation_keeps_special_tokens_and_room_for_a_result(model, tmp_path):
    completer = Completer(model, og.GeneratorParams(model), 5)
    assert completer.encode("a" + "b" * 99, truncates=True) == completer.encode(
        "a" + "b" * (POSITIONS - 2), truncates=False
    )
    path = str(write_folder(tmp_path) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|end|> $A", special_tokens=[("<|end|>", END)]
    )
    tokenizer.save(path)
    decoder = open_model(tmp_path, context_length=20)
    (params := og.GeneratorParams(decoder)).set_search_options(max_length=0)
    for max_tokens, kept in ((5, 14), (None, 9)):
        found = Completer(decoder, params, max_tokens).encode("b" * 99 + "a", truncates=True)
        assert found == tokenizer.encode("b" * (kept - 1) + "a").ids
