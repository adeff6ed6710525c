"""whisper-tiny, through the function, the command and onnxruntime-genai's processor."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import preheat.genai as og
from benchmarks.generation import whisper as benchmark
from corpus.speech import TEXT, word_errors, words
from preheat.cli import main
from preheat.genai.audio import read_audio
from preheat.speech import transcribe
from preheat.speech.whisper import Whisper
from tests.support.audio import SENTENCES, SPEECH, encode, whisper_model
from tests.support.models import noise

pytestmark = pytest.mark.corpus
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def test_a_long_recording_keeps_its_words_and_times():
    speech = read_audio(SPEECH)
    samples = np.concatenate(
        [noise(80_000) / 1000, speech, np.zeros(35 * 16000, np.float32), *[speech] * 3]
    )
    transcript = transcribe(whisper_model(), samples, beams=2)
    assert word_errors(f"{SENTENCES} " * 4, transcript.text) == 0
    assert (transcript.language, transcript.duration) == ("en", len(samples) / 16000)
    starts = [x.start for x in transcript.segments if "weather" in x.text]
    np.testing.assert_allclose(starts, [5, 50.9, 61.8, 72.8], atol=1)


@pytest.mark.parametrize("gain", [1e-3, 32768])
def test_the_level_does_not_matter(gain):
    transcript = transcribe(whisper_model(), read_audio(SPEECH) * gain, language="en", beams=1)
    assert word_errors(SENTENCES, transcript.text) == 0


def test_a_faint_speaker_between_loud_ones_is_heard():
    speech = read_audio(SPEECH)
    faint = np.pad(speech[38_000:122_000] / 100, 16000)
    samples = np.concatenate([speech[:38_000], faint, speech[122_000:]])
    transcript = transcribe(whisper_model(), samples, language="en", beams=1)
    assert word_errors(SENTENCES, transcript.text) == 0


def test_silence_and_hiss_have_no_words():
    for samples in (np.zeros(0), np.zeros(10**6), noise(160_000) / 10):
        transcript = transcribe(whisper_model(), samples, beams=1)
        assert (transcript.segments, transcript.language) == ((), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "english"}, "no language 'english'. It has: af, am"),
        ({"task": "sing"}, "not 'sing'"),
        ({"prompt": "word " * 300}, "may have 223 tokens"),
        ({"beams": 0}, "num_beams is 0"),
        ({"temperature": 2}, "from 0 to 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RuntimeError, match=message):
        transcribe(whisper_model(), np.zeros(9), **options)


def test_the_tokenizer_gives_what_the_published_settings_list():
    vocabulary = Whisper(whisper_model()).vocabulary
    file = huggingface_hub.hf_hub_download("openai/whisper-tiny", "generation_config.json")
    settings = json.loads(Path(file).read_bytes())
    assert vocabulary.suppressed == [x for x in settings["suppress_tokens"] if x < vocabulary.end]
    assert vocabulary.languages == {x[2:-2]: n for x, n in settings["lang_to_id"].items()}
    _, *tokens = vocabulary.context("é <|translate|>")
    assert max(tokens) < vocabulary.end
    assert vocabulary.decode(tokens) == " é <|translate|>"


def test_the_processor_gives_onnxruntime_genais_inputs():
    peer, model = pytest.importorskip("onnxruntime_genai"), whisper_model()
    # It pads in its own way, and not as Whisper was trained, so the clips' ends are silent.
    files = [encode(np.pad(read_audio(SPEECH)[:x], 999)) for x in (50_000, 150_000)]
    theirs = peer.Model(str(model._model_config.folder)).create_multimodal_processor()
    wanted = theirs([PROMPT] * 2, audios=peer.Audios.open_bytes(*files))
    processor = model.create_multimodal_processor()
    found = processor([PROMPT] * 2, audios=og.Audios.open_bytes(*files))
    assert sorted(found.keys()) == sorted(wanted.keys())
    for name, tensor in found.items():
        np.testing.assert_allclose(
            tensor.as_numpy(), wanted[name].as_numpy(), atol=1e-3, strict=True
        )
    with pytest.raises(RuntimeError, match=r"Clip 0 lasts 31\.00 s"):
        processor(PROMPT, audios=og.Audios.open_bytes(encode(np.zeros(31 * 16000))))


def test_the_command(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["transcribe", folder, *arguments, "--beams", "1", "--device", "cpu"])
        return ended.value.code, *capsys.readouterr()

    folder = str(whisper_model()._model_config.folder)
    monkeypatch.setattr(og, "Model", lambda _: whisper_model())
    monkeypatch.chdir(tmp_path)
    shutil.copy(SPEECH, "talk.opus")
    (tmp_path / "empty.wav").touch()
    (tmp_path / "quiet.wav").write_bytes(encode(np.zeros(999)))
    status, out, err = run("empty.wav", "talk.opus", "quiet.wav", "--format", "json")
    assert (status, err) == (1, "Error: empty.wav is empty.\n")
    talk, quiet = map(json.loads, out.splitlines())
    assert (talk["file"], quiet["file"], quiet["text"]) == ("talk.opus", "quiet.wav", "")
    assert word_errors(SENTENCES, talk["text"]) == 0
    subtitles = "talk.opus", "quiet.wav", "--format", "srt", "--language", "en"
    assert "need --output-dir" in run(*subtitles)[0]
    assert run(*subtitles, "--output-dir", "out") == (0, "", "")
    assert (tmp_path / "out" / "talk.srt").read_text().startswith("1\n00:00:00,000 --> ")
    assert "talk.srt exists" in run(*subtitles, "--output-dir", "out")[0]
    same_stem = run("a/talk.mp3", "b/Talk.mp4", "--output-dir", "new")
    assert "talk.mp3 and b" in same_stem[0]
    assert not (tmp_path / "new").exists()


@pytest.mark.exhaustive
def test_three_minutes_have_at_most_a_point_more_word_errors_than_in_faster_whisper():
    try:
        file = benchmark.recording("ljspeech").read_bytes()
        theirs = benchmark.through_faster_whisper(file, 5)
    except ImportError as missing:
        pytest.skip(f"needs the tools of `benchmarks whisper` (benchmarks/README.md): {missing}")
    ours = transcribe(whisper_model(), file)
    assert ours.duration > 170
    assert word_errors(TEXT, ours.text) <= word_errors(TEXT, theirs) + len(words(TEXT)) / 100
