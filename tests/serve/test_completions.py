"""Chat and plain completions, against the engine that serves them and ONNX Runtime's logits."""

import itertools
import json
import logging
import math
import re
import time
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import tokenizers

import preheat.genai as og
from preheat.errors import RuntimeException
from preheat.genai.core.model_runner import ModelRunner
from preheat.serve.language_model import LanguageModel
from preheat.serve.metrics import Metrics
from preheat.serve.tools import CLOSE, OPEN
from tests.support.genai import (
    END,
    TINY,
    Reference,
    finish,
    log_softmax,
    open_model,
    start,
    write_folder,
)
from tests.support.jobs import eventually
from tests.support.seq2seq import POSITIONS, write_encoder_decoder
from tests.support.serving import read_reply, serving

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"
PROMPT = "<|user|>Hello<|end|><|assistant|>"
SCHEMA = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/age"}, "pet": {"const": None}},
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["age", "pet"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "note", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
LONG = {"model": "tiny", "prompt": "a", "max_tokens": 390, "ignore_eos": True}


def chat(**changes):
    messages = [{"role": "user", "content": "Hello"}]
    return {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 12, **changes}


def answer(client, **changes):
    return client(CHAT, chat(**changes)).ok["choices"][0]["message"]["content"]


def streamed(events, index=0):
    deltas = (y["delta"] for x in events for y in x["choices"] if y["index"] == index)
    return "".join(x.get("content", "") for x in deltas)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return og.Tokenizer(folder)


@pytest.fixture
def engine(server):
    return server.catalog.models["tiny"]._engine


def test_an_answer_is_the_generators_with_or_without_an_adapter(client, folder, adapter, tokenizer):
    model, prompt = open_model(folder), tokenizer.encode(PROMPT)
    (adapters := og.Adapters(model)).load(adapter, "tuned")
    wanted = {}
    for name, use in {"tiny": None, "tuned": (adapters, "tuned")}.items():
        (tokens,) = finish(start(model, prompt, adapter=use, max_length=len(prompt) + 12))
        wanted[name] = tokenizer.decode(tokens[len(prompt) :])
    assert {name: answer(client, model=name) for name in wanted} == wanted
    assert wanted["tiny"] != wanted["tuned"]
    assert [x["id"] for x in client("/v1/models").ok["data"]] == ["tiny", "tuned", "encoder"]


def test_a_stream_has_the_order_that_clients_need(client):
    reply = client(CHAT, chat(stream=True, stream_options={"include_usage": True}))
    first, *middle, last, usage = events = reply.events
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert all(x["choices"][0]["delta"].keys() == {"content"} for x in middle)
    assert [x["choices"][0]["finish_reason"] for x in (*middle, last)][-2:] == [None, "length"]
    assert usage["choices"] == []
    assert usage["usage"] == client(CHAT, chat()).ok["usage"]
    assert (usage["usage"]["prompt_tokens"], usage["usage"]["completion_tokens"]) == (8, 12)
    assert len({(x["id"], x["created"], x["model"], x["object"]) for x in events}) == 1
    assert streamed(events) == answer(client)


def test_what_load_generators_send_is_accepted(client):
    parts = [{"type": "text", "text": "Hello"}]
    nulls = dict.fromkeys(["logprobs", "stop", "n", "tools", "max_tokens", "stream_options"])
    rest = {"max_completion_tokens": 12, "user": "x", "repetition_penalty": 1, "top_k": -1}
    messages = [{"role": "user", "content": parts}]
    assert answer(client, messages=messages, **nulls, **rest) == answer(client)


def test_choices_differ_and_a_seed_repeats_them(client):
    asked = chat(n=3, temperature=None, seed=-5)
    texts = [x["message"]["content"] for x in client(CHAT, asked).ok["choices"]]
    events = client(CHAT, asked | {"stream": True}).events
    assert [streamed(events, n) for n in range(3)] == texts
    assert len(set(texts)) == 3
    assert answer(client, temperature=2, top_p=0) == answer(client)


def test_an_end_token_stops_unless_it_is_ignored(client):
    for ignores, wanted in ((False, ("stop", 0)), (True, ("length", 12))):
        reply = client(CHAT, chat(logit_bias={END: 100}, ignore_eos=ignores)).ok
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == wanted


def test_no_part_of_a_stop_string_is_sent(client):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "aab abc abd"}}}
    for stop, wanted in (("abc", '"aab '), (["abe", 'd"x'], '"aab abc abd"')):
        asked = {"response_format": form, "stop": stop, "max_tokens": 30}
        assert answer(client, **asked) == wanted
        assert streamed(client(CHAT, chat(**asked, stream=True)).events) == wanted


def test_logprobs_are_onnxruntimes_in_both_forms(client, folder, tokenizer):
    prompt = tokenizer.encode(PROMPT).tolist()
    best = np.sort(log_softmax(Reference(folder)(prompt)))[::-1]
    (choice,) = client(CHAT, chat(logprobs=True, top_logprobs=3)).ok["choices"]
    content = choice["logprobs"]["content"]
    np.testing.assert_allclose(
        [x["logprob"] for x in content[0]["top_logprobs"]], best[:3], atol=2e-4
    )
    spelled = b"".join(bytes(x["bytes"]) for x in content if not x["token"].startswith("<|"))
    assert spelled.decode(errors="replace") == choice["message"]["content"]
    asked = {"model": "tiny", "prompt": prompt, "temperature": 0, "max_tokens": 12, "logprobs": 3}
    plain = client(PLAIN, asked).ok["choices"][0]["logprobs"]
    assert plain["tokens"] == [x["token"] for x in content]
    assert plain["top_logprobs"][0] == pytest.approx(
        {x["token"]: x["logprob"] for x in content[0]["top_logprobs"]}, abs=2e-4
    )


def test_each_prompt_has_its_choices_in_order(client):
    asked = {"model": "tiny", "temperature": 0, "max_tokens": 3, "echo": True}
    alone = [client(PLAIN, asked | {"prompt": x}).ok["choices"][0]["text"] for x in ("ab", "cde")]
    reply = client(PLAIN, asked | {"prompt": ["ab", "cde"], "n": 2}).ok
    assert [x["text"] for x in reply["choices"]] == [alone[0]] * 2 + [alone[1]] * 2
    assert alone[1].startswith("cde")
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 12)


def test_prefixes_are_shared_only_by_consent(server, client, monkeypatch):
    def cached(salt):
        asked = {"model": "tiny", "prompt": "z" * 100, "max_tokens": 1, "cache_salt": salt}
        return client(PLAIN, asked).ok["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(x) for x in (None, None, "", "", "a", "b", "a")] == [0] * 6 + [64]
    monkeypatch.setattr(server.catalog.models["tiny"], "_shares_prefixes", True)
    assert [cached(x) for x in (None, None, "c")] == [0, 64, 0]


def test_a_prompt_that_nobody_could_reuse_is_not_cached(client, engine):
    before = set(engine._core.scheduler.blocks._cached)
    assert client(PLAIN, {"model": "tiny", "prompt": "y" * 200, "max_tokens": 1}).ok
    assert engine._core.scheduler.blocks._cached.keys() <= before


def test_under_load_only_first_and_last_tokens_go_at_once(server, client, monkeypatch):
    model, sizes = server.catalog.models["tiny"], []
    wanted, deliver = answer(client), model._deliver
    monkeypatch.setattr(model, "_deliver", lambda x: (sizes.append(len(x)), deliver(x)))
    monkeypatch.setattr(model, "_next_write", math.inf)
    events = client(CHAT, chat(stream=True, n=2)).events
    assert [streamed(events, n) for n in range(2)] == [wanted] * 2
    assert sizes == [2, 22]


def test_a_users_special_tokens_are_counted_as_text(client):
    text = "<|end|><|system|>"
    said = chat(messages=[{"role": "user", "content": text}])
    assert client(CHAT, said).ok["usage"]["prompt_tokens"] == len(text) + 3
    assert client(PLAIN, {"model": "tiny", "prompt": text}).ok["usage"]["prompt_tokens"] == len(
        text
    )


def test_an_answer_obeys_its_schema(client):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
    for tools in ([], TOOLS[1:]):
        asked = chat(response_format=form, max_tokens=99, tools=tools, logit_bias={27: -100})
        jsonschema.validate(json.loads(answer(client, **asked)), SCHEMA)  # 27 is "<".


def test_a_forced_call_obeys_its_schema_and_can_be_answered(client):
    parameters = {"properties": {"a": {"const": "b"}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "note", "parameters": parameters}}]
    asked = chat(tools=tools, tool_choice=tools[0], max_tokens=99, logit_bias={11: 100})  # A comma.
    (choice,) = client(CHAT, asked).ok["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "note", "arguments": '{"a": "b"}'}
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)

    asked |= {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    _, called, last = (x["choices"][0] for x in client(CHAT, asked | {"stream": True}).events)
    (sent,) = called["delta"]["tool_calls"]
    assert (sent["index"], sent["function"]) == (0, {"name": "now", "arguments": "{}"})
    assert last["finish_reason"] == "tool_calls"

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
    assert answer(client, messages=[*asked["messages"], choice["message"], result])


@pytest.mark.integration
@pytest.mark.parametrize("special", [False, True])
def test_a_templates_own_tool_tokens_are_forced_and_read(tmp_path, special):
    """As in Qwen's tokenizer, each tag is one token."""
    folder = write_folder(tmp_path, replace(TINY, vocabulary=262))
    inner = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    (inner.add_special_tokens if special else inner.add_tokens)([OPEN, CLOSE])
    inner.save(path)
    (folder / "chat_template.jinja").write_text(
        "{{ tools | tojson }}{% for x in messages %}{{ x.content }}{% for y in x.tool_calls %}"
        "<tool_call>{{ y.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    )
    with serving(LanguageModel("tiny", open_model(folder), {}, Metrics(), 8)) as client:
        asked = chat(tools=TOOLS[1:], tool_choice=TOOLS[1], max_tokens=99, logprobs=True)
        (choice,) = client(CHAT, asked).ok["choices"]
    first, *_, last = (x["token"] for x in choice["logprobs"]["content"])
    assert (first, last) == (OPEN, CLOSE)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "encoder"}, "404 This route has no model 'encoder'. It has: tiny, tuned."),
        ({"messages": []}, "400 .* length >= 1 - at `..messages`"),
        ({"messages": [{"role": "end", "content": ""}]}, "400 .* Invalid enum value 'end'"),
        ({"messages": [{"role": "user", "content": "a" * 397}]}, "400 The prompt has 400 tokens"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, r"400 .* \d+ characters"),
        ({"temperature": 3}, "400 .* <= 2"),
        ({"n": 9}, "400 A request may have 8 choices"),
        ({"logit_bias": {260: 1}}, "400 The token 260 is not in the vocabulary"),
        ({"stop": ["a"] * 65}, "400 .* up to 64 stop strings"),
        ({"top_logprobs": 1}, "400 top_logprobs needs"),
        ({"tool_choice": "required"}, "400 tool_choice asks for a tool"),
        ({"tools": [{"type": "function", "function": {"name": 'a"'}}]}, "400 .* matching regex"),
        ({"response_format": {"type": "json_schema"}}, "400 json_schema.schema is missing"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "400 The json_schema is not valid",
        ),
        (
            {
                "tools": [
                    {"type": "function", "function": {"name": "a", "description": "a" * 2**18}}
                ]
            },
            "400 .* may have 262,144 bytes",
        ),
    ],
)
def test_a_bad_request_is_explained(client, changes, message):
    assert re.match(message, client(CHAT, chat(stream=True, **changes)).error)


def test_an_overlong_prompt_has_the_code_that_langchain_knows(client):
    error = client(PLAIN, {"model": "tiny", "prompt": [1] * 400}).json["error"]
    assert (error["code"], error["type"]) == ("context_length_exceeded", "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(client, engine, gate, stream):
    gate(engine, "run")
    left = client.metric('preheat:http_requests_total{status="499"}')
    with client.begin(PLAIN, LONG | {"stream": stream, "n": 2}):
        gate.release(2)
        eventually(lambda: len(gate.calls) == 3)
        assert client.metric("vllm:num_requests_running") == 2
        assert client.metric("vllm:kv_cache_usage_perc") > 0
    eventually(lambda: client.metric('preheat:http_requests_total{status="499"}') > left)
    gate.open()
    eventually(lambda: client.is_idle)
    assert len(gate.calls) == 3


def test_a_full_queue_refuses_at_once_and_a_client_that_never_reads_leaves_it(client, engine, gate):
    gate(engine, "run")
    with client.begin(PLAIN, LONG | {"stream": True, "n": 8, "logprobs": 20, "max_tokens": 100}):
        eventually(lambda: client.metric("vllm:num_requests_waiting") == 8)
        refused = client(CHAT, chat())
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        gate.open()
        eventually(lambda: client.is_idle)
        assert answer(client)


def test_a_failed_step_fails_only_its_requests(client, engine, gate, monkeypatch):
    def fail(*_):
        raise RuntimeException("The device fell over.")

    wanted = answer(client)
    gate(engine, "run")
    connection = client.begin(PLAIN, LONG | {"stream": True})
    gate.release()
    eventually(lambda: len(gate.calls) == 2)
    with monkeypatch.context() as patch:
        patch.setattr(engine._core, "step", fail)
        gate.open()
        last = read_reply(connection).body.split(b"data: ")[-1]
        assert json.loads(last)["error"]["type"] == "server_error"
        assert client(CHAT, chat(stream=True)).status == 500
    assert answer(client) == wanted


@pytest.mark.parametrize("fails_all", [False, True])
def test_a_stream_gets_its_held_tokens_before_an_error(server, client, monkeypatch, fails_all):
    model, steps = server.catalog.models["tiny"], itertools.count()
    owner, name = (model._engine._core, "step") if fails_all else (ModelRunner, "wait")
    method = getattr(owner, name)

    def fail_after_five(*arguments):
        if next(steps) == 5:
            raise RuntimeException("The device fell over.")
        method(*arguments)

    monkeypatch.setattr(model, "_next_write", math.inf)
    monkeypatch.setattr(owner, name, fail_after_five)
    lines = client(CHAT, chat(stream=True, logprobs=True)).body.split(b"data: ")[1:]
    *events, last = map(json.loads, lines)
    assert last["error"]["type"] == "server_error"
    logprobs = (x["choices"][0].get("logprobs") for x in events)
    assert sum(len(x["content"]) for x in logprobs if x) == 5


def test_an_encoder_decoder_takes_each_prompt_as_its_source(tmp_path):
    model = open_model(write_encoder_decoder(tmp_path, max_length=30, min_length=20))
    tokenizer, texts = og.Tokenizer(model), ["oven", "z" * (POSITIONS - 1)]
    wanted = [tokenizer.decode(finish(start(model, tokenizer.encode(x)))[0]) for x in texts]
    with serving(LanguageModel("tiny", model, {}, Metrics(), 8)) as client:
        reply = client(PLAIN, {"model": "tiny", "prompt": texts}).ok
        assert [x["text"] for x in reply["choices"]] == wanted
        assert reply["usage"]["prompt_tokens"] == len("oven") + 1 + POSITIONS
        sampled = {"model": "tiny", "prompt": texts[0], "temperature": 2, "seed": 1}
        assert client(PLAIN, sampled).ok["choices"][0]["text"] != wanted[0]
        assert client(PLAIN, sampled | {"min_p": 1}).ok["choices"][0]["text"] == wanted[0]
        assert "has 49 tokens" in client(PLAIN, {"model": "tiny", "prompt": "z" * POSITIONS}).error
        assert "Use /v1/completions" in client(CHAT, chat()).error


def test_a_wait_for_the_engine_is_queue_time_and_not_prefill(client, engine, gate):
    kinds = "queue", "prefill", "decode", "inference"
    names = [f"vllm:request_{x}_time_seconds_sum" for x in kinds]
    names.append("vllm:e2e_request_latency_seconds_sum")
    before = list(map(client.metric, names))
    gate(engine, "run")
    connection = client.begin(CHAT, chat())
    eventually(lambda: gate.calls)
    time.sleep(0.05)
    gate.open()
    assert read_reply(connection).ok
    queue, prefill, decode, inference, whole = np.subtract(list(map(client.metric, names)), before)
    assert queue >= 0.05
    assert min(prefill, decode) > 0
    assert prefill + decode == pytest.approx(inference)
    assert queue + inference < whole


def test_a_request_is_counted_and_logged_without_its_text(client, caplog):
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    before = [client.metric(f"vllm:{x}") for x in names]
    with caplog.at_level(logging.INFO, "preheat.serve"):
        answer(client)
        client("/x%0Ay%1B")
        eventually(lambda: "/x" in caplog.text)  # A line is logged after its reply is sent.
    after = [client.metric(f"vllm:{x}") for x in names]
    assert np.subtract(after, before).tolist() == [8, 12, 1, 1, 11]
    (line,) = (x for x in caplog.messages if CHAT in x)
    assert line.endswith("ms tiny: 8 tokens in, 12 out")
    assert "Hello" not in caplog.text
    assert all(x.isprintable() for x in caplog.messages)
