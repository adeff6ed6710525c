"""LoRA: PEFT folders against merged weights, and `.onnx_adapter` against onnxruntime-genai."""

import gc
import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy

import preheat.genai as og
from corpus.reference import worst_error
from tests.support.genai import (
    ALL_OF_CHURN,
    TINY,
    Reference,
    assert_as_alone,
    begin,
    churn,
    drain,
    edited_graph,
    finish,
    open_model,
    some_tokens,
    start,
    write_concatenating_folder,
    write_folder,
)
from tests.support.models import noise

PROMPT = some_tokens(9).tolist()
COLUMNS = {
    "self_attn.q_proj": {"attn/qkv_proj": slice(0, 64)},
    "self_attn.k_proj": {"attn/qkv_proj": slice(64, 96)},
    "self_attn.v_proj": {"attn/qkv_proj": slice(96, 128)},
    "self_attn.qkv_proj": {"attn/qkv_proj": slice(0, 128)},
    "self_attn.o_proj": {"attn/o_proj": slice(0, 64)},
    "mlp.gate_up_proj": {"mlp/gate_proj": slice(0, 64), "mlp/up_proj": slice(0, 64)},
    "mlp.down_proj": {"mlp/down_proj": slice(0, 64)},
}
"""Which columns of which matmuls each module's outputs are."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tiny"), replace(TINY, layers=2, block=0))


def write_peft(path, folder, modules, rank, layers=(0, 1), **config):
    """The adapter's folder, and the logits of a model that has it merged."""
    config, tensors = {"r": rank, "lora_alpha": 6, **config}, {}
    model = onnx.load(folder / "model.onnx")
    weights = {x.name: x for x in model.graph.initializer}
    for layer in layers:
        for module in modules:
            width = sum(x.stop - x.start for x in COLUMNS[module].values())
            a, b = (noise(*x, scale=0.2, seed=len(tensors)) for x in ((rank, 64), (width, rank)))
            name = f"base_model.model.model.layers.{layer}.{module}"
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            update = (b @ a).T * 6 / (rank**0.5 if config.get("use_rslora") else rank)
            parts = np.split(update, len(COLUMNS[module]), 1)
            for (matmul, columns), part in zip(COLUMNS[module].items(), parts, strict=True):
                (node,) = (x for x in model.graph.node if f"layers.{layer}/{matmul}/" in x.name)
                merged = onnx.numpy_helper.to_array(old := weights[node.input[1]]).copy()
                merged[:, columns] += part
                old.CopyFrom(onnx.numpy_helper.from_array(merged, old.name))
    (path / "merged").mkdir(parents=True)
    safetensors.numpy.save_file(tensors, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(json.dumps(config))
    onnx.save(model, path / "merged" / "model.onnx")
    shutil.copy(folder / "genai_config.json", path / "merged")
    return path, Reference(path / "merged")


@pytest.fixture(scope="module")
def peft(folder, tmp_path_factory):
    root, split = tmp_path_factory.mktemp("peft"), [x for x in COLUMNS if "qkv" not in x]
    fused = ["self_attn.qkv_proj", "mlp.down_proj"]
    return {
        "wide": write_peft(root / "wide", folder, split, 20),
        "narrow": write_peft(root / "narrow", folder, fused, 3, layers=[1], use_rslora=True),
    }


def assert_each_request_has_its_own_adapter(model, folder, peft):
    engine, adapters = og.Engine(model), og.Adapters(model)
    references = {None: Reference(folder)} | {name: x for name, (_, x) in peft.items()}
    for name, (path, _) in peft.items():
        adapters.load(path, name)
    for number in range(2):
        options = {"max_generated_tokens": 3, "logprobs": 3}
        chosen = {name: {"adapter": (adapters, name)} if name else {} for name in references}
        requests = {name: begin(engine, PROMPT, **options, **x) for name, x in chosen.items()}
        events = drain(engine)
        for name, request in requests.items():
            assert_as_alone(PROMPT, events[request], references[name])
            assert events[request][-1].usage.cached_prompt_tokens == 8 * number
    return engine, adapters


def test_requests_with_different_adapters_share_a_batch_and_no_block(folder, peft, builds):
    model = open_model(folder, batching={"block_size": 4})
    engine, adapters = assert_each_request_has_its_own_adapter(model, folder, peft)
    builds.clear()
    for name in peft:
        adapters.unload(name)
    adapters.load(peft["narrow"][0], "wide")
    request = begin(engine, PROMPT, max_generated_tokens=2, logprobs=2, adapter=(adapters, "wide"))
    events = drain(engine)[request]
    assert_as_alone(PROMPT, events, peft["narrow"][1])
    assert (events[-1].usage.cached_prompt_tokens, builds) == (0, [])


@pytest.mark.gpu
def test_requests_with_different_adapters_share_a_batch_on_a_real_gpu(folder, peft):
    model = open_model(folder, "cuda", batching={"block_size": 4})
    assert_each_request_has_its_own_adapter(model, folder, peft)


def test_each_request_gets_its_own_adapters_logits_under_churn_and_preemption(folder, peft):
    limits = {"block_size": 4, "num_blocks": 14, "max_scheduled_tokens": 9}
    adapters, adapted = og.Adapters(model := open_model(folder, batching=limits)), []
    for name, (path, reference) in peft.items():
        adapters.load(path, name)
        adapted.append(({"adapter": (adapters, name)}, reference))
    assert churn(model, Reference(folder), 45, adapted) == ALL_OF_CHURN


def test_a_generators_adapter_applies_to_its_whole_text(folder, peft, provider):
    model = open_model(folder, "cuda" if "CUDA" in provider else "cpu")
    (path, reference), adapters = peft["narrow"], og.Adapters(model)
    adapters.load(str(path), "a")
    generator = start(model, PROMPT[:3])
    generator.set_active_adapter(adapters, "a")
    generator.generate_next_token()
    wanted = reference(generator.get_sequence(0))
    assert worst_error([generator.get_logits()[0, 0]], [wanted]) < 1e-5
    with pytest.raises(RuntimeError, match="in use"):
        adapters.unload("a")
    del generator
    gc.collect()
    adapters.unload("a")


@pytest.mark.parametrize("has_defaults", [True, False])
def test_an_onnx_adapter_gives_onnxruntime_genais_tokens(tmp_path, has_defaults):
    """The model has a LoRA branch whose weights are inputs, as Olive leaves it."""
    peer, folder, node = (
        pytest.importorskip("onnxruntime_genai"),
        tmp_path / "m",
        onnx.helper.make_node,
    )
    factors = {
        "x.lora_A.weight": noise(64, 4, scale=0.5),
        "x.lora_B.weight": noise(4, 128, scale=0.5),
    }
    with edited_graph(write_folder(folder)) as graph:
        (at,) = (n for n, x in enumerate(graph.node) if "qkv_proj" in x.name)
        (x, *_), (y,) = graph.node[at].input, graph.node[at].output
        graph.node[at].output[0], (a, b) = "plain", factors
        branch = [node("MatMul", [x, a], ["low"]), node("MatMul", ["low", b], ["update"])]
        for new in reversed([*branch, node("Add", ["plain", "update"], [y])]):
            graph.node.insert(at + 1, new)
        for name, shape in zip(factors, ([64, "r"], ["r", 128]), strict=True):
            graph.input.append(onnx.helper.make_tensor_value_info(name, 1, shape))
            empty = np.zeros([0 if n == "r" else n for n in shape], "f4")
            graph.initializer.extend([onnx.numpy_helper.from_array(empty, name)] * has_defaults)
    file = onnxruntime.AdapterFormat()
    file.set_parameters(
        {k: onnxruntime.OrtValue.ortvalue_from_numpy(x) for k, x in factors.items()}
    )
    file.export_adapter(path := str(tmp_path / "a.onnx_adapter"))

    def generate(og, is_on):
        adapters = og.Adapters(model := open_model(folder, og=og))
        adapters.load(path, "a")
        return finish(start(model, PROMPT, og, adapter=is_on and (adapters, "a"), max_length=20))

    plain = finish(start(open_model(write_folder(tmp_path / "plain")), PROMPT, max_length=20))
    assert generate(og, True) == generate(peer, True) != generate(og, False) == plain
    data = (tmp_path / "a.onnx_adapter").read_bytes()
    for length in (0, 6, 40, len(data) // 2, len(data) - 9):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(
            RuntimeError, match=r"cut (is not a valid .onnx_adapter|has .*not a LoRA input)"
        ):
            og.Adapters(open_model(folder)).load(tmp_path / "cut", "a")
    with pytest.raises(RuntimeError, match="which is not a LoRA input of the model"):
        og.Adapters(open_model(tmp_path / "plain")).load(path, "a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.0.mlp.down_proj.lora_A.weight": noise(2, 65)}, "does not fit the model"),
        ({"layers.0.mlp.down_proj.lora_A.weight": noise(2, 64) * np.inf}, "not finite"),
        ({"layers.0.mlp.down_proj.lora_magnitude_vector": noise(64)}, "not a LoRA factor"),
        ({"layers.1.mlp.down_proj.lora_A.weight": noise(2, 64)}, "lacks one of the two factors"),
        ({f"layers.7.mlp.up_proj.lora_{x}.weight": noise(2, 2) for x in "AB"}, "no such matmul"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_faulty_adapter_is_explained(folder, tmp_path, changes, message):
    good = {"lora_A": noise(2, 64), "lora_B": noise(64, 2)}
    tensors = {f"layers.0.mlp.down_proj.{name}.weight": x for name, x in good.items()}
    safetensors.numpy.save_file(tensors | changes, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    adapters = og.Adapters(open_model(folder))
    with pytest.raises(RuntimeError, match=message):
        adapters.load(tmp_path, "a")
    with pytest.raises(RuntimeError, match="No adapter is loaded under the name 'a'"):
        adapters.unload("a")


def test_an_absent_adapter_is_explained(folder, tmp_path):
    with pytest.raises(RuntimeError, match=r"There is no adapter at .*absent\. Give a folder"):
        og.Adapters(open_model(folder)).load(tmp_path / "absent", "a")


def test_an_adapter_for_edited_weights_is_refused(folder, tmp_path):
    """PEFT takes PiSSA's first factors out of the model's weights as it loads the adapter."""
    path, _ = write_peft(tmp_path, folder, ["mlp.down_proj"], 2, init_lora_weights="pissa_niter_4")
    with pytest.raises(RuntimeError, match="changes the model's own weights"):
        og.Adapters(open_model(folder)).load(path, "a")


@pytest.mark.parametrize("beams", [1, 3])
def test_setting_the_same_adapter_midway_changes_nothing(folder, peft, beams):
    """Rows that have ended stay so, and beams keep their scores."""
    prompts = [PROMPT, PROMPT[::-1]]

    def generate(eos, *, sets_again):
        adapters = og.Adapters(model := open_model(folder, eos_token_id=eos))
        adapters.load(peft["narrow"][0], "narrow")
        options = {"batch_size": 2, "num_beams": beams, "max_length": 16}
        generator = start(model, prompts, adapter=(adapters, "narrow"), **options)
        for _ in range(3):
            generator.generate_next_token()
        if sets_again:
            generator.set_active_adapter(adapters, "narrow")
        return finish(generator, 2)

    eos = generate(256, sets_again=False)[0][len(PROMPT) + 1]
    assert generate(eos, sets_again=True) == generate(eos, sets_again=False)


@pytest.mark.integration
def test_a_decoder_that_concatenates_its_cache_takes_adapters_too(tmp_path):
    folder, a, b = write_concatenating_folder(tmp_path / "model"), noise(3, 32), noise(260, 3)
    with edited_graph(folder) as graph:
        graph.node[-1].name = "/model/layers.0/attn/o_proj/MatMul"
    with edited_graph(merged := shutil.copytree(folder, tmp_path / "merged")) as graph:
        head = onnx.numpy_helper.to_array(graph.initializer[-1]) + (b @ a).T
        graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(head, "head"))
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 3, "lora_alpha": 3}))

    adapters = og.Adapters(model := open_model(folder))
    adapters.load(tmp_path, "a")
    generators = start(model, PROMPT, adapter=(adapters, "a")), start(model, PROMPT)
    for _ in range(2):
        for generator, reference in zip(generators, map(Reference, (merged, folder)), strict=True):
            wanted = reference(generator.get_sequence(0))
            assert worst_error([generator.get_logits()[0, 0]], [wanted]) < 1e-5
            generator.generate_next_token()
