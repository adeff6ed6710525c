"""Tiny GenAI folders, and ONNX Runtime's logits for them."""

import collections
import contextlib
import json

import numpy as np
import onnx
import pytest
import tokenizers

import preheat.genai
from corpus.cases import location
from corpus.random_phi import Phi
from corpus.reference import reference_session
from tests.support.models import noise

SPECIAL = ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
END = 256
ALL_OF_CHURN = {"prefix hit", "cancellation", "closing", "preemption"}
TINY = Phi(
    layers=1,
    heads=2,
    kv_heads=1,
    head_size=32,
    inner=64,
    vocabulary=260,
    block=32,
    context=400,
    eos=(END,),
    dtype=np.float32,
)
TEMPLATE = (
    "{% for x in messages %}<|{{ x.role }}|>{{ x.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_folder(folder, phi=TINY):
    """A GenAI folder of random weights, whose tokenizer has a token for each byte."""
    phi.write(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": {"content": "<|end|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_concatenating_folder(folder):
    """A folder whose Attention concatenates its KV cache. RoPE switches tables at 8 tokens."""
    write_folder(folder)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 23]>
        decoder (int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids,
                 float[b, 1, p, 32] "past_key_values.0.key",
                 float[b, 1, p, 32] "past_key_values.0.value")
            => (float[b, s, 260] logits, float[b, 1, t, 32] "present.0.key",
                float[b, 1, t, 32] "present.0.value")
            <int64[2] axes = {1, 2}, int64[1] one = {1}, int64 switch = {8}> {
            highest = ReduceMax<keepdims = 0>(position_ids)
            is_long = GreaterOrEqual(highest, switch)
            flag = Cast<to = 7>(is_long)
            offset = Mul(flag, switch)
            rows = Add(offset, position_ids)
            word = Gather(words, input_ids)
            place = Gather(places, rows)
            x = Add(word, place)
            is_real = Cast<to = 9>(attention_mask)
            row = Unsqueeze(is_real, axes)
            count = Shape<start = 1>(input_ids)
            shape = Concat<axis = 0>(count, one)
            mask = Expand(row, shape)
            y, "present.0.key", "present.0.value" =
                Attention<is_causal = 1, q_num_heads = 1, kv_num_heads = 1>
                (x, x, word, mask, "past_key_values.0.key", "past_key_values.0.value")
            logits = MatMul(y, head)
        }""")
    for name, shape in {"words": (260, 32), "places": (408, 32), "head": (32, 260)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise(*shape, scale=0.5), name))
    onnx.save(model, folder / "model.onnx")
    return folder


def write_sentencepiece_tokenizer(folder, *, dummy_prefix):
    """A tokenizer like Llama's and Phi-3's or, without the dummy prefix, like Gemma's."""
    decoders, normalizers = tokenizers.decoders, tokenizers.normalizers
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{x:02X}>" for x in range(256)), *"▁ab", "▁a", "▁b"]
    vocabulary, merges = {x: n for n, x in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * dummy_prefix + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * dummy_prefix)
    tokenizer.add_special_tokens([*pieces[:3], "<|user|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer" if dummy_prefix else "GemmaTokenizer",
        "clean_up_tokenization_spaces": False,
        **dict(zip(("unk_token", "bos_token", "eos_token"), pieces, strict=False)),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@contextlib.contextmanager
def edited_graph(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    yield model.graph
    onnx.save(model, folder / "model.onnx")


def open_model(folder, provider="cpu", og=preheat.genai, batching=None, **overlay):
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": overlay}))
    if batching:
        config.overlay(json.dumps({"engine": {"dynamic_batching": batching}}))
    config.clear_providers()
    if provider != "cpu":
        config.set_provider_option(provider, "use_tf32", "0")
    return og.Model(config)


def start(
    model, prompt, og=preheat.genai, guidance=None, speculation=None, adapter=None, **options
):
    params = og.GeneratorParams(model)
    if guidance:
        params.set_guidance(*guidance)
    if speculation:
        params.set_speculative_options(**speculation)
    params.set_search_options(**options)
    generator = og.Generator(model, params)
    if adapter:
        generator.set_active_adapter(*adapter)
    is_batch = isinstance(prompt, og.Tensor)
    generator.append_tokens(prompt if is_batch else np.asarray(prompt, np.int32))
    return generator


def finish(generator, sequences=1):
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(index).tolist() for index in range(sequences)]


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count)


class Reference:
    """ONNX Runtime's logits for the last of some tokens, from a fresh prefill."""

    def __init__(self, folder):
        self._session = reference_session(folder / "model.onnx", threads=1)
        self._decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]

    def __call__(self, tokens):
        return self.at_every_position(tokens)[-1]

    def at_every_position(self, tokens):
        ids = np.array([tokens], np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        given["position_ids"] = np.arange(ids.size)[None]
        shape = (1, self._decoder["num_key_value_heads"], 0, self._decoder["head_size"])
        feeds = {
            x.name: given.get(x.name, np.zeros(shape, "f2" if "float16" in x.type else "f4"))
            for x in self._session.get_inputs()
        }
        return self._session.run(["logits"], feeds)[0][0].astype(np.float32)


def built(name):
    if not location(name).exists():
        pytest.skip(f"it is built only on request: python -m corpus {name}")
    return location(name)


def with_float_activations(folder, target):
    """A copy of the folder at `accuracy_level=1`, which keeps activations in floats."""
    target.mkdir()
    for path in folder.iterdir():
        if path.name != "model.onnx":
            (target / path.name).write_bytes(path.read_bytes())
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    onnx.save(model, target / "model.onnx")
    return target


def begin(engine, prompt, og=preheat.genai, request=None, **options):
    """A request with a turn going. Each option is named as its setter is, less `set_`."""
    request = request or engine.create_request()
    turn = og.TurnOptions(request)
    for name, value in options.items():
        getattr(turn, f"set_{name}")(*value if isinstance(value, tuple) else (value,))
    request.begin_turn(np.asarray(prompt, np.int32), turn)
    return request


def drain(engine, capacity=64):
    """Runs the engine until it has nothing to do. Gives each request's events."""
    events, buffer = collections.defaultdict(list), engine.create_event_buffer(capacity)
    while engine.has_pending_requests():
        for event in engine.run(buffer):
            events[event.request].append(event)
    return events


def tokens_of(events):
    return [x.token for x in events if x.token is not None]


def log_softmax(logits):
    return logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())


def assert_as_alone(prompt, events, reference):
    """Each event's log-probabilities are those of a fresh prefill in ONNX Runtime."""
    text = list(prompt)
    for event in (x for x in events if x.token is not None):
        wanted = log_softmax(reference(text))
        found = {event.token: event.logprob, **event.top_logprobs}
        np.testing.assert_allclose(list(found.values()), wanted[list(found)], atol=2e-4)
        assert list(event.top_logprobs) == np.argsort(-wanted)[: len(event.top_logprobs)].tolist()
        text.append(event.token)


def churn(model, reference, requests, adapted=()):
    """Random arrivals, with shared prefixes and any sampling. Some are cancelled or closed.

    Each of `adapted` is a turn's options and its reference. Gives the set of what came to pass.
    """
    engine, random = preheat.genai.Engine(model), np.random.default_rng(0)
    kinds, reasons = [({}, reference), *adapted], preheat.genai.FinishReason
    buffer, events = engine.create_event_buffer(64), collections.defaultdict(list)
    begun, closed = {}, set()
    while len(begun) < requests or engine.has_pending_requests():
        for _ in range(min(random.integers(3), requests - len(begun))):
            own = random.integers(0, 256, random.integers(1, 7))
            prompt = [*some_tokens(16)[: random.choice([0, 8, 16])], *own]
            sampling = {"do_sample": True, "top_k": random.choice([0, 1, 5]), "seed": len(begun)}
            sampling |= {"max_generated_tokens": int(random.integers(1, 10)), "logprobs": 3}
            options, its_reference = kinds[len(begun) % len(kinds)]
            begun[begin(engine, prompt, **sampling, **options)] = prompt, its_reference
        for event in engine.run(buffer):
            events[event.request].append(event)
            if event.request in closed:
                continue
            if (luck := random.random()) < 0.04:
                event.request.cancel_turn(event.turn_id)
            elif luck < 0.06:
                event.request.close()
                closed.add(event.request)
    for request, (prompt, its_reference) in begun.items():
        reason = events[request][-1].finish_reason
        assert reason != reasons.FAILED
        assert reason != reasons.NONE or request in closed
        assert_as_alone(prompt, events[request], its_reference)
        request.close()
    assert model._core.scheduler.blocks.used == 0
    lasts = [x[-1] for x in events.values()]
    happened = {
        "prefix hit": any(x.usage.cached_prompt_tokens for x in lasts),
        "cancellation": any(x.finish_reason == reasons.CANCELLED for x in lasts),
        "closing": any(x.finish_reason == reasons.NONE for x in lasts),
        "preemption": model._core.scheduler.preemptions,
    }
    return {name for name, has in happened.items() if has}
