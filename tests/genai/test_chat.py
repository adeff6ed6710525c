"""What surrounds generation: folders, options and `preheat chat`."""

import io
import json
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

import preheat.genai as og
from preheat.cli import main
from preheat.errors import EPFail, NoSuchFile
from preheat.genai import logs
from preheat.genai.conversation import Conversation
from preheat.sources.hub import locate_folder
from tests.support.genai import (
    finish,
    open_model,
    start,
    write_folder,
    write_sentencepiece_tokenizer,
)
from tests.support.stored import printed_json, python

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tiny"))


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
        (edit_config('"head_size"', '"other"'), "at model.decoder: .*missing.*head_size"),
        (edit_config('"vocab_size": 260', '"vocab_size": 300'), "logits for 260 tokens"),
        (
            edit_config('"num_hidden_layers": 1', '"num_hidden_layers": 2'),
            "'past_key_values.1.key'",
        ),
        (edit_config('"model.onnx"', '"../model.onnx"'), "outside its folder"),
        (edit_config('"logits": "logits"', '"logits": ""'), "outputs.logits: .* length >= 1"),
        (edit_config('"input_ids": "input_ids"', '"input_ids": ""'), "inputs.input_ids: "),
        (edit_config('"present.%d.key"', '""'), "present_key_names: .* length >= 1"),
        (edit_config('"present.%d.key"', '"logits"'), "the name 'logits' to two tensors"),
        (edit_config('"num_hidden_layers": 1', '"num_hidden_layers": 0'), "layers: .* >= 1"),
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
        ([1], {"top_k": 10**400}, "top_k is out of range"),
        ([1], {"temperature": -(10**400)}, "temperature is out of range"),
        ([1], {"do_sample": 1}, "do_sample must be True or False"),
        ([1], {"max_length": 401}, "at most 400, the model's context_length"),
        ([1], {"num_return_sequences": 2}, "at most 1, num_beams"),
        ([1], {"do_sample": True, "num_beams": 2}, "cannot sample"),
        ([1], {"length_penalty": -1000, "num_beams": 2}, "that power is out of range"),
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


def test_an_unknown_search_option_in_a_configuration_is_refused_unless_it_is_off(folder):
    config = og.Config(folder)
    config.clear_providers()
    config.overlay('{"search": {"blank_penalty": 0, "top_k": 0}}')
    assert og.GeneratorParams(og.Model(config)).get_search_options()["top_k"] == 0
    config.overlay('{"search": {"typical_p": 0.1}}')
    with pytest.raises(RuntimeError, match="no search option 'typical_p'"):
        og.GeneratorParams(og.Model(config))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ep.context_enable": "1"}, "EP context"),
        ({"session.model_external_initializers_file_folder_path": "x"}, "from its own folder"),
        ({"log_severity_level": 9}, "severity must be from 0"),
    ],
)
def test_a_session_option_that_cannot_be_honoured_is_refused(folder, options, message):
    with pytest.raises(RuntimeError, match=message):
        open_model(folder, decoder={"session_options": options})


def test_a_folders_weights_can_be_kept_out_of_the_cache(folder, model, tmp_path, monkeypatch):
    def stored_bytes(entry):
        monkeypatch.setenv("PREHEAT_CACHE_DIR", str(store := tmp_path / entry))
        options = {"preheat.cache_weights": entry, "preheat.compile": "wait"}
        opened = open_model(folder, decoder={"session_options": options})
        assert finish(start(opened, [1], max_length=4)) == finish(start(model, [1], max_length=4))
        return sum(x.stat().st_size for x in store.glob("**/weights/**/*") if x.is_file())

    assert stored_bytes("0") == 0 < stored_bytes("1")


def config_with(folder, session_options):
    config = og.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    return config


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(ordinal):
        raise EPFail("There is no driver.")

    monkeypatch.setattr("preheat.runtime.gpu.open_gpu", refuse)


def test_falling_back_to_the_cpu_can_be_logged_or_forbidden(folder, no_gpu, capsys):
    og.Model(config_with(folder, {"log_id": "mine", "log_severity_level": 1}))
    assert "[I:preheat:mine] The model runs on the CPU" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match=r"disable_cpu_ep_fallback is 1\. There is no driver"):
        og.Model(config_with(folder, {"session.disable_cpu_ep_fallback": "1"}))


def test_the_log_goes_where_it_is_sent(folder, no_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PREHEAT_COMPILE", "wait")  # Or a later model would log unbuilt kernels.
    monkeypatch.setattr(logs, "_settings", logs._LogSettings())
    og.set_log_callback((lines := []).append)
    og.Model(folder)
    assert not lines
    og.set_log_options(enabled=True, model_logits=True)
    og.Model(folder)
    assert "no trace of model_logits" in lines[0]
    assert "runs on the CPU" in lines[1]
    og.set_log_options(filename=str(tmp_path / "log"))
    og.Model(folder)
    assert (tmp_path / "log").read_text() == lines[1]
    assert not capsys.readouterr().err
    with pytest.raises(RuntimeError, match="no log option 'enable'"):
        og.set_log_options(enable=True)


@pytest.mark.parametrize("provider", ["cuda", "rocm", "NvTensorRtRtx", "cpu"])
def test_every_providers_options_are_read(folder, fake_driver, provider):
    config = og.Config(folder)
    config.set_provider_option(provider, "tunable_op_enable", "perhaps")
    with pytest.raises(RuntimeError, match="'tunable_op_enable' must be one of"):
        og.Model(config)


def test_generating_needs_a_prompt_and_room(model):
    with pytest.raises(RuntimeError, match="no prompt"):
        og.Generator(model, og.GeneratorParams(model)).generate_next_token()
    with pytest.raises(RuntimeError, match="reached max_length"):
        start(model, [1, 2], max_length=2).generate_next_token()


@pytest.mark.integration
def test_a_second_start_compiles_nothing_and_stands_in_for_onnxruntime_genai(folder, model):
    (expected,) = finish(start(model, [1, 2], max_length=6))
    script = f"""
import json, sys, preheat
preheat.replace_onnxruntime()
import onnxruntime_genai as og
config = og.Config({str(folder)!r})
config.clear_providers()
model = og.Model(config)
params = og.GeneratorParams(model)
params.input_ids = [1, 2]
params.set_search_options(max_length=6)
print(json.dumps([model.generate(params)[0], "preheat.compiler" in sys.modules]))
"""
    assert printed_json(python(script)) == [expected, False]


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
    assert conversation.stats.prompt_tokens == len(
        tokenizer.encode("<|end|><|user|>B?<|end|><|assistant|>")
    )
    assert tokenizer.decode(conversation._generator.get_sequence(0)) == "Be brief.A?YesB?No"


def test_an_answer_does_not_start_with_sentencepieces_space(folder, tmp_path, monkeypatch):
    copy = shutil.copytree(folder, tmp_path / "copy")
    model = open_model(write_sentencepiece_tokenizer(copy, dummy_prefix=True))
    (copy / "chat_template.jinja").write_text("<s>")
    tokenizer = og.Tokenizer(model)
    monkeypatch.setattr(og.Generator, "get_next_tokens", lambda _: tokenizer.encode("a"))
    assert "".join(Conversation(model, tokenizer, None, None).reply("?", 2)) == "a a"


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


def test_chat_refuses_a_model_with_no_template_before_loading_it(folder, tmp_path, monkeypatch):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "tokenizer_config.json").write_text("{}")
    monkeypatch.delattr(og, "Model")
    assert "has no chat template. Use `preheat generate`" in chat(copy)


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
