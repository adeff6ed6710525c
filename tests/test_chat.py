"""What surrounds generation: folders, options, the tokenizer and `preheat chat`."""

import io
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers

import preheat.genai as og
from preheat.cli import main
from preheat.cli.hub import locate_folder
from preheat.errors import NoSuchFile
from preheat.genai.conversation import Conversation
from tests.support.genai import END, finish, open_model, start, write_folder

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


@pytest.fixture(autouse=True)
def _compile_once(cache_dir, shared_cache, monkeypatch):
    monkeypatch.setenv("PREHEAT_CACHE_DIR", str(shared_cache))


@pytest.fixture
def model(folder):
    return open_model(folder)


def edit_config(old, new):
    def edit(folder):
        path = folder / "genai_config.json"
        path.write_text(path.read_text().replace(old, new))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "model.onnx").write_text(LFS_POINTER), "LFS pointer.*git lfs pull"),
        (lambda x: (x / "model.onnx.data").write_text(LFS_POINTER), "onnx.data is a Git LFS"),
        (lambda x: (x / "tokenizer.json").write_text(LFS_POINTER), "tokenizer.json is a Git LFS"),
        (lambda x: (x / "model.onnx").unlink(), "model.onnx: No such file.*Download"),
        (lambda x: (x / "model.onnx.data").unlink(), "model.onnx.data: No such file.*Download"),
        (lambda x: (x / "genai_config.json").unlink(), "not a GenAI folder"),
        (lambda x: (x / "genai_config.json").write_text("{"), "not valid JSON"),
        (edit_config('"head_size"', '"other"'), "lacks model.decoder.head_size"),
        (edit_config('"vocab_size": 260', '"vocab_size": 300'), "logits for 260 tokens"),
        (
            edit_config('"num_hidden_layers": 1', '"num_hidden_layers": 2'),
            "'past_key_values.1.key'",
        ),
        (edit_config('"model.onnx"', '"../model.onnx"'), "outside its folder"),
    ],
)
def test_a_faulty_folder_is_explained(folder, tmp_path, damage, message):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(RuntimeError, match=message):
        og.Tokenizer(open_model(copy))


def test_a_repositorys_root_lists_its_variants(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "gpu" / "int4")
    with pytest.raises(RuntimeError, match=r"Give one of them:\n.*gpu.int4"):
        og.Model(tmp_path)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_too_little_memory_for_the_weights_is_explained(folder, fake_driver, monkeypatch, device):
    fake_driver.capacity = 1000
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(RuntimeError, match=r"too little memory for the model's weights.*smaller"):
        open_model(folder, device)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1], {"top_q": 1}, "no search option 'top_q'"),
        ([1], {"top_k": "3"}, "top_k must be a whole number"),
        ([1], {"do_sample": 1}, "do_sample must be True or False"),
        ([1], {"max_length": 401}, "at most 400, the model's context_length"),
        ([1], {"num_return_sequences": 2}, "at most 1, num_beams"),
        ([1], {"do_sample": True, "num_beams": 2}, "cannot sample"),
        ([1] * 5, {"max_length": 4.0}, "5 tokens, but max_length is 4. Raise"),
        ([1] * 401, {}, "the model's context is 400. Shorten"),
        ([260], {}, "260 is not in the vocabulary"),
        ([[1], [2]], {}, "batch_size is 1"),
        ([], {}, "empty"),
    ],
)
def test_a_faulty_request_is_explained(model, prompt, options, message):
    with pytest.raises(RuntimeError, match=message):
        start(model, prompt, **options)


def test_generating_needs_a_prompt_and_room(model):
    with pytest.raises(RuntimeError, match="no prompt"):
        og.Generator(model, og.GeneratorParams(model)).generate_next_token()
    with pytest.raises(RuntimeError, match="reached max_length"):
        start(model, [1, 2], max_length=2).generate_next_token()


def test_text_survives_the_tokenizer_and_its_stream(folder):
    tokenizer = og.Tokenizer(folder)
    ids = tokenizer.encode("<|user|>naïve 😀<|end|>")
    stream = tokenizer.create_stream()
    assert [x for x in map(stream.decode, ids) if x] == list("naïve 😀")
    assert tokenizer.decode(ids) == "naïve 😀"
    batch = tokenizer.encode_batch(["ab", "c"])
    assert batch.as_numpy()[1].tolist() == [tokenizer.to_token_id("c"), END]
    assert tokenizer.decode_batch(batch) == ["ab", "c"]


def test_a_stream_outlives_bytes_that_are_not_text(folder, tmp_path):
    vocabulary = {"<0x0A>": 0, "<0xF0>": 1, "a": 2}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    inner.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(folder / "genai_config.json", tmp_path)
    stream = og.Tokenizer(tmp_path).create_stream()
    assert "".join(map(stream.decode, [0, 1, 2, 2])) == "\n\ufffdaa"


def test_chat_templates_are_rendered_in_a_sandbox(folder):
    render, messages = og.Tokenizer(folder).apply_chat_template, '[{"role":"user","content":"Hi"}]'
    assert render(messages) == "<|user|>Hi<|end|><|assistant|>"
    assert render(messages, add_generation_prompt=False) == "<|user|>Hi<|end|>"
    assert render(messages, template_str="{{ tools | tojson }}", tools='["<é>"]') == '["<é>"]'
    with pytest.raises(RuntimeError, match="what no template may do"):
        render(messages, template_str="{{ messages.__class__.__base__ }}")
    with pytest.raises(RuntimeError, match="failed: No users"):
        render(messages, template_str="{{ raise_exception('No users') }}")


def test_a_second_start_compiles_nothing_and_stands_in_for_onnxruntime_genai(folder, model):
    (expected,) = finish(start(model, [1, 2], max_length=6))
    script = f"""
import sys, preheat
preheat.replace_onnxruntime()
import onnxruntime_genai as og
config = og.Config({str(folder)!r})
config.clear_providers()
model = og.Model(config)
params = og.GeneratorParams(model)
params.input_ids = [1, 2]
params.set_search_options(max_length=6)
print(model.generate(params)[0], "preheat.compiler" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == f"{expected} False"


def test_a_later_turn_reads_only_what_is_new(model, monkeypatch):
    tokenizer = og.Tokenizer(model)
    conversation = Conversation(model, tokenizer, "Be brief.", None)
    generate, answer = og.Generator.generate_next_token, iter(tokenizer.encode("Yes<|end|>No"))

    def scripted(generator):
        wanted = next(answer)
        generator.set_logits([token == wanted for token in range(260)])
        generate(generator)

    monkeypatch.setattr(og.Generator, "generate_next_token", scripted)
    assert "".join(conversation.reply("A?", None)) == "Yes"
    assert "".join(conversation.reply("B?", 2)) == "No"
    assert conversation.pace.prompt_tokens == len(
        tokenizer.encode("<|end|><|user|>B?<|end|><|assistant|>")
    )
    assert tokenizer.decode(conversation._generator.get_sequence(0)) == "Be brief.A?YesB?No"


def chat(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["chat", *map(str, arguments), "--device", "cpu", "--max-tokens", "5"])
    return ended.value.code


def test_chat_answers_a_prompt_and_reports_its_pace(folder, capsys):
    assert not chat(folder, "--prompt", "Hello", "--system", "Be brief.", "--temperature", "0")
    printed = capsys.readouterr()
    assert printed.out.strip()
    assert "19 tokens read; first token in" in printed.err
    assert "5 tokens at" in printed.err


def test_a_chat_goes_on_after_ctrl_c_and_after_a_question_that_is_too_long(
    folder, capsys, monkeypatch
):
    decode, calls = og.TokenizerStream.decode, iter(range(99))

    def interrupted(stream, token):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return decode(stream, token)

    monkeypatch.setattr(og.TokenizerStream, "decode", interrupted)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n{'x' * 500}\nTwo\n"))
    assert not chat(folder)
    _, stopped, refused, answered = capsys.readouterr().err.splitlines()
    assert stopped.endswith("stopped]")
    assert "context is 400" in refused
    assert "5 tokens at" in answered


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A pretended repository. Gives the files that have been asked for."""
    variants = [
        "cpu_and_mobile/cpu-int4",
        "directml/dml-int4",
        "cuda/fp16",
        "cuda/int4",
        "npu/qnn-int4",
    ]
    names = ["genai_config.json", "model.onnx", "configuration.py"]
    files, asked = [f"{variant}/{name}" for variant in variants for name in names], []

    def download(repo, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


@pytest.mark.parametrize(
    ("address", "on_gpu", "variant"),
    [
        ("hf://a/b", True, "cuda/int4"),
        ("hf://a/b@main", False, "cpu_and_mobile/cpu-int4"),
        ("hf://a/b/cuda/", False, "cuda/int4"),
        ("hf://a/b/cuda/fp16", True, "cuda/fp16"),
    ],
)
def test_only_the_right_variant_is_downloaded(hub, tmp_path, address, on_gpu, variant):
    assert locate_folder(address, on_gpu=on_gpu) == tmp_path / variant
    assert hub == [f"{variant}/genai_config.json", f"{variant}/model.onnx"]


def test_a_wrong_subfolder_lists_the_right_ones(hub):
    with pytest.raises(NoSuchFile, match=r"These do: cpu_and_mobile/cpu-int4, cuda/fp16"):
        locate_folder("hf://a/b/cud", on_gpu=True)
