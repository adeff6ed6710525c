"""A client for a server on loopback, and tiny models to serve."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
import tokenizers

import preheat
from preheat.serve.access import Access
from preheat.serve.onnx_model import OnnxModel
from preheat.serve.server import Server
from tests.support.models import noise, parse_model
from tests.support.paths import ROOT

WORDS, PLACES = noise(40, 8), noise(32, 8, seed=1)
LETTERS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz[]SEP"]
LOOKUP = parse_model(
    """lookup (int64[n, m] ids, float[n, 1] scale) => (float[n, m] y, int64[n, m] same) {
        found = Gather(table, ids)
        y = Div(found, scale)
        same = Identity(ids)
    }""",
    {"table": WORDS[:, 0].copy()},
)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def ok(self):
        assert self.status == 200, self.body
        return self.json

    @property
    def events(self):
        *events, done, rest = self.body.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(x.removeprefix("data: ")) for x in events]

    @property
    def error(self):
        """Its status and message, from either protocol's form."""
        error = self.json["error"]
        return f"{self.status} {error if isinstance(error, str) else error['message']}"


class Client:
    def __init__(self, url):
        self.url, self.port = url, urlsplit(url).port

    def __call__(self, path, body=None, method=None, **headers):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): x for name, x in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with contextlib.closing(connection):
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def begin(self, path, body, length=None, kind="application/json"):
        """A socket on which a request has been sent, and nothing read."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(f"{head}\r\nContent-Type: {kind}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name):
        """The sum over its labels."""
        text = self("/metrics").body.decode()
        return sum(map(float, re.findall(rf"(?m)^{name}(?:{{.*}})? (\S+)$", text)))

    @property
    def is_idle(self):
        """Whether no request is queued or running, and none holds a block."""
        gauges = r"(?:\w+:num_requests_\w+|vllm:kv_cache_usage_perc)"
        return self.metric(gauges) == 0


def read_reply(connection):
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return Reply(reply.status, reply.headers, reply.read())


@contextlib.contextmanager
def serving(*models, **access):
    with Server("127.0.0.1", 0, Access(**access)) as server:
        for model in models:
            server.add(model)
        server.catalog.is_ready = True
        yield Client(server.url)


def published_client(script):
    """A function that runs that program of tests/clients, and gives the JSON that it prints."""
    if not (packages := ROOT / "build" / "clients-serve").is_dir():
        pytest.skip("the clients are not installed: see the requirements in tests/clients")

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, ROOT / "tests" / "clients" / script, *arguments],
            env=os.environ | {"PYTHONPATH": str(packages), "LANGSMITH_TRACING": "false"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def onnx_model(model=LOOKUP, name="lookup", max_batch_size=0, queue=64):
    return OnnxModel(name, preheat.InferenceSession(model), max_batch_size, queue)


def lookup_request(ids, scale=1):
    inputs = [
        {"name": "ids", "shape": [len(ids), len(ids[0])], "datatype": "INT64", "data": ids},
        {"name": "scale", "shape": [len(ids), 1], "datatype": "FP32", "data": [scale] * len(ids)},
    ]
    return {"inputs": inputs}


def write_encoder(folder, mode="mean_tokens", modules=("Transformer", "Pooling", "Normalize")):
    """A token's state is its row of WORDS, its row of PLACES and the length of its text."""
    (folder / "1_Pooling").mkdir(parents=True)
    graph = """
        encoder (int64[b, s] input_ids, int64[b, s] attention_mask)
            => (float[b, s, 8] last_hidden_state) <int64[1] zero = {0}, int64[1] one = {1}> {
            word = Gather(words, input_ids)
            count = Shape<start = 1>(input_ids)
            place = Slice(places, zero, count)
            mask = Cast<to = 1>(attention_mask)
            lengths = ReduceSum(mask, one)
            length = Unsqueeze(lengths, one)
            last_hidden_state = Sum(word, place, length)
        }"""
    (folder / "model.onnx").write_bytes(parse_model(graph, {"words": WORDS, "places": PLACES}))
    vocabulary = {x: n for n, x in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    tokenizer.add_special_tokens(LETTERS[:4])
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {"max_position_embeddings": len(PLACES)},
        "modules.json": [{"type": f"st.{x}", "path": f"{n}_{x}"} for n, x in enumerate(modules)],
        "1_Pooling/config.json": {f"pooling_mode_{mode}": True, "word_embedding_dimension": 8},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
