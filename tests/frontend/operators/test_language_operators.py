"""The operators of language models against ONNX Runtime, and what their plans must be like."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

import preheat
from preheat import errors
from preheat.cache import Store
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.assemble import assemble
from preheat.compiler.codegen.triton.quantized_weights import InterleavedWeights
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir.quantized_matmuls import unpack
from preheat.compiler.passes.slice_pushdown import push_down_all_slices
from preheat.dtypes import DType
from preheat.plan import CPU_TARGETS
from tests.support.fakes import interpreter
from tests.support.hazards import registers_overwritten_in_flight
from tests.support.isolated_cpu import can_emulate_arm, run_guarded, run_on_arm
from tests.support.layers import block_weights
from tests.support.models import (
    CPU,
    CUDA,
    assert_close,
    noise,
    open_session,
    parse_model,
    plan_for,
    reference,
    run,
)
from tests.support.oracle import run_oracle

ROUNDING = 2e-5


def typed(constants, dtype=np.float32):
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in constants.items()}


def matmul(depth, columns, bits=4, block=32, zeros=True, more="", real="float", **others):
    """`others` replaces or adds constants. Those that it adds are the node's last inputs."""
    constants, node = block_weights("w", depth, columns, bits, block, zeros)
    added = "".join(f", {name}" for name in others if name not in constants)
    node = node.format("x").replace(">", f"{more}>").replace(")", f"{added})")
    text = f"matmul ({real}[m, {depth}] x) => ({real}[m, {columns}] y) {{ y = {node} }}"
    constants = typed(constants | others, np.float32 if real == "float" else real)
    return parse_model(text.replace(", bias", ', "", bias'), constants)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(2, 16, True), (2, 64, False), (4, 16, False), (4, 256, True), (8, 32, True)],
)
def test_quantized_matmuls_match_onnx_runtime(provider, bits, block, zeros):
    model = matmul(block + 24, 5, bits, block, zeros)
    session = open_session(model, provider)
    for rows in (1, 9):
        feeds = {"x": noise(rows, block + 24)}
        assert_close(session.run(None, feeds), reference(model, feeds), ROUNDING)


@pytest.mark.parametrize(("half", "zeros"), [(DType.BFLOAT16, False), (DType.FLOAT16, True)])
def test_a_cpu_keeps_scales_in_16_bits_only_where_that_is_exact(half, zeros):
    """The layers differ in nothing else, so a kernel that both shared would misread one."""
    (a, first), (b, second) = (block_weights(x, 192, 192, 4, 64, zeros) for x in "ab")
    constants = typed(a | b)
    for scales in (constants["a_scales"], constants["b_scales"][:-1]):
        scales[...] = scales.astype(half.numpy)
    layers = f"h = {first.format('x')}  y = {second.format('h')}"
    model = parse_model(f"f (float[m, 192] x) => (float[m, 192] y) {{ {layers} }}", constants)
    session = open_session(model, CPU)
    for rows in (1, 3, 20):
        feeds = {"x": noise(rows, 192)}
        assert_close(session.run(None, feeds), reference(model, feeds), ROUNDING)
    plan = assemble(pipeline.draft_for(lower(read_model(model), None), CPU_TARGETS["avx2"]))
    assert ["load <8 x i16>" in x.launches[0].kernel.source for x in plan.steps] == [True, False]


@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 256), (8, 32)])
def test_half_precision_tiles_match_the_oracle(cuda, bits, block):
    model = matmul(block + 24, 5, bits, block, real="float16")
    for rows in (1, 17):
        feeds = {"x": noise(rows, block + 24, dtype=np.float16)}
        assert_close(run(model, feeds, cuda), run_oracle(model, feeds), 8e-3)


@pytest.mark.parametrize(
    ("bits", "block", "depth"), [(2, 64, 300), (4, 32, 1100), (4, 64, 200), (8, 128, 2200)]
)
def test_one_half_precision_row_matches_the_oracle(cuda, bits, block, depth):
    model = matmul(depth, 21, bits, block, real="float16")
    feeds = {"x": noise(1, depth, dtype=np.float16)}
    assert_close(run(model, feeds, cuda), run_oracle(model, feeds), 2e-3)


@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
def test_a_norm_inside_a_matmul_takes_the_whole_range_of_float16(cuda, size):
    constants, node = block_weights("w", 1100, 5, 4, 32)
    model = parse_model(
        f"""normed (float16[1, 1100] x) => (float16[1, 5] y) {{
            n = SimplifiedLayerNormalization<epsilon=1e-12>(x, gain)  y = {node.format("n")}
        }}""",
        typed(constants | {"gain": 30 * noise(1100)}, np.float16),
    )
    feeds = {"x": (noise(1, 1100) * size).astype(np.float16)}
    assert_close(run(model, feeds, cuda), run_oracle(model, feeds), 4e-3)


def test_fractional_zero_points_and_a_bias(provider):
    model = matmul(64, 5, w_zeros=8 + noise(5, 2), bias=noise(5))
    feeds = {"x": noise(9, 64)}
    assert_close(run(model, feeds, provider), reference(model, feeds), ROUNDING)


@pytest.mark.parametrize(
    "groups",
    [np.arange(64) % 2, np.arange(64) // 32, np.arange(64) // 50],
    ids=["even", "sorted", "uneven"],
)
@pytest.mark.parametrize("depth", [64, 56], ids=["whole", "padded"])
def test_group_indices_choose_the_scales(groups, depth):
    constants, x = block_weights("w", depth, 5, 4, 32)[0], noise(3, depth)
    codes, zeros = (unpack(constants[name].reshape(5, -1), 4) for name in ("w_codes", "w_zeros"))
    dense = (codes - zeros[:, groups].astype(float)) * constants["w_scales"][:, groups]
    (y,) = run(matmul(depth, 5, groups=groups.astype(np.int32)), {"x": x}, CPU)
    assert_close(y, (x @ dense[:, :depth].T).astype(np.float32), ROUNDING)


@pytest.mark.parametrize("target", ["avx2", "neon-dot"])
@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 64, True), (2, 16, False)])
def test_int8_activations_are_exact_where_rounding_loses_nothing(
    target, bits, block, zeros, tmp_path
):
    if not (
        can_emulate_arm() if target == "neon-dot" else preheat.runtime.cpu.host_target().lanes >= 8
    ):
        pytest.skip(f"{target} cannot run here")
    model = matmul(128, 37, bits, block, zeros, more=", accuracy_level=4")
    x = np.random.default_rng(0).integers(-127, 128, (7, 128)).astype(np.float32)
    x[:, ::16], x[1] = 127, -127
    calls = [{"x": x}, {"x": x[:1]}]
    plan = assemble(pipeline.draft_for(lower(read_model(model), None), CPU_TARGETS[target]))
    assert "rounded to int8" in plan.steps[0].launches[0].summary
    results = run_guarded(plan, calls) if target == "avx2" else run_on_arm(plan, calls, tmp_path)
    for feeds, got in zip(calls, results, strict=True):
        assert_close(got, run_oracle(model, feeds), ROUNDING)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_stay_quantised(bits):
    weights = plan_for(matmul(512, 256, bits, 128)).weights
    assert sum(x.nbytes for x in weights) <= 512 * 256 * (bits + 0.5) / 8


@pytest.mark.parametrize(("kind", "bits"), [("uint8", 4), ("uint8", 8), ("INT4", 4)])
@pytest.mark.parametrize("zeros", ["", ", zeros"])
def test_quantised_look_ups_match_onnx_runtime(kind, bits, zeros):
    random, in_a_byte = np.random.default_rng(0), 8 // bits if kind == "uint8" else 1
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    limits = (0, 256) if kind == "uint8" else (-8, 8)
    table, offsets = (
        random.integers(*limits, (100, n // in_a_byte)).astype(dtype) for n in (64, 2)
    )
    model = parse_model(
        f"""embed (int64[b, s] ids) => (float[b, s, 64] y) {{
            y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(
                table, ids, scales{zeros}
            )
        }}""",
        {"table": table, "scales": noise(100, 2), "zeros": offsets},
        opset=21,
    )
    feeds = {"ids": np.array([[0, 99, -1], [-100, 100, -101]])}
    assert_close(run(model, feeds, CPU), reference(model, feeds))
    assert max(x.nbytes for x in plan_for(model).weights) == table.nbytes


def grouped(attributes="", inputs="", packed=False, **constants):
    """Four heads of 16, in two groups."""
    declared = (
        "float[b, s, 128] q"
        if packed
        else "float[b, s, 64] q, float[b, n, 32] k, float[b, n, 32] v"
    )
    angles = np.arange(40)[:, None] * 0.5 ** np.arange(8)
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    return parse_model(
        f"""grouped ({declared}, float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v,
                     int32[b] last, int32 total)
                => (float[b, s, 64] y, float[b, 2, t, 16] present_k,
                    float[b, 2, t, 16] present_v) {{
            y, present_k, present_v = com.microsoft.GroupQueryAttention<
                num_heads=4, kv_num_heads=2{attributes}
            >(q, {'"", ""' if packed else "k, v"}, past_k, past_v, last, total{inputs})
        }}""",
        typed(tables | constants),
    )


def step(lengths, tokens, capacity, packed=False):
    batch, widths = len(lengths), {"q": 128} if packed else {"q": 64, "k": 32, "v": 32}
    return {
        **{name: noise(batch, tokens, n, seed=ord(name)) for name, n in widths.items()},
        **{f"past_{name}": noise(batch, 2, capacity, 16, seed=ord(name)) for name in "kv"},
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


def assert_valid_rows_close(got, want, lengths):
    for row, length in enumerate(lengths):
        assert_close(got[0][row, :length], want[0][row, :length], ROUNDING)
        for ours, theirs in zip(got[1:], want[1:], strict=True):
            assert ours.shape == theirs.shape
            assert_close(ours[row, :, :length], theirs[row, :, :length], ROUNDING)


FORMS = {
    "plain": {},
    "packed": {"attributes": ", do_rotary=1, scale=0.4", "inputs": ", cos, sin", "packed": True},
    "interleaved": {"attributes": ", do_rotary=1, rotary_interleaved=1", "inputs": ", cos, sin"},
    "window": {"attributes": ", local_window_size=3, softcap=1.5"},
    "sinks": {"inputs": ', "", "", "", "", sinks', "sinks": noise(4)},
    "not-causal": {"attributes": ", causal=0"},
}


@pytest.mark.parametrize("form", FORMS)
def test_grouped_attention_matches_onnx_runtime(form):
    model = grouped(**FORMS[form])
    session = open_session(model, CPU)
    for lengths, tokens, capacity in [([9, 4], 9, 0), ([20], 6, 14), ([5, 19], 1, 30)]:
        feeds = step(lengths, tokens, capacity, packed=form == "packed")
        assert_valid_rows_close(session.run(None, feeds), reference(model, feeds), lengths)


@pytest.mark.parametrize("form", ["plain", "interleaved", "window", "not-causal"])
def test_a_layer_with_no_keys_of_its_own_attends_to_the_past(provider, form):
    model = grouped(**FORMS[form])
    session = open_session(model, provider)
    for lengths, tokens, capacity in [([20], 6, 20), ([5, 19], 1, 30)]:
        feeds = without_keys(step(lengths, tokens, capacity))
        assert_valid_rows_close(session.run(None, feeds), reference(model, feeds), lengths)


def without_keys(feeds):
    return feeds | {name: feeds[name][:, :0] for name in "kv"}


@pytest.mark.parametrize("last", [-1, 8, 2**31 - 1])
def test_a_length_outside_a_shared_cache_is_an_error(provider, last):
    feeds = without_keys(step([8], 2, 8)) | {"last": np.array([last], np.int32)}
    with pytest.raises(errors.InvalidArgument, match="seqlens_k"):
        run(grouped(), feeds, provider)


def test_a_window_of_no_keys_gives_zeros(provider):
    model, feeds = grouped(", local_window_size=0"), step([11], 3, 8)
    assert_valid_rows_close(run(model, feeds, provider), reference(model, feeds), [11])


@pytest.mark.parametrize("past", [None, 3])
def test_causal_attention_with_unequal_lengths_matches_onnx_runtime(provider, past):
    cache = "" if past is None else ", float[b, 2, p, 8] past_k, float[b, 2, p, 8] past_v"
    model = parse_model(
        f"""causal (float[b, s, 16] q, float[b, t, 16] k, float[b, t, 16] v{cache})
                => (float[b, s, 16] y, float[b, 2, ?, 8] present_k, float[b, 2, ?, 8] present_v) {{
            y, present_k, present_v = com.microsoft.MultiHeadAttention<
                num_heads=2, unidirectional=1
            >(q, k, v{cache and ', "", "", "", past_k, past_v'})
        }}"""
    )
    session = open_session(model, provider)
    for queries, keys in [(2, 4), (4, 2), (1, 3), (5, 5), (70, 150), (150, 70)]:
        lengths = {"q": queries, "k": keys, "v": keys}
        feeds = {name: noise(2, n, 16, seed=ord(name)) for name, n in lengths.items()}
        if past is not None:
            feeds |= {f"past_{name}": noise(2, 2, past, 8, seed=ord(name)) for name in "kv"}
        assert_close(session.run(None, feeds)[0], reference(model, feeds)[0], ROUNDING)


@pytest.mark.parametrize("shape", [(2, 3, 24), (2, 2, 3, 12)])
def test_a_partial_rotation_takes_tables_as_wide_as_the_head(provider, shape):
    model = parse_model(
        f"""rotate (float{list(shape)} x, int64[2, 3] places) => (float{list(shape)} y) {{
            y = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(
                x, places, cos, sin
            )
        }}""",
        {"cos": noise(10, 6), "sin": noise(10, 6, seed=1)},
    )
    feeds = {"x": noise(*shape), "places": np.array([[0, 1, 2], [9, 4, 7]])}
    assert_close(run(model, feeds, provider), reference(model, feeds))


def test_a_bias_and_given_positions(provider):
    constants = {"places": np.array([[7, 3, 9]]), "bias": noise(1, 4, 3, 11)}
    model, feeds = (
        grouped(", do_rotary=1", ", cos, sin, places, bias", **constants),
        step([11], 3, 8),
    )
    assert_valid_rows_close(run(model, feeds, provider), reference(model, feeds), [11])


@pytest.mark.parametrize(("real", "depth"), [("float", 16), ("float16", 32)])
def test_a_token_with_the_lowest_bias_on_every_key_takes_the_mean_value(provider, real, depth):
    """On a GPU the keys are split, and the last split has fewer than the others."""
    cache, dtype = f"{real}[1, 1, 17, {depth}]", np.float32 if real == "float" else np.float16
    model = parse_model(
        f"""biased ({real}[1, 1, {depth}] q, {real}[1, 0, {depth}] k, {cache} past_k,
                    {cache} past_v, {real}[1, 1, 1, 17] bias) => ({real}[1, 1, {depth}] y) {{
            y, present_k, present_v = com.microsoft.GroupQueryAttention<
                num_heads=1, kv_num_heads=1
            >(q, k, k, past_k, past_v, last, total, "", "", "", bias)
        }}""",
        {"last": np.int32([16]), "total": np.int32(17)},
    )
    feeds = {"q": np.zeros((1, 1, depth), dtype), "k": np.zeros((1, 0, depth), dtype)}
    feeds |= {f"past_{x}": noise(1, 1, 17, depth, dtype=dtype, seed=ord(x)) for x in "kv"}
    feeds["past_v"][:, :, 16] = 1000
    feeds["bias"] = np.full((1, 1, 1, 17), np.finfo(dtype).min)
    (y,) = run(model, feeds, provider)
    np.testing.assert_allclose(y, feeds["past_v"].astype(np.float64).mean(2), rtol=6e-4)


def test_a_first_prompt_counts_up_from_its_first_position():
    model = grouped(", do_rotary=1", ", cos, sin, places", places=np.array([[7, 3, 9]]))
    feeds = step([3], 3, 0)
    assert_valid_rows_close(run(model, feeds, CPU), reference(model, feeds), [3])


def test_heads_are_normalised_before_rope():
    """ONNX Runtime has this only on GPUs, so here it is given heads that are normalised already."""
    gains, feeds = {"q": noise(16), "k": noise(16, seed=1)}, step([11], 3, 8)
    inputs = ', cos, sin, "", "", "", "", "", q_gain, k_gain'
    got = run(grouped(", do_rotary=1", inputs, q_gain=gains["q"], k_gain=gains["k"]), feeds, CPU)
    for name, gain in gains.items():
        heads = feeds[name].reshape(1, 3, -1, 16)
        heads *= gain / np.sqrt(np.square(heads).mean(-1, keepdims=True) + 1e-6)
    assert_valid_rows_close(got, reference(grouped(", do_rotary=1", ", cos, sin"), feeds), [11])


@pytest.mark.parametrize("fed", ["w_codes", "w_scales", "w_zeros"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_any_part_of_quantised_weights_may_be_an_input(provider, fed, bits):
    constants, node = block_weights("w", 72, 5, bits, 32)
    constants = typed(constants)
    given = constants.pop(fed)
    declared = f"{'float' if fed == 'w_scales' else 'uint8'}{list(given.shape)} {fed}"
    text = f"f (float[m, 72] x, {declared}) => (float[m, 5] y) {{ y = {node.format('x')} }}"
    model = parse_model(text, constants)
    session = open_session(model, provider)
    for weights in (given, given[::-1].copy()):
        feeds = {"x": noise(3, 72), fed: weights}
        assert_close(session.run(None, feeds), reference(model, feeds), ROUNDING)


def test_quantised_weights_are_operands_that_share_the_models_memory():
    model = read_model(matmul(512, 256))
    (y,) = lower(model, None).graph.outputs
    weights = ir.QuantizedWeights.of(y)
    assert [x.shape for x in weights.operands] == [(256, 16, 16), (256, 16), (256, 16)]
    assert not ir.data_of(weights.codes).flags.owndata
    (half,) = push_down_all_slices(ir.Graph((ir.narrow(y, 1, 128, 128),)), {}).outputs
    codes = ir.data_of(ir.QuantizedWeights.of(half).codes)
    assert codes.shape == (128, 16, 16)
    assert np.shares_memory(codes, ir.data_of(weights.codes))


def test_a_cache_in_place_changes_only_its_new_rows(provider):
    model, lengths = grouped(), [5, 19]
    feeds = step(lengths, 2, 30)
    want, device = run_oracle(model, feeds), "cuda" if provider == CUDA else "cpu"
    binding = (session := open_session(model, provider)).io_binding()
    for row, length in enumerate(lengths):
        feeds["past_k"][row, :, length - 2 :] = feeds["past_v"][row, :, length - 2 :] = np.nan
    caches = [preheat.OrtValue.ortvalue_from_numpy(feeds.pop(f"past_{x}"), device) for x in "kv"]
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for name, cache in zip("kv", caches, strict=True):
        binding.bind_ortvalue_input(f"past_{name}", cache)
        binding.bind_ortvalue_output(f"present_{name}", cache)
    session.run_with_iobinding(binding)
    got = [binding.copy_outputs_to_cpu()[0], *(cache.numpy() for cache in caches)]
    assert_valid_rows_close(got, want, lengths)
    assert np.isnan(got[1][0, :, 5:]).all()
    assert len(plan_for(model, feeds=step(lengths, 2, 30)).in_place) == 2


@pytest.mark.parametrize("last", [-1, 8, 2**31 - 1])
def test_a_length_outside_the_cache_is_an_error(provider, last):
    feeds = step([8], 2, 8) | {"last": np.array([last], np.int32)}
    with pytest.raises(errors.InvalidArgument, match="seqlens_k"):
        run(grouped(), feeds, provider)


def test_a_quantised_cache_is_refused_by_name():
    with pytest.raises(errors.NotImplemented, match="a quantised cache"):
        run(grouped(', k_quant_type="PER_TENSOR"'), step([8], 1, 8), CPU)


def layer(width):
    """Norm, projection, attention, projection and residual, with heads of 128."""
    heads = width // 128
    (wide, projected), (back, mixed) = (
        block_weights(x, width, n * width, 4, 128) for x, n in [("a", 3), ("b", 1)]
    )
    cache = f"float16[b, {heads}, c, 128]"
    return parse_model(
        f"""layer (float16[b, s, {width}] x, {cache} keys, {cache} values, int32[b] last)
                => (float16[b, s, {width}] y, {cache} k, {cache} v) {{
            n = SimplifiedLayerNormalization(x, gain)  qkv = {projected.format("n")}
            room = Shape<start=2, end=3>(keys)  total = Cast<to=6>(room)
            a, k, v = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={heads}>(
                qkv, "", "", keys, values, last, total
            )
            o = {mixed.format("a")}  y = Add(o, x)
        }}""",
        typed(wide | back | {"gain": noise(width)}, np.float16),
    )


def layer_feeds(width, tokens):
    cache = noise(1, width // 128, 300, 128, dtype=np.float16)
    x = noise(1, tokens, width, dtype=np.float16)
    return {"x": x, "keys": cache, "values": cache, "last": np.array([tokens - 1], np.int32)}


def test_decoding_on_a_gpu_has_no_kernel_for_the_norm_and_splits_the_keys():
    steps = plan_for(layer(256), feeds=layer_feeds(256, 1)).steps
    kinds = [step.kind for step in steps]
    assert "reduction" not in kinds
    assert kinds[kinds.index("kv_cache_update") :] == [
        "kv_cache_update",
        "attention",
        "pointwise",
        "matmul",
    ]
    assert "normalised" in steps[kinds.index("matmul")].launches[0].summary


def half_attention(heads, shared, depth, attributes="", inputs=""):
    """One token, over a cache of fixed capacity."""
    angles = np.arange(2048)[:, None] * 0.9 ** np.arange(depth // 2)
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "sinks": noise(heads)}
    cache = f"float16[b, {shared}, c, {depth}]"
    return parse_model(
        f"""attend (float16[b, s, {(heads + 2 * shared) * depth}] x, {cache} keys, {cache} values,
                    int32[b] last) => (float16[b, s, w] y, {cache} k, {cache} v) {{
            room = Shape<start=2, end=3>(keys)  total = Cast<to=6>(room)
            y, k, v = com.microsoft.GroupQueryAttention<
                num_heads={heads}, kv_num_heads={shared}, do_rotary=1{attributes}
            >(x, "", "", keys, values, last, total, cos, sin{inputs})
        }}""",
        typed(constants, np.float16),
    )


def half_feeds(heads, shared, depth, lengths):
    rows, capacity = len(lengths), max(lengths) + 3
    keys, values = (noise(rows, shared, capacity, depth, seed=n, dtype=np.float16) for n in (1, 2))
    for row, length in enumerate(lengths):
        keys[row, :, length - 1 :] = values[row, :, length - 1 :] = np.nan
    x = noise(rows, 1, (heads + 2 * shared) * depth, dtype=np.float16)
    return {"x": x, "keys": keys, "values": values, "last": np.array(lengths, np.int32) - 1}


@pytest.mark.parametrize(
    ("shape", "form", "lengths"),
    [
        ((1, 1, 96), (), [1400]),
        ((4, 1, 128), (", local_window_size=600, softcap=1.5",), [700]),
        ((3, 1, 32), ("", ', "", "", sinks'), [1, 40]),
    ],
)
def test_one_warp_attends_to_each_part_of_a_half_precision_cache(cuda, shape, form, lengths):
    model, feeds = half_attention(*shape, *form), half_feeds(*shape, lengths)
    assert_close(run(model, feeds, CUDA)[0], run_oracle(model, feeds)[0], 2e-3)


def test_one_warp_gathers_its_query_and_checks_the_indices(cuda):
    model = parse_model(
        """attend (float16[1, 1, 5] x, int64[32] picks, float16[1, 1, 32] new,
                   float16[1, 1, c, 32] past, int32[1] last) => (float16[1, 1, 32] y) {
            q = Gather<axis=2>(x, picks)
            room = Shape<start=2, end=3>(past)  total = Cast<to=6>(room)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
                q, new, new, past, past, last, total)
        }"""
    )
    shapes = {"x": (1, 1, 5), "new": (1, 1, 32), "past": (1, 1, 40, 32)}
    feeds = {name: noise(*shape, dtype=np.float16) for name, shape in shapes.items()}
    feeds |= {"picks": np.arange(32) % 5, "last": np.array([39], np.int32)}
    session = open_session(model, CUDA)
    assert_close(session.run(None, feeds), run_oracle(model, feeds))
    with pytest.raises(errors.InvalidArgument, match="out of"):
        session.run(None, feeds | {"picks": np.arange(32)})


@pytest.mark.integration
def test_old_keys_are_read_early_and_go_straight_to_the_tensor_cores():
    pytest.importorskip("triton")
    plan = plan_for(half_attention(2, 2, 96), feeds=half_feeds(2, 2, 96, [100]))
    (launch,) = next(step for step in plan.steps if step.kind == "attention").launches
    ptx = pipeline.triton.build([launch.kernel], plan.target)[launch.kernel].ptx
    length, early, late = ptx.split("griddepcontrol.wait")
    assert re.findall(r"ld\.global\S*", length) == ["ld.global.b32"]
    assert set(re.findall(r"ld\.global\S*", early)) == {"ld.global.v4.b32", "ld.global.v2.b32"}
    assert not re.search(r"\.shared|shfl\.sync\.idx", early + late[: late.rindex("mma.sync")])


@pytest.mark.parametrize(("is_in_place", "early_rows"), [(True, 14 * 7), (False, 0)])
def test_nothing_that_is_appended_is_read_early(fake_driver, monkeypatch, is_in_place, early_rows):
    """Of 100 keys, 14 parts have 7 each, and the next has the newest."""
    written, read, run_whole = set(), set(), interpreter.run

    def run_watched(kernel, blocks, arguments, _):
        def note(addresses, _itemsize, is_store):
            if is_store == (kernel.name == "kv_cache_update"):
                (written if is_store else read).update(addresses.tolist())

        if kernel.name == "attention":
            until_wait = kernel.source.replace("tl.extra.cuda.gdc_wait()", "return")
            run_whole(replace(kernel, source=until_wait), blocks, arguments, note)
        elif kernel.name == "kv_cache_update":
            run_whole(kernel, blocks, arguments, note)

    monkeypatch.setattr(interpreter, "run", run_watched)
    binding = (session := open_session(half_attention(1, 1, 32), CUDA)).io_binding()
    feeds = half_feeds(1, 1, 32, [100])
    given = {name: preheat.OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in feeds.items()}
    for name, value in given.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    if is_in_place:
        binding.bind_ortvalue_output("k", given["keys"])
        binding.bind_ortvalue_output("v", given["values"])
    session.run_with_iobinding(binding)
    assert written
    assert written.isdisjoint(read)
    assert len(read) == 1 + 2 * 32 * early_rows


def test_no_key_is_read_early_if_another_kernel_says_which_are_old():
    feeds = half_feeds(2, 2, 96, [100, 50])
    plan = plan_for(half_attention(2, 2, 96), feeds=feeds)
    (launch,) = next(step for step in plan.steps if step.kind == "attention").launches
    assert "tl.load" not in launch.kernel.source.partition("gdc_wait")[0]


def test_variants_share_their_weights_on_the_device(fake_driver, monkeypatch):
    monkeypatch.setattr("tests.support.fakes.interpreter.run", lambda *_: None)
    session = open_session(layer(512), CUDA)
    for tokens in (2, 1):
        session.run(None, layer_feeds(512, tokens))
    packed = plan_for(layer(512)).weights
    largest = max(packed, key=lambda weight: weight.nbytes).tobytes()
    assert len(session._engine.variants) == 2
    assert sum(largest in block.tobytes() for block in fake_driver.memory.values()) == 1


@pytest.mark.parametrize("is_stored", [True, False])
def test_variants_pack_their_weights_once(fake_driver, monkeypatch, tmp_path, is_stored):
    monkeypatch.setattr("tests.support.fakes.interpreter.run", lambda *_: None)
    packed, pack = [], InterleavedWeights._words
    monkeypatch.setattr(
        InterleavedWeights, "_words", lambda self: packed.append(self) or pack(self)
    )
    if not is_stored:
        monkeypatch.setattr(Store, "fill", lambda *_: False)
    (path := tmp_path / "model.onnx").write_bytes(layer(512))
    session = open_session(path, CUDA)
    session.run(None, layer_feeds(512, 1))
    assert len(session._engine.variants) == 2
    assert len(packed) == (2 if is_stored else 4)


def first_matmul(tokens):
    pytest.importorskip("triton")
    feeds = layer_feeds(1024, tokens)
    plan = plan_for(layer(1024), feeds=feeds)
    first = next(step for step in plan.steps if step.kind == "matmul")
    kernel = first.launch_for(plan.signature.bind(feeds)).kernel
    return pipeline.triton.build([kernel], plan.target)[kernel]


@pytest.mark.integration
def test_one_rows_codes_are_read_early_and_go_straight_to_the_tensor_cores():
    early, late = first_matmul(1).ptx.split("griddepcontrol.wait")
    assert len(re.findall(r"ld\.global\S*evict_first\S*\.v4\.b32", early)) == 4
    assert set(re.findall(r"ld\.global\S*", late)) == {"ld.global.v4.b32"}
    assert ".shared" not in early.partition(".entry")[2]
    assert not re.search(r"\.shared|shfl", late[late.index("mma.sync") : late.rindex("mma.sync")])


@pytest.mark.integration
def test_tiles_unpack_in_registers_that_no_running_matmul_reads():
    binary = first_matmul(300)
    loop = binary.ptx[binary.ptx.index("cp.async") : binary.ptx.rindex("wgmma.mma_async")]
    assert not re.search(r"ld\.global|st\.shared|stmatrix", loop)
    assert not registers_overwritten_in_flight(binary.image)


@pytest.mark.parametrize("maps_slots", [False, True])
def test_paged_attention_gives_each_sequence_what_group_query_attention_does(provider, maps_slots):
    """ONNX Runtime has no CPU kernel for it."""
    settings = "<num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=6>"
    tables = typed({"cos": noise(16, 8), "sin": noise(16, 8, seed=1)})
    dense = parse_model(
        f"""dense (float[1, s, 128] x, float[1, 2, p, 16] k0, float[1, 2, p, 16] v0, int32[1] last,
                   int32 total) => (float[] y, float[] k, float[] v) {{
            y, k, v = com.microsoft.GroupQueryAttention{settings}(
                x, "", "", k0, v0, last, total, cos, sin)
        }}""",
        tables,
    )
    paged = parse_model(
        f"""paged (float[t, 128] x, float[n, 4, 2, 16] k0, float[n, 4, 2, 16] v0, int32[c] bounds,
                   int32[b] past, int32[b, m] table, int32[t] slots)
                => (float[] y, float[] k, float[] v) {{
            y, k, v = com.microsoft.PagedAttention{settings}(
                x, "", "", k0, v0, bounds, past, table, cos, sin{", slots" * maps_slots})
        }}""",
        tables,
    )
    table, past, bounds = np.int32([[5, 0, 3], [2, -1, -1], [1, 6, -1]]), [7, 0, 4], [0, 3, 5, 6]
    x, caches = noise(6, 128), [noise(7, 4, 2, 16, seed=seed) for seed in (1, 2)]
    wanted, slots = [np.zeros((6, 64), "f4"), *(y.copy().reshape(28, 2, 16) for y in caches)], []
    for blocks, old, start, stop in zip(table, past, bounds, bounds[1:], strict=False):
        own = (blocks[:, None] * 4 + np.arange(4)).ravel()[: old + stop - start]
        k0, v0 = (np.ascontiguousarray(y[own[:old]].swapaxes(0, 1)[None]) for y in wanted[1:])
        lengths = {"last": np.int32([len(own) - 1]), "total": np.array(len(own), np.int32)}
        y, k, v = reference(dense, {"x": x[None, start:stop], "k0": k0, "v0": v0, **lengths})
        wanted[0][start:stop] = y[0]
        wanted[1][own], wanted[2][own] = k[0].swapaxes(0, 1), v[0].swapaxes(0, 1)
        slots += own[old:].tolist()
    feeds = {"x": x, "k0": caches[0], "v0": caches[1], "table": table}
    feeds |= {"bounds": np.int32(bounds), "past": np.int32(past), "slots": np.int32(slots)}
    wanted[1:] = (y.reshape(7, 4, 2, 16) for y in wanted[1:])
    assert_close(run(paged, feeds, provider), wanted)
    feeds["slots" if maps_slots else "table"][0] = 28
    with pytest.raises(errors.InvalidArgument, match="a slot, a block or a sequence's length"):
        run(paged, feeds, provider)
