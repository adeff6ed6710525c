"""The pass that shards a graph, with the ranks as oracles that run in step."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from benchmarks.generation.steps import step_feeds
from preheat import errors
from preheat.cache import Store
from preheat.compiler import ir, pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir import oracle
from preheat.compiler.passes.sharding import Shard, take_shard
from preheat.engine import CpuBackend
from preheat.genai import contract
from preheat.genai.core.tensor_parallel import TensorParallel
from preheat.genai.folder.config import Config, ModelConfig
from preheat.genai.graphs.decoder import read_decoder
from preheat.genai.graphs.sharded import shard_decoder, with_own_heads
from preheat.options import CompileOptions, Effort, TuningOptions
from preheat.plan import GpuTarget
from preheat.sources import ModelSource
from tests.support.genai import TINY, write_folder
from tests.support.models import assert_close, noise, parse_model
from tests.support.sharding import GATHER, SUM, collectives, run_in_step


def weight_bytes(graph):
    """Of the matrices, apart from the rotary tables, scales and zero points."""
    matmuls = (x for x in graph.values if isinstance(x.op, ir.QuantizedMatmul))
    settings = {x for matmul in matmuls for x in matmul.inputs[2:]}
    return sum(
        x.op.data.nbytes
        for x in set(graph.values) - settings
        if isinstance(x.op, ir.Constant) and x.rank > 1 and x.shape[0] != TINY.context
    )


def blocked(name, depth, columns, block, bits=4):
    """The operator's text, and its constants."""
    blocks, random = -(-depth // block), np.random.default_rng([depth, columns])
    constants = {
        f"{name}_codes": random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        f"{name}_scales": noise(columns, blocks, scale=0.03),
        f"{name}_zeros": random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8),
    }
    sizes = f"K = {depth}, N = {columns}, block_size = {block}, bits = {bits}"
    operator = f"com.microsoft.MatMulNBits<{sizes}>"
    return lambda x: f"{operator}({x}, {', '.join(constants)})", constants


def gated_mlp():
    """The gate and what it gates come from one matmul."""
    text = """mlp (float[n, 24] x) => (float[n, 24] y) {
        wide = MatMul(x, w)
        biased = Add(wide, b)
        gate, up = Split<axis = 1, num_outputs = 2>(biased)
        open = Sigmoid(gate)
        gated = Mul(open, up)
        down = MatMul(gated, v)
        shifted = Add(down, c)
        y = Add(shifted, x) }"""
    constants = {"w": noise(24, 100), "b": noise(100), "v": noise(50, 24), "c": noise(24)}
    return parse_model(text, constants)


def blocked_mlp(inner, block, bits=4):
    (up, ups), (down, downs) = (
        blocked("up", 24, inner, 16, bits),
        blocked("down", inner, 24, block, bits),
    )
    text = f"""mlp (float[n, 24] x) => (float[n, 24] y) {{
        wide = {up("x")}
        open = Tanh(wide)
        y = {down("open")} }}"""
    return parse_model(text, ups | downs)


def lone_matmul(columns):
    text = "head (float[n, 24] x) => (float[n, m] y) { y = MatMul(x, w) }"
    return parse_model(text, {"w": noise(24, columns)})


def normalised_mlp():
    text = """mlp (float[n, 24] x) => (float[n, 24] y) {
        wide = MatMul(x, w)
        shares = Softmax(wide)
        y = MatMul(shares, v) }"""
    return parse_model(text, {"w": noise(24, 48), "v": noise(48, 24)})


def quantised_embedding():
    head, constants = blocked("head", 96, 50, 32)
    text = f"""tied (float[n, 24] x) => (float[n, 50] y) <int64[2] rows = {{50, 48}}> {{
        ids = ArgMax<axis = 1, keepdims = 0>(x)
        table = Reshape(head_codes, rows)
        word = com.microsoft.GatherBlockQuantized<block_size = 32>
            (table, ids, head_scales, head_zeros)
        y = {head("word")} }}"""
    return parse_model(text, constants)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(
    ("model", "expected", "spare"),
    [
        pytest.param(gated_mlp(), [SUM], 0.02, id="gated"),
        pytest.param(blocked_mlp(384, 32, bits=2), [SUM], 0, id="whole blocks"),
        pytest.param(blocked_mlp(640, 128), [SUM], 0.15, id="cut blocks"),
        pytest.param(blocked_mlp(200, 32, bits=8), [SUM], 0.15, id="a last block that is short"),
        pytest.param(lone_matmul(101), [GATHER], 0.02, id="odd columns"),
        pytest.param(lone_matmul(2), [GATHER], 0.25, id="fewer columns than ranks"),
        pytest.param(normalised_mlp(), [SUM], 0.4, id="a row that cannot be cut"),
        pytest.param(quantised_embedding(), [GATHER, GATHER], 0.1, id="embedding"),
    ],
)
def test_shards_give_the_whole_result_from_their_share_of_weights(model, expected, spare, ranks):
    feeds = {"x": noise(5, 24)}
    lowered = lower(read_model(model), feeds)
    whole, sizes = lowered.graph, lowered.signature.bind(feeds)
    shards = [take_shard(whole, Shard(rank, ranks)) for rank in range(ranks)]
    for shard, got in zip(shards, run_in_step(shards, [feeds] * ranks, sizes), strict=True):
        assert_close(got, oracle.run(whole, feeds, sizes))
        assert collectives(shard) == expected
        assert weight_bytes(shard) <= (1 / ranks + spare) * weight_bytes(whole)


def test_independent_collectives_keep_one_order():
    """The ranks' shares differ in size, and so may their schedules."""
    text = """parallel (float[n, 24] x) => (float[n, 24] y) {
        a = MatMul(x, w)
        b = MatMul(x, w2)
        first = MatMul(a, v)
        second = MatMul(b, v2)
        y = Add(first, second) }"""
    weights = {"w": noise(24, 7), "v": noise(7, 24), "w2": noise(24, 8), "v2": noise(8, 24)}
    shard = take_shard(lower(read_model(parse_model(text, weights)), None).graph, Shard(0, 3))
    first, second = (x for x in shard.values if isinstance(x.op, ir.Collective))
    assert first in ir.walk([second])


# Decoders

GROUPED = replace(TINY, layers=2, heads=12, kv_heads=6, head_size=16, inner=192, block=64)


def write_plain_folder(folder, *, is_shuffled=False):
    """Standard operators, biases, and a cache that grows."""
    write_folder(folder, replace(GROUPED, layers=1))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 23]>
        decoder (int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids,
                 float[b, 6, p, 16] "past_key_values.0.key",
                 float[b, 6, p, 16] "past_key_values.0.value")
            => (float[b, s, 260] logits, float[b, 6, t, 16] "present.0.key",
                float[b, 6, t, 16] "present.0.value") {{
            word = Gather(words, input_ids)
            x = RMSNormalization(word, gains)
            packed = MatMul(x, qkv)
            biased = Add(packed, bias)
            q, k, v = Split<axis = 2>(biased, widths)
            turned_q = RotaryEmbedding<num_heads = 12, rotary_embedding_dim = 4>
                (q, cosines, sines, position_ids)
            turned_k = RotaryEmbedding<num_heads = 6, rotary_embedding_dim = 4>
                (k, cosines, sines, position_ids)
            is_real = Cast<to = 9>(attention_mask)
            mask = Unsqueeze(is_real, axes)
            y, "present.0.key", "present.0.value" =
                Attention<is_causal = 1, q_num_heads = 12, kv_num_heads = 6>
                (turned_q, turned_k, v, mask, "past_key_values.0.key", "past_key_values.0.value")
            ordered = {"Gather<axis = 2>(y, order)" if is_shuffled else "Identity(y)"}
            projected = MatMul(ordered, out)
            summed = Add(projected, word)
            wide = MatMul(summed, up)
            down = MatMul(wide, back)
            last = Add(down, summed)
            logits = MatMul(last, head)
        }}""")
    shapes = {"words": (260, 48), "gains": (48,), "qkv": (48, 384), "bias": (384,)}
    shapes |= {"out": (192, 48), "up": (48, 96), "back": (96, 48), "head": (48, 260)}
    shapes |= {"cosines": (TINY.context, 2), "sines": (TINY.context, 2)}
    constants = {name: noise(*shape, scale=0.3) for name, shape in shapes.items()}
    constants |= {"axes": np.array([1, 2]), "widths": np.array([192, 96, 96])}
    constants["order"] = np.random.default_rng(0).permutation(192)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, constants.values(), constants))
    onnx.save(model, folder / "model.onnx")
    return folder


class Decoder:
    """One call of a folder's decoder, with 7 tokens in the cache."""

    def __init__(self, folder, rows, tokens):
        self.io = io = ModelConfig.of(Config(folder)).io
        self.model = read_decoder(ModelSource(folder / "model.onnx", Store.open(), None), io, 4)
        self.feeds = step_feeds(np.arange(rows * tokens).reshape(rows, tokens) * 3, 7, 4, 4)
        for seed, name in enumerate(map(contract.paged_name, io.pasts)):
            self.feeds[name] = noise(rows * 4, io.kv_heads, 4, io.head_size, seed=seed)
        self.whole = lower(self.model, self.feeds)

    def shard(self, rank, ranks):
        """Lowered, and its feeds."""
        shard = Shard(rank, ranks)
        feeds = {
            n: np.split(x, ranks, 1)[rank] if x.ndim == 4 else x for n, x in self.feeds.items()
        }
        lowered = lower(with_own_heads(self.model, self.io, shard), feeds)
        return replace(lowered, graph=shard_decoder(lowered.graph, shard)), feeds


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    writers = {
        "int4": lambda path: write_folder(path, GROUPED),
        "float": lambda path: write_folder(path, replace(GROUPED, block=0)),
        "plain": write_plain_folder,
        "shuffled": lambda path: write_plain_folder(path, is_shuffled=True),
    }
    return cache(lambda name: writers[name](tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(("rows", "tokens", "ranks"), [(1, 1, 2), (2, 5, 3), (2, 1, 6)])
@pytest.mark.parametrize("kind", ["int4", "float", "plain"])
def test_decoders_are_sharded_by_head(folders, kind, rows, tokens, ranks):
    decoder = Decoder(folders(kind), rows, tokens)
    whole, sizes = decoder.whole.graph, decoder.whole.signature.bind(decoder.feeds)
    logits, *caches = oracle.run(whole, decoder.feeds, sizes)
    shards, feeds = zip(*(decoder.shard(rank, ranks) for rank in range(ranks)), strict=True)
    graphs = [x.graph for x in shards]
    for rank, got in enumerate(run_in_step(graphs, feeds, shards[0].signature.bind(feeds[0]))):
        assert_close(got, [logits, *(np.split(x, ranks, 1)[rank] for x in caches)])
        assert collectives(graphs[rank]) == [GATHER, *[SUM] * len(caches), GATHER]
        # Two ranks keep a block that is cut.
        assert weight_bytes(graphs[rank]) < (1 / ranks + 0.03) * weight_bytes(whole)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_shard_updates_its_cache_in_place_and_fuses_as_the_whole_does(folders, tokens):
    decoder, target = Decoder(folders("int4"), 1, tokens), GpuTarget.named("sm_90")
    whole, shard = (
        pipeline.plan_by_rule(x, target, CompileOptions())
        for x in (decoder.whole, decoder.shard(1, 3)[0])
    )
    assert len(shard.in_place) == len(whole.in_place) == 4
    kinds = [step.kind for step in shard.steps]
    # A residual sum can no longer be its matmul's epilogue, and what is gathered must be stored.
    assert len(kinds) - kinds.count("collective") <= len(whole.steps) + kinds.count("collective")


def test_a_search_for_kernels_is_refused(folders):
    """It would run a rank's plan with no other rank."""
    world = SimpleNamespace(hosts=["a", "b"], share=lambda value: [value] * 2)
    parallel = TensorParallel(SimpleNamespace(rank=0, size=2, world=world))
    with pytest.raises(errors.Misuse, match="cannot search for kernels"):
        parallel.own_shard(
            ModelConfig.of(Config(folders("int4"))), CpuBackend(1, TuningOptions(Effort.SEARCH))
        )


def test_a_decoder_whose_heads_are_mixed_is_refused(folders):
    with pytest.raises(errors.NotImplemented, match="cannot be sharded by head"):
        Decoder(folders("shuffled"), 1, 1).shard(0, 2)
