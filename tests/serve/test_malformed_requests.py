"""Whatever is sent to a route, the reply is an answer or the protocol's own refusal."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.serving import lookup_request

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
GENERATION = {
    "model": "tiny",
    "temperature": 1,
    "top_p": 0.5,
    "top_k": 3,
    "n": 2,
    "stop": ["a"],
    "seed": 1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 2,
    "min_tokens": 1,
    "ignore_eos": False,
    "logit_bias": {"5": 1},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "stream": False,
    "stream_options": {"include_usage": True},
    "max_tokens": 3,
}
MESSAGES = [
    {"role": "user", "name": "x", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "b", "tool_call_id": "1"},
]
INFERENCE = lookup_request([[1, 2]]) | {
    "id": "1",
    "parameters": {"binary_data_output": False},
    "outputs": [{"name": "y", "parameters": {"binary_data": False}}],
}
CHAT = GENERATION | {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": True}}
VALID = [
    ("/v1/chat/completions", CHAT | {"messages": MESSAGES}),
    (
        "/v1/chat/completions",
        {"model": "tuned", "max_tokens": 3, "messages": MESSAGES[:1], "tool_choice": "required"}
        | {"tools": [TOOL], "parallel_tool_calls": True},
    ),
    ("/v1/completions", GENERATION | {"prompt": ["a", [1, 2]], "logprobs": 1, "echo": False}),
    (
        "/v1/embeddings",
        {"model": "encoder", "input": ["a", [1]], "dimensions": 2, "truncate_prompt_tokens": 9},
    ),
    ("/v2/models/lookup/infer", INFERENCE),
]
EDGES = [
    0,
    -1,
    2,
    259,
    2**31 - 1,
    2**63,
    2**64,
    -(10**30),
    1e-45,
    1e308,
    "",
    "\ud800",
    "\0",
    "<|end|>",
    "tuned",
    "BYTES",
    "BOOL",
    "FP16",
    "a" * 2000,
]
values = st.recursive(
    st.sampled_from(EDGES) | st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x, max_size=2),
    max_leaves=3,
)
quickly = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    return [x for key in keys for x in ((tree, key), *places(tree[key]))]


def check(reply, path):
    assert reply.status < 500, reply.body
    if reply.status != 200:
        error = reply.json["error"]
        assert isinstance(error if path.startswith("/v2") else error["message"], str)
    assert b"server_error" not in reply.body


@pytest.mark.parametrize(("path", "valid"), VALID, ids=["chat", "tools", "plain", "embed", "infer"])
def test_a_request_with_wrong_members(client, builds, path, valid):
    @quickly
    @given(st.data())
    def send(data):
        body = json.loads(json.dumps(valid))
        for _ in range(data.draw(st.integers(1, 2))):
            parent, key = (found := places(body))[data.draw(st.integers(0, len(found) - 1))]
            parent[key] = copy.deepcopy(data.draw(st.sampled_from(EDGES) | values))
        check(client(path, body), path)

    assert client(path, valid).ok
    send()
    assert client(path, valid).ok
    assert builds == []  # A server that is ready has compiled all that it can need.


def test_damaged_bytes_on_every_route(server, client, subtests):
    def name_or_other(name):
        return st.sampled_from([name] * 4 + ["tiny", "2", "%00", "%ff", ".."])

    @settings(quickly, max_examples=20)
    @given(
        data=st.data(),
        name=name_or_other("lookup"),
        version=name_or_other("1"),
        noise=st.binary(max_size=9),
        length=st.text("0123456789-²x", max_size=3),
    )
    def send(route, data, name, version, noise, length):
        path = route.path_format.format(name=name, version=version)
        body = json.dumps(dict(VALID).get(path, INFERENCE)).encode()
        place = data.draw(st.integers(0, len(body)))
        body = body[:place] + noise + body[place + 1 :]
        for method in ("GET", "POST"):
            reply = client(path, body, method, Inference_Header_Content_Length=length or len(body))
            check(reply, path)

    for route in server._uvicorn.config.app._app.routes:
        with subtests.test(route.path):
            send(route)
