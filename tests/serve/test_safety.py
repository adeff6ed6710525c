"""Access, limits and the server's life. Every socket here is the test's own, on loopback."""

import json
import select
import socket
import sys
import threading

import numpy as np
import pytest

from preheat.cli import main
from preheat.errors import InvalidArgument
from preheat.serve import json_bodies, limits
from preheat.serve.access import Access
from preheat.serve.http_errors import HttpError
from preheat.serve.server import Server
from tests.support.jobs import eventually
from tests.support.serving import (
    Client,
    lookup_request,
    onnx_model,
    read_reply,
    serving,
)

INFER, CHAT = "/v2/models/lookup/infer", "/v1/chat/completions"


def test_listening_beyond_loopback_needs_a_key_or_consent():
    for address in ("0.0.0.0", "::", "192.0.2.1"):  # Nothing is bound or contacted.
        with pytest.raises(InvalidArgument, match="Give --api-key"):
            Access().check_address(address)
        Access("key").check_address(address)
        Access(no_auth=True).check_address(address)
    Access().check_address("::1")


def test_the_address_is_checked_before_it_is_bound(monkeypatch):

    monkeypatch.setattr(socket, "create_server", None)
    with pytest.raises(InvalidArgument, match="Other machines could reach"):
        Server("0.0.0.0", 0, Access())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.onnx", "--api-key", ""], "must be printable ASCII, not empty"),
        (["a.onnx", "--api-key", "k", "--no-auth"], "not both"),
        (["x/a.onnx", "a=b.onnx"], "Two models are named 'a'"),
    ],
)
def test_a_bad_command_is_explained(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["serve", *arguments])


def test_a_key_guards_everything_but_the_probes():
    with serving(api_key="secret") as client:
        for path in ("/v1/models", "/v2", "/metrics", "/health/../metrics"):
            for wrong in ("", "Bearer secre", "Bearer secrét", "Basic secret"):
                assert client(path, Authorization=wrong).status == 401
        assert client("/v1/models").json["error"]["code"] == "invalid_api_key"
        assert client("/metrics", Authorization="bearer secret", Host="any.test").status == 200
        assert client("/health").status == 200


def test_a_web_page_cannot_drive_the_server(client):
    for origin in ("https://page.test", "null", client.url):
        reply = client(INFER, lookup_request([[1]]), Origin=origin, Content_Type="text/plain")
        assert reply.status == 403
        assert not any(x.lower().startswith("access-control") for x in reply.headers)
    for host in ("page.test", "localhost.page.test:80", "127.0.0.1.page.test", ""):
        assert "--allow-host" in client("/v1/models", Host=host).error
    for host in ("LOCALHOST:1", "[::1]:8000", "127.0.0.1"):
        assert client("/v1/models", Host=host).status == 200
    with serving(hosts=frozenset({"page.test"})) as other:
        assert other("/v2", Host="page.test:80").status == 200


def test_no_url_or_path_in_a_request_is_opened(client, tmp_path, folder):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as own:
        url = f"http://127.0.0.1:{own.getsockname()[1]}/x"
        asked = {"model": "tiny", "messages": [{"role": "user", "content": "a"}]}
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        assert (
            client(CHAT, asked | {"messages": [image]}).error == "400 This model takes only text."
        )
        for place in (url, (tmp_path / "schema.json").as_uri()):
            form = {"type": "json_schema", "json_schema": {"schema": {"$ref": place}}}
            assert client(CHAT, asked | {"response_format": form}).status == 400
        assert client(CHAT, asked | {"model": str(folder)}).status == 404
        assert select.select([own], [], [], 0)[0] == []


def test_errors_take_the_form_of_their_protocol(client):
    assert client("/v2/nothing").json == {"error": "Not Found"}
    assert client(CHAT).json["error"].keys() == {"message", "type", "param", "code"}
    assert client(CHAT).status == 405
    assert client(INFER, b"x", Content_Encoding="gzip").status == 415


def test_a_large_body_is_refused_before_it_is_sent(client):
    reply = read_reply(client.begin(INFER, b"", length=limits.BODY_BYTES + 1))
    assert reply.error == "413 A request's body may have 67,108,864 bytes."


@pytest.mark.parametrize(
    ("limit", "status"), [("BODY_BYTES", 413), ("JSON_BYTES", 413), ("BUFFERED_BYTES", 429)]
)
def test_a_body_that_states_no_length_is_bounded_too(client, monkeypatch, limit, status):
    monkeypatch.setattr(limits, limit, 100)
    chunks = b"65\r\n" + b" " * 101 + b"\r\n0\r\n\r\n"
    assert client(INFER, chunks, Transfer_Encoding="chunked").status == status


def test_a_body_that_never_comes_holds_up_nobody(client, monkeypatch):
    with client.begin(INFER, b"{", length=9):
        assert client(INFER, lookup_request([[1]])).status == 200
        monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.05)
        assert read_reply(client.begin(INFER, b"{", length=9)).status == 408


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
def test_a_reply_that_is_never_read_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
    with Server("127.0.0.1", 0, Access()) as server:
        server.add(model := onnx_model())
        server.catalog.is_ready = True
        monkeypatch.setattr(model._session, "run", lambda *_: [np.zeros(1 << 21)] * 2)
        asked = lookup_request([[1]]) | {"parameters": {"binary_data_output": True}}
        with Client(server.url).begin(INFER, asked) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            eventually(lambda: not server._uvicorn.server_state.connections)


def test_only_brackets_outside_strings_count_as_nesting():
    tree = ["[" * 99, '\\"{' * 99, "\\"]
    for _ in range(limits.JSON_DEPTH - 1):
        tree = {"]\\": tree}
    assert json_bodies.parse(json.dumps(tree).encode()) == tree
    for data in (json.dumps([tree]).encode(), b"[" * 10**6):
        with pytest.raises(HttpError, match="nested more than 64 deep"):
            json_bodies.parse(data)


@pytest.mark.parametrize("data", [b'"\\ud800"', b'"\xed\xa0\x80"', b"NaN", b"1e999"])
def test_json_holds_no_lone_surrogate_and_no_infinity(data):
    with pytest.raises(HttpError, match="not valid JSON"):
        json_bodies.parse(data)


def test_a_server_is_live_at_once_and_ready_later():
    paths = "/v2/health/live", "/v2/health/ready", "/health", "/v1/models"
    with Server("127.0.0.1", 0, Access()) as server:
        assert [Client(server.url)(x).status for x in paths] == [200, 503, 503, 503]
        server.catalog.is_ready = True
        assert [Client(server.url)(x).status for x in paths] == [200] * 4


def test_closing_lets_running_requests_finish(gate):
    server = Server("127.0.0.1", 0, Access())
    server.add(model := onnx_model())
    server.catalog.is_ready = True
    gate(model._session, "run")
    connection = Client(server.url).begin(INFER, lookup_request([[1]]))
    eventually(lambda: gate.calls)
    (closing := threading.Thread(target=server.__exit__)).start()
    eventually(lambda: not server._uvicorn.servers[0].is_serving())
    gate.open()
    assert read_reply(connection).status == 200
    closing.join()


@pytest.mark.parametrize("sent", [b"", b"GET /v2 HTTP/1.1\r\nHo"])
def test_a_connection_whose_headers_never_come_is_closed(sent):
    with Server("127.0.0.1", 0, Access()) as server:
        server._uvicorn.config.timeout_keep_alive = 0.1
        with socket.create_connection(("127.0.0.1", Client(server.url).port), 10) as connection:
            connection.sendall(sent)
            assert connection.recv(1) == b""


def test_idle_connections_make_way_for_new_ones(monkeypatch, gate):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    with serving(model := onnx_model()) as client:
        gate(model._session, "run")
        busy = client.begin(INFER, lookup_request([[1]]))
        eventually(lambda: gate.calls)
        with socket.create_connection(("127.0.0.1", client.port), 10) as idle:
            status = client("/health").status
            gate.open()
            assert (status, idle.recv(1), read_reply(busy).status) == (200, b"", 200)
