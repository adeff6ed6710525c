"""The routes for audio, with whisper-tiny."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.server import harness
from corpus.speech import word_errors
from preheat.errors import RuntimeException
from preheat.genai.audio import read_audio
from preheat.serve import limits
from preheat.serve.speech_model import SpeechModel
from tests.support.audio import SENTENCES, SPEECH, encode, whisper_model
from tests.support.jobs import eventually
from tests.support.serving import published_client, read_reply, serving

pytestmark = pytest.mark.corpus
PATH, KIND = "/v1/audio/transcriptions", "multipart/form-data; boundary=cut-here"
SILENCE = encode(np.zeros(8000), container="flac", codec="flac")


@pytest.fixture(scope="module")
def model():
    return SpeechModel("whisper", whisper_model(), 2)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def form(**fields):
    return harness.form({"model": "whisper", "file": SILENCE} | fields)


def post(client, **fields):
    return client(PATH, form(**fields), Content_Type=KIND)


def test_the_openai_package_gets_transcripts(client, builds):
    found = published_client("use_serve_audio.py")(client.url, SPEECH)
    assert [word_errors(SENTENCES, x) for x in found["texts"]] == [0] * 3
    assert found["about"] == ["en", pytest.approx(10.92, abs=0.02), 11]
    assert found["subtitles"].startswith("WEBVTT\n\n00:00:00.000 --> ")
    assert found["refusal"].startswith("The file is damaged")
    assert builds == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": b""}, "400 The file is empty."),
        ({"file": str(SPEECH)}, "400 `file` must be an upload"),
        (
            {"file": b"ffconcat version 1.0\nfile tests/data/sentences.opus\n"},
            "400 The file is dam",
        ),
        ({"model": "other"}, "404 This route has no model 'other'. It has: whisper."),
        ({"language": "xx"}, "400 The model has no language 'xx'"),
        ({"prompt": "a" * 70_000}, "400 The request is not a valid form: Field exceeded"),
        ({"stream": "true"}, "400 This server does not stream"),
        ({"timestamp_granularities[]": "word"}, "400 This server gives timestamps only for"),
        ({f"x{n}": b"" for n in range(64)}, "400 A form may have 64 parts."),
    ],
    ids=range(9),
)
def test_refusals(client, fields, message):
    assert post(client, **fields).error.startswith(message)


def test_a_malformed_form_adds_nothing_to_the_log(client, caplog):
    assert "not a valid form" in client(PATH, b"--cut-there\r\n", Content_Type=KIND).error
    assert {x.name for x in caplog.records} <= {"preheat.serve"}


def test_the_length_of_audio_is_bounded(client, monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 3)
    monkeypatch.setattr(limits, "HELD_AUDIO_SECONDS", 1)
    found = [post(client, file=encode(np.zeros(16000 * x))) for x in (4, 2, 1)]
    assert found[0].error == "400 The file is longer than the limit of 3 seconds."
    assert found[1].status == 429
    assert found[2].ok == {"text": "", "usage": {"type": "duration", "seconds": 1}}


def test_a_client_that_leaves_frees_its_work_and_a_full_queue_refuses(client, model, gate):
    long = form(file=encode(np.tile(read_audio(SPEECH), 9)))
    gate(model._transcriber, "step")
    with client.begin(PATH, long, kind=KIND):
        eventually(lambda: gate.calls)
        other = client.begin(PATH, form(), kind=KIND)
        eventually(lambda: client.metric("preheat:num_requests_queued") == 2)
        assert post(client).status == 429
    eventually(lambda: client.metric("preheat:num_requests_queued") == 1)
    gate.open()
    assert read_reply(other).ok["text"] == ""
    assert len(gate.calls) == 2
    assert (whisper_model()._core.scheduler.blocks.used, model._held_samples) == (0, 0)


def test_a_failed_step_is_an_error_and_not_an_empty_text(client, monkeypatch):
    def fail(*_):
        raise RuntimeException("The device fell over.")

    with monkeypatch.context() as patch:
        patch.setattr(whisper_model()._core.runner, "start", fail)
        assert post(client, file=SPEECH.read_bytes(), language="en").status == 500
    assert post(client).ok


NAMES = ["model", "file", "language", "prompt", "temperature", "response_format", "stream"]
NAMES += ["timestamp_granularities[]", "timestamp_granularities", "", "[]"]
EDGES = [
    "",
    "nan",
    "1",
    "-1",
    "1e999",
    "null",
    "srt",
    "verbose_json",
    "en",
    "<|en|>",
    "\0",
    "segment",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    fields=st.dictionaries(
        st.sampled_from(NAMES),
        st.sampled_from(EDGES) | st.text(max_size=4) | st.binary(),
        max_size=2,
    ),
    damage=st.none() | st.tuples(st.integers(0, 400), st.integers(0, 500), st.binary(max_size=4)),
    path=st.sampled_from([PATH, "/v1/audio/translations"]),
    kind=st.sampled_from([KIND] * 9 + ["multipart/form-data", "text/plain", f'{KIND}"', ";", ""]),
)
def test_a_malformed_form_is_answered_or_refused(client, fields, damage, path, kind):
    body = form(**fields)
    if damage:
        place, length, noise = damage
        body = body[:place] + noise + body[place + length :]
    reply = client(path, body, Content_Type=kind)
    assert reply.status == 200 or reply.json["error"]["type"] == "invalid_request_error"
