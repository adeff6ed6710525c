"""Generating text from tiny folders, against ONNX Runtime and onnxruntime-genai."""

import copy
import gc
import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import preheat.genai as og
from corpus.cases import LANGUAGE
from corpus.reference import worst_error
from preheat import machine
from preheat.genai.core import kv_cache
from preheat.genai.core.model_runner import ModelRunner
from tests.support.genai import (
    END,
    TINY,
    Reference,
    built,
    edited_graph,
    finish,
    open_model,
    some_tokens,
    start,
    with_float_activations,
    write_concatenating_folder,
    write_folder,
)

SWITCH = 12
PROMPT = some_tokens(6).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tiny"), replace(TINY, layers=2))


@pytest.fixture(scope="module")
def model(folder):
    return open_model(folder)


@pytest.fixture(scope="module")
def long_rope(tmp_path_factory):
    folder = write_folder(
        tmp_path_factory.mktemp("rope"), replace(TINY, rotary_switch=SWITCH, block=0)
    )
    return folder, open_model(folder), Reference(folder)


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("onnxruntime_genai")


@pytest.fixture(scope="module")
def likely(model):
    """Tokens that the model is sure to come to, and which can so stand for an end."""
    (tokens,) = finish(start(model, PROMPT, max_length=16))
    return [END, *tokens[-4::2]]  # An overlay in onnxruntime-genai keeps the folder's own.


def assert_as_fresh(generator, reference, limit=1e-5):
    logits = generator.get_logits()
    assert (logits.dtype, logits.shape[:2]) == (np.float32, (1, 1))
    assert worst_error([logits[0, 0]], [reference(generator.get_sequence(0))]) < limit


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"min_length": 30},
        {"do_sample": True, "top_k": 1},
        {"chunk_size": 4},
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2, "early_stopping": False, "length_penalty": 2.0},
        {"num_beams": 3, "repetition_penalty": 1.5, "min_length": 20},
    ],
    ids=str,
)
@pytest.mark.parametrize("ends", [False, True], ids=["endless", "ending"])
def test_sequences_equal_onnxruntime_genais(folder, peer, likely, options, ends):
    eos = likely if ends else END
    count, options = options.get("num_return_sequences", 1), {"max_length": 40, **options}
    for prompt in (PROMPT, some_tokens(9, seed=1)):
        ours, theirs = (
            finish(start(open_model(folder, og=x, eos_token_id=eos), prompt, x, **options), count)
            for x in (og, peer)
        )
        assert ours == theirs


def test_a_ragged_batch_equals_onnxruntime_genais(folder, peer, likely):
    prompts = [PROMPT, [*PROMPT[:3], END, END, END], [7, *[END] * 5]]
    ours, theirs = (
        finish(
            start(
                open_model(folder, og=x, eos_token_id=likely),
                prompts,
                x,
                batch_size=3,
                max_length=60,
            ),
            3,
        )
        for x in (og, peer)
    )
    assert ours == theirs


@pytest.mark.parametrize("beams", [1, 2])
def test_each_row_of_a_batch_is_as_if_alone(long_rope, beams):
    _, model, _ = long_rope
    prompts = [PROMPT, [*PROMPT[:4], END, END], [END, END, END, *PROMPT[3:]]]
    rows = finish(
        start(model, prompts, batch_size=3, num_beams=beams, max_length=11, chunk_size=2), 3
    )
    for row, prompt in zip(rows, prompts, strict=True):
        bare = [x for x in prompt if x != END]
        (alone,) = finish(start(model, bare, num_beams=beams, max_length=len(bare) + 5))
        assert row == prompt + alone[len(bare) :]


def assert_rows_as_alone(generator, texts, reference):
    for logits, tokens in zip(generator.get_logits(), texts, strict=True):
        assert worst_error([logits[0]], [reference(tokens)]) < 1e-5


@pytest.mark.parametrize(
    ("texts", "is_clear_without_lengths"),
    [
        (["<|end|>ab", "<|end|>cd"], True),
        (["<|end|>a", "<|end|>bcd"], True),
        (["<|end|>a", "bcd"], True),
        (["<|end|>a", "bc"], False),
        (["a<|end|>b", "cd<|end|>ef"], True),
        (["a<|end|>", "bcd<|end|>"], True),
        (["<|end|>", "abc"], True),
        (["a<|end|>", "bcd"], False),
        (["<|end|><|end|>a", "bc<|end|><|end|>"], False),
    ],
    ids=str,
)
def test_an_encoded_batch_may_hold_the_pad_token_as_text(
    folder, model, texts, is_clear_without_lengths
):
    tokenizer, reference = og.Tokenizer(model), Reference(folder)
    batch, rows = tokenizer.encode_batch(texts), list(map(tokenizer.encode, texts))
    array = batch.as_numpy()
    assert type(array) is np.ndarray
    for prompt in [batch, array, copy.deepcopy(batch), array.tolist()][
        : 3 + is_clear_without_lengths
    ]:
        assert_rows_as_alone(start(model, prompt, batch_size=2), rows, reference)
    params = og.GeneratorParams(model)
    params.input_ids = batch
    assert_rows_as_alone(og.Generator(model, params), rows, reference)


@pytest.mark.parametrize(
    ("pad", "prompts", "texts"),
    [
        (END, [[END, END, 5], [END, 6, 7], [8, 9, 10]], [[5], [6, 7], [8, 9, 10]]),
        (END, [[END, 6, 7], [8, 9, 10]], [[6, 7], [8, 9, 10]]),
        (END, [[END, 6, END], [8, 9, END]], [[6, END], [8, 9, END]]),
        (END, [[END, END, 5], [END, 6, 7]], [[END, 5], [END, 6, 7]]),
        (END, [[END, END, END, 5], [END, END, 6, 7]], [[5], [6, 7]]),
        (0, [[0, 5, 6], [7, 8, 9]], [[5, 6], [7, 8, 9]]),
        (-1, [[-1, 5, 6], [7, 8, -1]], [[5, 6], [7, 8]]),
    ],
    ids=["plain", "by one", "ended texts", "first token", "fixed width", "dedicated", "no token"],
)
def test_padding_on_the_left_is_told_apart(folder, pad, prompts, texts):
    generator = start(open_model(folder, pad_token_id=pad), prompts, batch_size=len(prompts))
    assert_rows_as_alone(generator, texts, Reference(folder))


def test_an_encoded_batch_may_be_rearranged(folder, model):
    tokenizer, reference = og.Tokenizer(model), Reference(folder)
    texts = ["a", "bcd"]
    array, rows = tokenizer.encode_batch(texts).as_numpy(), list(map(tokenizer.encode, texts))
    assert_rows_as_alone(start(model, array[::-1], batch_size=2), rows[::-1], reference)
    array[0] = np.roll(array[0], 2)
    assert_rows_as_alone(start(model, array, batch_size=2), rows, reference)


def test_the_logits_output_is_onnxruntime_genais_after_each_call(folder, model, peer):
    pair = start(model, PROMPT), start(open_model(folder, og=peer), PROMPT, peer)
    forced = np.float32(np.arange(TINY.vocabulary) == 9)[None, None]
    for call in (
        lambda x: None,
        lambda x: x.generate_next_token(),
        lambda x: x.generate_next_token(),
        lambda x: x.get_logits(),
        lambda x: x.set_logits(forced),
        lambda x: x.generate_next_token(),
        lambda x: x.get_logits(),  # Without this, the peer's next logits are not a prefill's.
        lambda x: x.append_tokens(np.int32([3, 4, 5])),
        lambda x: x.get_output("present.0.key"),
    ):
        for generator in pair:
            call(generator)
        ours, theirs = (x.get_output("logits") for x in pair)
        assert ours.shape == theirs.shape
        assert worst_error([ours], [theirs]) < 1e-5
    assert pair[0].get_sequence(0).tolist() == pair[1].get_sequence(0).tolist()


def test_a_long_prompt_has_logits_for_every_position(long_rope):
    _, model, reference = long_rope
    tokens = some_tokens(300)
    generator = start(model, tokens)
    (logits,) = generator.get_output("logits")
    assert worst_error([logits], [reference.at_every_position(tokens)]) < 1e-5
    generator.generate_next_token()
    assert_as_fresh(generator, reference)


def test_a_ragged_batchs_logits_lie_where_its_tokens_do(long_rope):
    _, model, reference = long_rope
    prompts = np.array([PROMPT, [*PROMPT[:4], END, END], [END, END, *PROMPT[2:]]])
    generator = start(model, prompts, batch_size=3, chunk_size=4)
    logits = generator.get_output("logits")
    for row, prompt in zip(logits, prompts, strict=True):
        expected = reference.at_every_position(prompt[prompt != END])
        assert worst_error([row[prompt != END], row[-1]], [expected, expected[-1]]) < 1e-5
    generator.generate_next_token()
    texts = [[x for x in generator.get_sequence(row) if x != END] for row in range(3)]
    assert_rows_as_alone(generator, texts, reference)


def test_a_head_that_was_pruned_gives_only_the_last_position(tmp_path):
    with edited_graph(folder := write_folder(tmp_path)) as graph:
        head = graph.node.pop()
        graph.node.append(onnx.helper.make_node("Constant", [], ["end"], value_ints=[-1]))
        graph.node.append(onnx.helper.make_node("Gather", [head.input[0], "end"], ["last"], axis=1))
        graph.node.append(onnx.helper.make_node("MatMul", ["last", head.input[1]], ["logits"]))
    generator = start(open_model(folder), PROMPT)
    np.testing.assert_array_equal(generator.get_output("logits"), generator.get_logits())


def test_a_later_variant_never_has_other_weights(folder, tmp_path, builds, monkeypatch):
    monkeypatch.setenv("PREHEAT_CACHE_DIR", str(tmp_path))  # The shared cache may have the variant.
    own = shutil.copytree(folder, tmp_path / "copy")
    model, data = open_model(own), own / "model.onnx.data"
    (tmp_path / "other").write_bytes(bytes(data.stat().st_size))
    (tmp_path / "other").replace(data)
    builds.clear()
    assert_rows_as_alone(start(model, [[1], [2]], batch_size=2), [[1], [2]], Reference(folder))
    assert builds


def test_a_sliding_window_cache_is_kept_whole(tmp_path):
    """The model builder writes such layers for Gemma."""
    folder = write_folder(tmp_path)

    def set_attribute(name, value):
        with edited_graph(folder) as graph:
            (node,) = (x for x in graph.node if x.op_type == "GroupQueryAttention")
            node.attribute.append(onnx.helper.make_attribute(name, value))

    set_attribute("local_window_size", 4)
    reference = Reference(folder)
    set_attribute("sliding_window_cache", 1)
    generator = start(open_model(folder), some_tokens(11), chunk_size=6)
    for _ in range(3):
        assert_as_fresh(generator, reference)
        generator.generate_next_token()
    generator.rewind_to(2)
    assert_as_fresh(generator, reference)


@pytest.mark.parametrize(
    "options",
    [
        {"webgpu": {"multiRotaryCacheConcatOffset": str(SWITCH)}},
        {"NvTensorRtRtx": {"multi_rotary_cache_concat_offset": str(SWITCH)}},
    ],
    ids=["webgpu", "tensorrt"],
)
def test_a_provider_option_may_say_where_the_rotary_tables_meet(long_rope, tmp_path, options):
    original, _, reference = long_rope
    with edited_graph(folder := shutil.copytree(original, tmp_path / "copy")) as graph:
        (choice,) = (x for x in graph.node if x.op_type == "If")
        short, long = (
            [onnx.numpy_helper.to_array(node.attribute[0].t) for node in branch.g.node]
            for branch in sorted(choice.attribute, key=lambda x: x.name)
        )
        for name, *halves in zip(choice.output, short, long, strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(np.concatenate(halves), name))
        graph.node.remove(choice)
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = [options]
    (folder / "genai_config.json").write_text(json.dumps(config))
    generator = start(open_model(folder), some_tokens(SWITCH - 1))
    for _ in range(4):
        assert_as_fresh(generator, reference)
        generator.generate_next_token()


@pytest.mark.parametrize("pieces", [[SWITCH + 3], [SWITCH, 1], [5, SWITCH], [SWITCH - 2]], ids=str)
def test_logits_are_a_fresh_prefills_however_the_rotary_switch_is_crossed(long_rope, pieces):
    _, model, reference = long_rope
    generator = start(model, some_tokens(pieces[0]), chunk_size=5)
    for count in pieces[1:]:
        generator.append_tokens(some_tokens(count, seed=1))
    for _ in range(5):
        assert_as_fresh(generator, reference)
        generator.generate_next_token()
    generator.rewind_to(SWITCH - 3)
    generator.append_tokens([1])
    assert_as_fresh(generator, reference)


def test_each_row_crosses_the_rotary_switch_at_its_own_length(long_rope):
    _, model, reference = long_rope
    generator = start(model, [PROMPT, [*PROMPT[:4], END, END]], batch_size=2)
    for _ in range(SWITCH):
        generator.generate_next_token()
        texts = [[x for x in generator.get_sequence(row) if x != END] for row in range(2)]
        assert_rows_as_alone(generator, texts, reference)


def test_a_decoder_that_concatenates_its_cache_generates_too(tmp_path):
    folder = write_concatenating_folder(tmp_path)
    model, reference = open_model(folder), Reference(folder)
    generator = start(model, PROMPT, chunk_size=4)
    for _ in range(4):
        generator.generate_next_token()
        assert_as_fresh(generator, reference)
    batch = start(model, [PROMPT, [*PROMPT[:4], END, END]], batch_size=2)
    assert worst_error([batch.get_logits()[1, 0]], [reference(PROMPT[:4])]) < 1e-5


def test_the_cache_grows_and_keeps_its_contents(folder, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_TOKENS", 0)
    generator = start(model := open_model(folder), PROMPT)
    cache = model._core.runner.cache
    small = cache.capacity * cache.block_size
    assert small < TINY.context
    generator.append_tokens(some_tokens(small - len(PROMPT) - 1))
    for _ in range(3):
        generator.generate_next_token()
    assert_as_fresh(generator, Reference(folder))
    assert cache.capacity * cache.block_size > small


def test_appending_after_generating_and_rewinding(folder, model):
    reference, generator = Reference(folder), start(model, PROMPT)
    generator.generate_next_token()
    generator.append_tokens([3, 4])
    assert_as_fresh(generator, reference)
    generator.rewind_to(3)
    generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == [*PROMPT[:4], reference(PROMPT[:4]).argmax()]
    generator.rewind_to(0)
    generator.append_tokens([9])
    assert_as_fresh(generator, reference)
    assert generator.get_output("present.0.key").shape == (1, 1, 1, 32)


@pytest.mark.parametrize("reads_logits", [False, True])
@pytest.mark.parametrize("kept", [4, 5])
def test_the_usual_loop_ends_at_max_length_after_a_rewind(model, kept, reads_logits):
    generator = start(model, PROMPT, max_length=6)
    generator.rewind_to(kept)
    while not generator.is_done():
        if reads_logits:
            generator.get_logits()
        generator.generate_next_token()
    tokens = generator.get_sequence(0).tolist()
    assert (tokens[: kept + 1], len(tokens)) == (PROMPT[: kept + 1], 6)
    assert generator.get_next_tokens().tolist() == tokens[-1:]
    with pytest.raises(RuntimeError, match="reached max_length"):
        generator.generate_next_token()


def test_the_final_end_is_reported_but_not_kept(model):
    generator = start(model, [END, *PROMPT])
    assert not generator.is_done()
    generator.set_logits(np.arange(TINY.vocabulary) == END)
    generator.generate_next_token()
    assert (generator.is_done(), generator.token_count()) == (True, 7)
    assert generator.get_next_tokens().tolist() == [END]
    generator.append_tokens([1])
    assert not generator.is_done()


def test_the_older_forms_give_the_same_tokens(model):
    (expected,) = finish(start(model, PROMPT, max_length=12))
    params = og.GeneratorParams(model)
    params.input_ids = PROMPT
    params.set_search_options(max_length=12)
    params.try_graph_capture_with_max_batch_size(1)
    generator, new = og.Generator(model, params), []
    while not generator.is_done():
        generator.compute_logits()
        new.append(generator.get_output("logits")[0, -1].argmax())
        generator.generate_next_token()
        assert generator.get_next_tokens()[0] == new[-1]
    assert PROMPT + new == expected
    params.input_ids = [PROMPT, PROMPT]
    assert model.generate(params) == [expected, expected]


def probabilities(logits, top_k, top_p, min_p, temperature):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    shares = np.exp((logits[order] - logits.max()) / temperature)
    shares /= shares.sum()
    if 0 < top_p < 1:
        shares[np.cumsum(shares) - shares >= top_p] = 0
    shares[shares < min_p * shares.max()] = 0
    return np.bincount(order, shares / shares.sum(), len(logits))


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "temperature"),
    [
        (4, 0, 0, 1),
        (4, 0.7, 0, 2),
        (50, 0.9, 0, 0.7),
        (50, 0, 0.2, 2),
        (0, 0, 0, 1.5),
        (0, 0, 0.1, 1.5),
        (0, 0.8, 0, 1),
        (0, 0.95, 0.1, 1),
    ],
)
def test_draws_follow_the_distribution(model, top_k, top_p, min_p, temperature):
    rows, steps = 32, 200
    logits = 2.5 * np.random.default_rng(0).standard_normal(TINY.vocabulary)
    logits[END] = -np.inf
    settings = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature}
    generator = start(
        model, [[1]] * rows, batch_size=rows, do_sample=True, random_seed=1, **settings
    )
    counts = np.zeros(TINY.vocabulary)
    for _ in range(steps):
        generator.set_logits(np.tile(logits, (rows, 1)))
        generator.generate_next_token()
        np.add.at(counts, generator.get_next_tokens(), 1)
    expected = probabilities(logits, **settings) * rows * steps
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


def test_a_seed_repeats_a_sample(model):
    first, again, other = (
        finish(start(model, PROMPT, do_sample=True, max_length=30, random_seed=x))
        for x in (1, 1, 2)
    )
    assert first == again != other


def test_a_gpu_generates_as_the_cpu_does_from_one_graph(long_rope, small_gpu, monkeypatch):
    folder, on_cpu, reference = long_rope
    monkeypatch.setattr(kv_cache, "_LEAST_TOKENS", 0)
    model = open_model(folder, "cuda", batching={"block_size": 4})
    assert (model.device_type, on_cpu.device_type) == ("CUDA", "CPU")
    generator = start(model, PROMPT)
    for _ in range(4):
        generator.generate_next_token()
    assert (small_gpu.graphs, small_gpu.replays) == (1, 3)  # The last is for the next token.
    assert_as_fresh(generator, reference)
    generator.append_tokens([1, 2, 3])
    generator.append_tokens([4, 5, 6, 7])  # The cache grows.
    assert_as_fresh(generator, reference)
    for options in (
        {"num_beams": 2},
        {"do_sample": True, "top_k": 3, "top_p": 0.9, "random_seed": 0, "repetition_penalty": 2},
    ):
        ours, theirs = (finish(start(x, PROMPT, max_length=8, **options)) for x in (model, on_cpu))
        assert ours == theirs


def open_on_gpu(folder, **options):
    config = og.Config(folder)
    for key, value in {"use_tf32": 0, **options}.items():
        config.set_provider_option("cuda", key, str(value))
    return og.Model(config)


def test_gpu_mem_limit_covers_the_cache_and_scratch(long_rope, small_gpu):
    folder, _, reference = long_rope

    def held():
        return sum(small_gpu.memory[x].size for x in on_device if x in small_gpu.memory)

    on_device, allocate, peaks = set(), small_gpu.allocate, []

    def counting(size):
        on_device.add(address := allocate(size))
        peaks.append(held())
        return address

    small_gpu.allocate = counting
    open_on_gpu(folder)
    gc.collect()
    limit = max(peaks) + 100_000
    model = open_on_gpu(folder, gpu_mem_limit=limit)
    generator = start(model, PROMPT[:2])
    with pytest.raises(RuntimeError, match=r"too little memory for a KV cache of 392 tokens"):
        generator.append_tokens(some_tokens(390))
    generator.append_tokens(some_tokens(120))  # Its scratch fits only in smaller chunks.
    assert_as_fresh(generator, reference)
    assert max(peaks) <= limit


def test_a_gpu_gives_a_prompts_logits_on_the_users_stream(long_rope, small_gpu, monkeypatch):
    folder, _, reference = long_rope
    model, waits, synchronize = (
        open_on_gpu(folder, user_compute_stream=77),
        [],
        small_gpu.synchronize,
    )
    generator = start(model, PROMPT[:3], num_beams=2)
    expected = reference.at_every_position(PROMPT[:3])
    assert worst_error([generator.get_output("logits")[1]], [expected]) < 1e-5
    for _ in range(2):  # This loads the variant for two beams.
        generator.generate_next_token()
    monkeypatch.setattr(small_gpu, "synchronize", lambda x: (waits.append(x), synchronize(x)))
    for _ in range(3):
        generator.generate_next_token()
    assert waits
    assert all(stream is small_gpu.foreign_streams[77] for stream in waits)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.3},
        {"do_sample": True, "top_k": 0, "top_p": 0.8},
    ],
    ids=str,
)
def test_a_real_gpu_generates_as_the_cpu_does(folder, model, options):
    prompts = [PROMPT, [*PROMPT[:4], END, END]]
    options = {"batch_size": 2, "max_length": 30, "random_seed": 0, **options}
    ours, theirs = (
        finish(start(x, prompts, **options), 2) for x in (open_model(folder, "cuda"), model)
    )
    assert ours == theirs


@pytest.mark.gpu
def test_a_real_gpu_gives_a_prompts_logits(folder):
    tokens = some_tokens(300)
    (logits,) = start(open_model(folder, "cuda"), tokens).get_output("logits")
    assert worst_error([logits], [Reference(folder).at_every_position(tokens)]) < 1e-4


def test_too_little_memory_in_a_container_loses_nothing(folder, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_TOKENS", 0)
    generator = start(open_model(folder), PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "_memory_left", lambda root: [1000])
        with pytest.raises(RuntimeError, match="too little memory for the model's weights"):
            open_model(folder)
        with pytest.raises(RuntimeError, match="too little memory for the logits"):
            generator.get_output("logits")
        with pytest.raises(RuntimeError, match="too little memory for a KV cache of 386 tokens"):
            generator.append_tokens(some_tokens(380))
    assert generator.get_sequence(0).tolist() == PROMPT
    assert_as_fresh(generator, Reference(folder))


@pytest.mark.corpus
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", LANGUAGE)
def test_real_folders_give_onnxruntimes_logits(name, device, tmp_path):
    folder = with_float_activations(built(name), tmp_path / name)
    limit = 1e-2 if name.endswith(("-cuda", "-dml")) else 1e-4
    with np.load(folder / "inputs_0.npz") as feeds:
        tokens = feeds["input_ids"][0]
    reference, generator = Reference(folder), start(open_model(folder, device), tokens[:62])
    for piece in np.split(tokens[62:], [1, 2, 3, 4]):  # The Phi folders switch tables after 64.
        generator.append_tokens(piece)
        assert_as_fresh(generator, reference, limit)


@pytest.mark.corpus
def test_smollm2_answers_sensibly():
    model = open_model(built("smollm2-int4"))
    tokenizer = og.Tokenizer(model)
    question = '[{"role": "user", "content": "What is the capital of France?"}]'
    prompt = tokenizer.encode(tokenizer.apply_chat_template(question))
    (tokens,) = finish(start(model, prompt, max_length=len(prompt) + 20))
    assert "Paris" in tokenizer.decode(tokens[len(prompt) :])


@pytest.mark.parametrize("provider_name", ["cpu", "cuda"])
def test_a_profile_holds_the_kernels_of_every_pass(long_rope, small_gpu, tmp_path, provider_name):
    config = og.Config(long_rope[0])
    options = {"enable_profiling": str(tmp_path / "run")}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    config.clear_providers()
    config.append_provider(provider_name)
    generator = start(og.Model(config), PROMPT[:2], max_length=8)
    generator.generate_next_token()
    del generator
    gc.collect()
    (path,) = tmp_path.glob("run_*.json")
    events = json.loads(path.read_text())
    assert [x["name"] for x in events].count("model_run") == 2
    assert any("attention" in x["args"]["kernel"] for x in events if x["cat"] == "Node")


def test_another_thread_can_stop_a_prompt_and_nothing_is_lost(folder, model, monkeypatch):
    generator, wait = start(model, PROMPT[:2], max_length=16, chunk_size=2), ModelRunner.wait

    def terminating(runner):
        wait(runner)
        generator.set_runtime_option("terminate_session", "1")

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "wait", terminating)
        with pytest.raises(RuntimeError, match="terminated"):
            generator.append_tokens(PROMPT[2:])
    generator.set_runtime_option("terminate_session", "0")
    assert generator.get_sequence(0).tolist() == PROMPT[:2]
    generator.append_tokens(PROMPT[2:])
    assert_as_fresh(generator, Reference(folder))
