"""A short form of `benchmarks http_soak`: good, bad and abandoned requests from 32 clients."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from preheat.genai.core.sequence import Sequence
from preheat.serve.language_model import Generation, LanguageModel
from preheat.serve.metrics import Metrics
from tests.support.genai import open_model
from tests.support.jobs import eventually
from tests.support.serving import WORDS, lookup_request, onnx_model, serving

pytestmark = pytest.mark.integration

CLIENTS, ROUNDS = 32, 3
PLAIN, INFER = "/v1/completions", "/v2/models/lookup/infer"


def question(number):
    return {"model": "tiny", "prompt": f"Client {number}", "temperature": 0, "max_tokens": 12}


def text_of(replies):
    return "".join(x["choices"][0]["text"] for x in replies)


def live_requests():
    gc.collect()
    return sum(type(x) in (Generation, Sequence) for x in gc.get_objects())


def test_each_client_gets_its_own_answers_and_no_request_is_kept(folder):
    def asks(number):
        assert text_of([client(PLAIN, question(number)).ok]) == alone[number]

    def streams(number):
        assert text_of(client(PLAIN, question(number) | {"stream": True}).events) == alone[number]

    def infers(number):
        y, _ = client(INFER, lookup_request([[number]])).ok["outputs"]
        assert y["data"] == [WORDS[number, 0]]

    def errs(number):
        assert client(PLAIN, json.dumps(question(number)).encode()[:number]).status == 400
        assert client(INFER, lookup_request([[len(WORDS)]])).status == 400

    def leaves(number):
        long = question(number) | {"max_tokens": 380, "ignore_eos": True, "stream": True}
        with client.begin(PLAIN, long) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"

    def visit(number):
        acts = [asks, streams, infers, errs, leaves] * ROUNDS
        for act in acts[number % 5 :] + acts[: number % 5]:
            act(number)

    language = LanguageModel("tiny", open_model(folder), {}, Metrics(), 4 * CLIENTS)
    with serving(language, onnx_model(max_batch_size=8)) as client:
        alone = [text_of([client(PLAIN, question(n)).ok]) for n in range(CLIENTS)]
        before = live_requests()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(visit, range(CLIENTS)))
        eventually(lambda: client.is_idle)
        asks(0)  # The engine keeps its last step.
        eventually(lambda: live_requests() <= before)
    assert len(set(alone)) > 1
