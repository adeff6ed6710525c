"""Tuning files know attention as four primitives, and must go on finding their results.

The first release wrote the data file, from `tunable` of each case. Never rewrite it.
"""

import json
from functools import partial

import numpy as np
import pytest

from corpus.synthetic.attention_graphs import Layer
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.tuning.keys import tuning_key
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import CPU_TARGETS, GpuTarget
from tests.support.models import noise, parse_model
from tests.support.paths import DATA

TARGETS = CPU_TARGETS["avx2"], GpuTarget.named("sm_90")


def encoder():
    text = """f (float16[b, 4, s, 64] q, float16[b, 4, 64, s] k, float16[b, 4, s, 64] v,
                 float16[b, 1, 1, s] mask) => (float16[b, s, 4, 64] y) {
        products = MatMul(q, k)  scaled = Div(products, root)  scores = Add(scaled, mask)
        weights = Softmax(scores)  heads = MatMul(weights, v)
        y = Transpose<perm=[0, 2, 1, 3]>(heads)
    }"""
    return lower(read_model(parse_model(text, {"root": np.float16(8)})), None)


def decoder(tokens, kv_heads, attributes="", inputs=""):
    half, width, cache = np.float16, (8 + 2 * kv_heads) * 96, f"float16[b, {kv_heads}, c, 96]"
    shapes = {"cos": (99, 48), "sin": (99, 48), "bias": (1, 8, 1, 64), "sinks": (8,)}
    text = f"""f (float16[b, s, {width}] x, {cache} keys, {cache} values, int32[b] last)
            => (float16[b, s, w] y, {cache} k, {cache} v) {{
        room = Shape<start=2, end=3>(keys)  total = Cast<to=6>(room)
        y, k, v = com.microsoft.GroupQueryAttention<
            num_heads=8, kv_num_heads={kv_heads}, do_rotary=1{attributes}
        >(x, "", "", keys, values, last, total, cos, sin{inputs})
    }}"""
    constants = {x: noise(*shape, dtype=half, seed=ord(x[0])) for x, shape in shapes.items()}
    past, last = noise(1, kv_heads, 64, 96, dtype=half), np.array([50], np.int32)
    feeds = {"x": noise(1, tokens, width, dtype=half), "keys": past, "values": past, "last": last}
    return lower(read_model(parse_model(text, constants)), feeds)


def training(*outputs, **layer):
    layer = Layer(**layer)
    feeds = layer.feeds(2, 70, 40 if layer.cross else 70)
    return layer.lower(feeds, (*outputs, "out", "dq", "dk", "dv"))


EXTRAS = ", local_window_size=30, softcap=1.5", ', "", bias, sinks'
CASES = {
    "encoder": encoder,
    "prompt": partial(decoder, 40, 8),
    "token": partial(decoder, 1, 8),
    "grouped prompt": partial(decoder, 40, 2, *EXTRAS),
    "grouped token": partial(decoder, 1, 2, *EXTRAS),
    "causal training": partial(training, "lse", dtype=DType.BFLOAT16, causal=True, rate=0.1),
    "masked training": partial(training, dtype=DType.FLOAT16, bias=DType.BOOL, groups=1),
    "biased training": partial(training, "dscores", bias=DType.FLOAT32),
    "cross training": partial(training, cross=True, value_depth=8),
}


def tunable(case, target):
    """For each attention step, its key and the fields of every tile that a file may hold."""
    templates = pipeline.draft_for(CASES[case](), target, CompileOptions()).templates
    return {
        tuning_key(x): " ".join(",".join(map(str, vars(y).values())) for y in x.candidates())
        for x in templates
        if x.kind.startswith("attention")
    }


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_keys_and_tiles_are_those_of_the_first_release(case, target):
    released = json.loads((DATA / "tuning-v1-attention-keys.json").read_bytes())[case][str(target)]
    found = tunable(case, target)
    assert found.keys() == released.keys()
    assert all(set(found[key].split()) >= set(tiles.split()) for key, tiles in released.items())
