"""Edited decoders, beside ONNX Runtime on the unedited graphs. Most spell out their attention."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from corpus.cases import fetch
from preheat import errors
from preheat.genai import contract
from tests.support.genai import (
    TINY,
    Reference,
    edited_graph,
    open_model,
    some_tokens,
    start,
    write_folder,
)
from tests.support.models import noise
from tests.support.paged import Paged, Unedited, described, ragged_errors
from tests.support.seq2seq import POSITIONS, write_encoder_decoder
from tests.tiers import in_integration

_PAST = '"past_key_values.0.decoder.{}"'.format
_CROSS = '"past_key_values.0.encoder.{}"'.format
_NEW_CROSS = '"present.0.encoder.key", "present.0.encoder.value"'
_MERGED = f"""
    <ir_version: 10, opset_import: ["": 18]>
    decoder (int64[b, s] input_ids, int64[b, l] encoder_attention_mask, bool[1] use_cache_branch,
             float[b, l, 32] encoder_hidden_states,
             float[b, 2, p, 16] {_PAST("key")}, float[b, 2, p, 16] {_PAST("value")},
             float[b, 2, l, 16] {_CROSS("key")}, float[b, 2, l, 16] {_CROSS("value")})
        => (float[b, s, 260] logits,
            float[b, 2, t, 16] "present.0.decoder.key",
            float[b, 2, t, 16] "present.0.decoder.value",
            float[b, 2, l, 16] "present.0.encoder.key",
            float[b, 2, l, 16] "present.0.encoder.value")
    {{
        {_NEW_CROSS} = If(use_cache_branch) <
            then_branch = later () => (float[b, 2, l, 16] k0, float[b, 2, l, 16] v0) {{
                k0 = Identity({_CROSS("key")})  v0 = Identity({_CROSS("value")})
            }},
            else_branch = first () => (float[b, 2, l, 16] k1, float[b, 2, l, 16] v1) {{
                codes, step, middle = DynamicQuantizeLinear(encoder_hidden_states)
                coarse = DequantizeLinear(codes, step, middle)
                e4 = Reshape(coarse, split)  k1 = Transpose<perm = [0, 2, 1, 3]>(e4)  v1 = Sin(k1)
            }}>
        x = Gather(words, input_ids)  x4 = Reshape(x, split)  q = Transpose<perm = [0, 2, 1, 3]>(x4)
        new = Tanh(q)
        k = Concat<axis = 2>({_PAST("key")}, new)  v = Concat<axis = 2>({_PAST("value")}, q)
        "present.0.decoder.key" = Identity(k)  "present.0.decoder.value" = Identity(v)
        length = Shape<start = 2, end = 3>(k)  count = Squeeze(length)
        behind = Range(count, nought, back)  bias = Gather<axis = 2>(biases, behind)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  products = MatMul(q, kt)
        scores = Add(products, bias)  weights = Softmax(scores)  y = MatMul(weights, v)
        mask = Cast<to = 1>(encoder_attention_mask)  logs = Log(mask)
        hidden = Unsqueeze(logs, axes)
        ct = Transpose<perm = [0, 1, 3, 2]>("present.0.encoder.key")  raw = MatMul(y, ct)
        masked = Add(raw, hidden)  shares = Softmax(masked)
        z = MatMul(shares, "present.0.encoder.value")
        h4 = Add(y, z)  h = Reshape(h4, joined)
        logits = MatMul(h, head)
    }}"""
"""It has a relative bias as T5 does, for one token, and quantises its source dynamically."""


def write_merged(folder, old="", new=""):
    write_encoder_decoder(folder)
    assert old in _MERGED
    model = onnx.parser.parse_model(_MERGED.replace(old, new))
    shapes = {"words": (260, 32), "biases": (2, 1, POSITIONS), "head": (32, 260)}
    constants = {name: noise(*shape, scale=0.5) for name, shape in shapes.items()}
    constants |= {"split": [0, 0, 2, 16], "joined": [0, 1, 32], "axes": [1, 2]}
    for name, value in (constants | {"nought": 0, "back": -1, "three": 3}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, folder / "onnx" / "decoder_model_merged.onnx")
    return folder


@pytest.mark.parametrize("provider", ["cpu", in_integration("cuda")])
def test_a_merged_decoder_gives_each_row_its_own_logits(tmp_path, request, provider):
    if provider == "cuda":
        request.getfixturevalue("small_gpu")
    assert max(ragged_errors(*described(write_merged(tmp_path), provider))) < 1e-4


@pytest.mark.integration
def test_a_past_that_is_stacked_on_its_way_is_followed(tmp_path):
    joins = f"k = Concat<axis = 2>({_PAST('key')}, new)  v = Concat<axis = 2>({_PAST('value')}, q)"
    stacked = f"""both = Concat<axis = 0>({_PAST("key")}, {_PAST("value")})
        old_k, old_v = Split<num_outputs = 2>(both)
        k = Concat<axis = 2>(old_k, new)  v = Concat<axis = 2>(old_v, q)"""
    model_config, backend = described(write_merged(tmp_path, joins, stacked))
    model = Paged(model_config, backend, 1)
    model.encode([[8, 9]])
    wanted = Unedited(model_config)([5, 6, 7], [8, 9])
    np.testing.assert_allclose(model.step({0: [5, 6, 7]})[0], wanted, atol=1e-4)


def test_a_text_past_the_graphs_limit_fails(tmp_path):
    """Past three tokens its `If` takes the other branch, which was not compiled."""
    branches = """long = Greater(count, three)  scored = MatMul(h, head)
        logits = If(long) <then_branch = a () => (float[b, s, 260] l0) { l0 = Neg(scored) },
                           else_branch = b () => (float[b, s, 260] l1) { l1 = Identity(scored) }>"""
    model = Paged(*described(write_merged(tmp_path, "logits = MatMul(h, head)", branches)), 1)
    assert model.decoder.interface.metadata.custom_metadata_map[contract.MAX_POSITIONS] == "3"
    model.step({0: [5, 6, 7]})
    with pytest.raises(errors.InvalidArgument, match="longer than its graph allows"):
        model.step({0: [8, 9]})


_BY_LENGTH = """odd = Mod(count, three)  is_odd = Greater(odd, nought)
    h = If(is_odd) <then_branch = a () => (float[b, 1, 32] h0) { h0 = Reshape(h4, joined) },
                    else_branch = b () => (float[b, 1, 32] h1) { h1 = Reshape(y, joined) }>"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= Identity(k)", "= Neg(k)", "does not do so with 'past_key_values.0.decoder.key'"),
        (f"({_PAST('value')}, q)", f"(q, {_PAST('value')})", "does not do so with"),
        ("Softmax(scores)", "Sigmoid(scores)", "joins each past"),
        ("h4 = Add(y, z)", "m = ReduceMax(v)  h4 = Sum(y, z, m)", "this use of the input 'past_"),
        ("Add(y, z)", "Add(y, m)  m = ReduceMax(encoder_hidden_states)", "nothing to feed"),
        ("h = Reshape(h4, joined)", _BY_LENGTH, "depends on the length of its text"),
    ],
    ids=["present", "order", "no softmax", "past", "unfed", "course"],
)
def test_a_decoder_that_cannot_be_proven_is_refused(tmp_path, old, new, message):
    with pytest.raises(errors.NotImplemented, match=message):
        Paged(*described(write_merged(tmp_path, old, new)), 1).step({0: [5]})


def test_a_stage_that_needs_another_input_is_refused(tmp_path):
    folder = write_merged(tmp_path, "v1 = Sin(k1)", "v1 = Add(k1, q)")
    with pytest.raises(errors.NotImplemented, match="needs the input 'input_ids'"):
        Paged(*described(folder), 1).encode([[5, 6]])


_DECODER = """
    <ir_version: 10, opset_import: ["": 18]>
    decoder (int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids,
             float[b, 1, p, d] "past_key_values.0.key", float[b, 1, p, d] "past_key_values.0.value")
        => (float[b, s, 260] logits,
            float[b, 1, t, d] "present.0.key", float[b, 1, t, d] "present.0.value")
        <int64 nought = {0}, int64 unit = {1}, int64 switch = {8}, int64[1] zero = {0},
         int64[1] one = {1}, int64[1] last = {-1}, int64[4] split = {0, 0, 2, -1},
         int64[3] joined = {0, 0, -1}, float hidden = {-1e9}>
    {
        sizes = Shape(attention_mask)  total = Gather(sizes, unit)
        lengths = Shape(input_ids)  count = Gather(lengths, unit)  before = Sub(total, count)
        places = Range(before, total, unit)  keys = Range(nought, total, unit)
        place = Gather(short, places)
        word = Gather(words, input_ids)  x = Add(word, place)  new = Unsqueeze(x, one)
        "present.0.key" = Concat<axis = 2>("past_key_values.0.key", new)
        "present.0.value" = Concat<axis = 2>("past_key_values.0.value", new)
        both = MatMul(x, queries)  q4 = Reshape(both, split)  q = Transpose<perm = [0, 2, 1, 3]>(q4)
        kt = Transpose<perm = [0, 1, 3, 2]>("present.0.key")  products = MatMul(q, kt)
        column = Unsqueeze(places, one)  is_seen = LessOrEqual(keys, column)
        scores = Where(is_seen, products, hidden)
        weights = Softmax(scores)
        y = MatMul(weights, "present.0.value")
        y4 = Transpose<perm = [0, 2, 1, 3]>(y)  h = Reshape(y4, joined)  logits = MatMul(h, head)
    }"""
"""Two heads share one kv head. Its positions come from the mask's width."""
_PLACE, _SOFTMAX = "place = Gather(short, places)", "weights = Softmax(scores)"
_SINKS = """rows = Shape<end = 3>(scores)  shape = Concat<axis = 0>(rows, one)
    sink = Expand(sinks, shape)  wide = Concat<axis = 3>(scores, sink)
    most = ReduceMax(wide, last)  shifted = Sub(wide, most)  shares = Softmax(shifted)
    weights = Slice(shares, zero, last, last)"""


def write_decoder(folder, old="", new="", depth=32):
    write_folder(folder, replace(TINY, head_size=depth))
    assert old in _DECODER
    model = onnx.parser.parse_model(_DECODER.replace(old, new))
    shapes = {"words": (260, depth), "queries": (depth, 2 * depth), "head": (2 * depth, 260)}
    shapes |= {"short": (16, depth), "long": (17, depth)}
    constants = {name: noise(*shape, scale=depth**-0.4) for name, shape in shapes.items()}
    constants["sinks"] = np.float32([2, -1]).reshape(2, 1, 1)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in constants.items())
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.exhaustive)])
def test_wide_heads_and_attention_sinks_are_put_on_the_cache(tmp_path, request, provider):
    if provider == "cuda":
        request.getfixturevalue("small_gpu")
    folder = write_decoder(tmp_path, _SOFTMAX, _SINKS, depth=320)
    assert max(ragged_errors(*described(folder, provider))) < 1e-4


def test_long_rope_that_ignores_the_positions_serves_only_short_texts(tmp_path):
    tables = """is_long = Greater(total, switch)
        table = If(is_long) <
            then_branch = a () => (float[17, 32] t0) { t0 = Constant<value = L>() },
            else_branch = b () => (float[16, 32] t1) { t1 = Constant<value = S>() }>
        place = Gather(table, places)"""
    for name, rows in {"L": 17, "S": 16}.items():
        numbers = ", ".join(map(str, noise(rows, 32).ravel()))
        tables = tables.replace(f"= {name}>", f"= float[{rows}, 32] {{{numbers}}}>")
    model = open_model(folder := write_decoder(tmp_path, _PLACE, tables))
    found = start(model, some_tokens(7)).get_logits()[0, 0]
    np.testing.assert_allclose(found, Reference(folder)(some_tokens(7)), atol=1e-4)
    with pytest.raises(RuntimeError, match=r"\b8\b"):
        start(model, some_tokens(12))


@pytest.mark.parametrize(
    ("length", "message"),
    [
        ("length = Identity(total)", "depends on the length of its text"),
        ("length = ReduceSum(attention_mask)", "depends on the length of its text"),
        ("ends = Add(unit, position_ids)  length = ReduceMax(ends)", "cannot follow the choice"),
    ],
    ids=["mask's width", "mask's sum", "highest position"],
)
def test_keys_that_depend_on_the_whole_prompts_length_are_refused(tmp_path, length, message):
    """A token at a time, a long prompt's first tokens would take the short table."""
    choice = f"""{length}  is_long = Greater(length, switch)
        near = Gather(short, places)  far = Gather(long, places)
        place = Where(is_long, far, near)"""
    with pytest.raises(RuntimeError, match=message):
        open_model(write_decoder(tmp_path, _PLACE, choice))


def write_int8(folder, **options):
    """GroupQueryAttention between dynamically quantised matmuls."""
    from onnxruntime.quantization import quantize_dynamic

    graph = write_folder(folder, replace(TINY, block=0)) / "model.onnx"
    options["DefaultTensorType"] = onnx.TensorProto.FLOAT
    quantize_dynamic(onnx.load(graph), graph, extra_options=options)
    return folder


@pytest.mark.parametrize(
    ("provider", "is_fused"),
    [
        ("cpu", False),
        pytest.param("cpu", True, marks=pytest.mark.integration),
        pytest.param("cuda", False, marks=pytest.mark.exhaustive),
    ],
)
def test_requests_do_not_share_a_dynamic_int8_scale(tmp_path, request, provider, is_fused):
    if provider == "cuda":
        request.getfixturevalue("small_gpu")
    graph = write_int8(tmp_path) / "model.onnx"
    if is_fused:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(graph)
        onnxruntime.InferenceSession(graph.read_bytes(), options)
        assert "DynamicQuantizeMatMul" in {x.op_type for x in onnx.load(graph).graph.node}
    assert max(ragged_errors(*described(tmp_path, provider))) < 1e-4


def test_int8_codes_that_need_one_scale_for_a_step_are_refused(tmp_path):
    with edited_graph(write_int8(tmp_path)) as graph:
        matmul = next(x for x in graph.node if x.op_type == "MatMulInteger")
        matmul.input[:] = [matmul.input[n] for n in (1, 0, 3, 2)]
    with pytest.raises(RuntimeError, match="cannot give each token its own int8 scale"):
        open_model(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("family", ["bart", "marian", "t5", "gpt2", "llama"])
def test_optimums_graphs_give_each_row_its_own_logits(small_gpu, family, provider):
    assert max(ragged_errors(*described(fetch(f"{family}-tiny-optimum"), provider))) < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["whisper-tiny-genai", "whisper-tiny-optimum"])
def test_whispers_graphs_give_each_row_its_own_logits(case):
    sources = list(noise(3, 80, 3000))
    found = ragged_errors(*described(fetch(case)), sources, [1500] * 3, block_size=64, width=24)
    assert max(found) < 2e-4


def write_variant(graph, weights):
    """As the Hub's onnx-community and Xenova repositories make theirs."""
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    target, model = graph.with_stem(f"{graph.stem}_{weights}"), onnx.load(graph)
    if weights == "int8":
        return quantize_dynamic(graph, target, extra_options={"EnableSubgraph": True})
    if "q4" in weights:
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(model, block_size=32)
        quantizer.process()
        model = quantizer.model.model
    if "16" in weights:
        keeps_float32_ends = graph.stem != "decoder_model_merged"  # It would break the `If`.
        model = convert_float_to_float16(
            model, keep_io_types=keeps_float32_ends, disable_shape_infer=True
        )
    return onnx.save(model, target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("family", ["bart", "llama"])
@pytest.mark.parametrize(("weights", "limit"), [("int8", 1e-4), ("q4", 1e-4), ("fp16", 0.03)])
def test_optimums_smaller_files_give_each_row_its_own_logits(
    tmp_path, caplog, small_gpu, provider, family, weights, limit
):
    caplog.set_level(logging.ERROR)
    folder = shutil.copytree(fetch(f"{family}-tiny-optimum"), tmp_path / "model")
    for stem in ("encoder_model", "decoder_model_merged", "model"):
        if (graph := folder / f"{stem}.onnx").exists():
            write_variant(graph, weights)
    assert max(ragged_errors(*described(folder, provider, weights))) < limit
