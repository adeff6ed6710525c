"""The Open Inference Protocol, and dynamic batching."""

import json
import re

import numpy as np
import onnx
import pytest

from preheat import machine
from preheat.serve import limits, tensors
from tests.support.jobs import eventually
from tests.support.models import parse_model
from tests.support.serving import WORDS, lookup_request, onnx_model, read_reply, serving

INFER = "/v2/models/lookup/infer"


def queue_up(client, model, gate, requests):
    """The first is running, and the rest wait behind it."""
    gate(model._session, "run")
    connections = []
    for request in requests:
        connections.append(client.begin(INFER, request))
        eventually(lambda: gate.calls and model.batcher.requests == len(connections))
    return connections


def test_a_model_describes_itself_and_answers_json(client):
    about = client("/v2/models/lookup/versions/1").ok
    assert about["inputs"][1] == {"name": "scale", "datatype": "FP32", "shape": [-1, 1]}
    reply = client(INFER, lookup_request([[1, 2]], 2) | {"id": "7", "outputs": [{"name": "y"}]}).ok
    data = pytest.approx(WORDS[1:3, 0] / 2)
    assert reply["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [1, 2], "data": data}]
    assert reply["id"] == "7"
    assert np.isinf(client(INFER, lookup_request([[1]], 0)).ok["outputs"][0]["data"]).all()
    assert client("/v2/models/lookup/versions/2/ready").status == 404


def test_binary_and_json_tensors_mix_in_both_directions(client):
    asked = lookup_request([[3], [4]])
    asked["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": 16}}
    asked["outputs"] = [{"name": "y"}, {"name": "same", "parameters": {"binary_data": True}}]
    head, ids = json.dumps(asked).encode(), np.array([3, 4], "<i8").tobytes()
    reply = client(INFER, head + ids, Inference_Header_Content_Length=len(head))
    length = int(reply.headers["Inference-Header-Content-Length"])
    y, same = json.loads(reply.body[:length])["outputs"]
    assert y["data"] == pytest.approx(WORDS[3:5, 0])
    assert (same["parameters"], reply.body[length:]) == ({"binary_data_size": 16}, ids)
    for body, message in ((ids[:-1], "ends before"), (ids + b"x", "1 bytes that no input claims")):
        assert (
            message in client(INFER, head + body, Inference_Header_Content_Length=len(head)).error
        )


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("datatype", tensors.DTYPES)
def test_every_datatype_survives_a_round_trip(datatype, binary):
    values = [["", "é\0"], ["a", "b"]] if datatype == "BYTES" else [[0, 1], [100, 7]]
    array = np.array(values).astype(tensors.DTYPES[datatype].numpy).T
    (entry,), (data,) = tensors.write_outputs({"x": array}, {"x": binary})
    parameters = tensors.InputParameters(**entry.pop("parameters", {}))
    (found,) = tensors.read_inputs(
        [tensors.Input(**entry, parameters=parameters)], memoryview(data)
    ).values()
    assert (found.dtype, found.tolist()) == (array.dtype, array.tolist())


def test_a_sequence_of_maps_travels_as_json_text():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["ai.onnx.ml": 1]>
        f (float[n, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x)
        }""").SerializeToString()
    asked = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [0.5, 2]}]}
    with serving(onnx_model(model)) as client:
        (y,) = client(INFER, asked).ok["outputs"]
    assert (y["datatype"], y["data"]) == ("BYTES", ['{"4": 0.5, "5": 2.0}'])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": [1.5]}, "Expected `int`, got `float`"),
        ({"data": [2**63]}, "Cannot read the input 'ids'"),
        ({"data": [1, 2]}, "needs 1 elements, and it has 2"),
        ({"data": [], "shape": [0, 2**40]}, "the limit is 67,108,864 elements"),
        ({"data": None}, "either `data` or `binary_data_size`"),
        ({"data": [99]}, "(?i)index|indices"),
        ({"datatype": "INT32"}, "int64"),
        ({"name": "scale"}, "given twice"),
        ({"parameters": {"shared_memory_region": "x"}}, "unknown field `shared_memory_region`"),
    ],
)
def test_a_bad_tensor_is_explained(client, changes, message):
    asked = lookup_request([[1]])
    asked["inputs"][0] |= changes
    reply = client(INFER, asked)
    assert reply.status == 400
    assert re.search(message, reply.json["error"])


@pytest.mark.parametrize(("most", "batches"), [(0, [1, 2, 1, 1, 1]), (3, [1, 3, 1, 1])])
def test_like_calls_share_a_batch_only_if_that_is_turned_on(gate, most, batches):
    rows = [[[1]], [[2], [3]], [[4, 5]], [[6]], [[7]]]
    with serving(model := onnx_model(max_batch_size=most)) as client:
        connections = queue_up(client, model, gate, map(lookup_request, rows))
        gate.open()
        for ids, connection in zip(rows, connections, strict=True):
            assert read_reply(connection).ok["outputs"][0]["data"] == WORDS[ids, 0].ravel().tolist()
    assert [len(feeds["ids"]) for _, feeds, _ in gate.calls] == batches


def test_a_bad_call_does_not_fail_its_batch(server, client, gate):
    requests = [lookup_request([[x]]) for x in (1, 2, 99, 3)]
    connections = queue_up(client, server.catalog.models["lookup"], gate, requests)
    gate.open()
    assert [read_reply(x).status for x in connections] == [200, 200, 400, 200]
    assert [len(feeds["ids"]) for _, feeds, _ in gate.calls[:2]] == [1, 3]


def test_a_full_queue_refuses_and_an_abandoned_call_never_runs(gate):
    with serving(model := onnx_model(queue=2)) as client:
        first, second = queue_up(client, model, gate, [lookup_request([[1]])] * 2)
        assert client(INFER, lookup_request([[1]])).error.startswith(
            "429 The model's queue is full"
        )
        second.close()
        eventually(lambda: client.metric("preheat:num_requests_queued") == 1)
        gate.open()
        assert read_reply(first).status == 200
    assert len(gate.calls) == 1


def count_request(count):
    return {"inputs": [{"name": "count", "shape": [1], "datatype": "INT64", "data": [count]}]}


def test_a_small_request_cannot_ask_for_a_huge_output(monkeypatch):
    model = parse_model("f (int64[1] count) => (float[n] y) { y = ConstantOfShape(count) }")
    binary = {"parameters": {"binary_data_output": True}}
    with serving(onnx_model(model)) as client:
        asked = count_request((1 << 23) + 1)
        assert re.match("413 .* as binary data", client(INFER, asked).error)
        assert client(INFER, asked | binary).status == 200
        monkeypatch.setattr(limits, "OUTPUT_BYTES", 1 << 25)
        assert client(INFER, asked | binary).error.startswith("413 The outputs have 33,554,436")
        monkeypatch.setattr(machine, "available_memory", lambda: 1 << 20)
        assert "too little memory" in client(INFER, count_request(1 << 26) | binary).error
        assert client(INFER, count_request(2)).ok["outputs"][0]["data"] == [0, 0]


def test_a_client_that_leaves_stops_its_running_call(gate):
    model = onnx_model(
        parse_model("""f (int64[1] count) => (float y) <float start = {0}, bool yes = {1}> {
            trips = Squeeze(count)
            y = Loop(trips, yes, start) <body = g (int64 i, bool go, float x)
                => (bool on, float z) {
                on = Identity(go)
                z = Cos(x)
            }>
        }""")
    )
    with serving(model) as client:
        assert client(INFER, count_request(1)).ok["outputs"][0]["data"] == [1]
        gate(model._session, "run")
        gate.open()
        with client.begin(INFER, count_request(1 << 60)):
            eventually(lambda: gate.calls)
            assert client("/health").status == 200
        assert client(INFER, count_request(1)).status == 200
