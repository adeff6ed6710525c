"""Attention and rotary embeddings, ONNX's and Microsoft's."""

import numpy as np
import pytest

from tests.support.models import assert_close, noise, plan_for
from tests.support.operators import (
    Case,
    assert_matches_onnx_runtime,
    assert_out_of_range,
    codes,
    each_case,
    f32,
    i32,
    i64,
    on,
    outputs,
    softmax,
)

Q, KV, PAST = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 2, 8)
KEEP = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 1]], bool)
ANGLES = {"c": noise(9, 2), "s": noise(9, 2, seed=1)}

RARE = [
    Case("y = Attention(q, k, v, m)", {"q": Q, "k": KV, "v": KV, "m": KEEP}, opset=23),
    Case(
        "y, z, w = Attention<is_causal=1, softcap=2.0>(q, k, v, m, pk, pv)",
        {"q": (2, 4, 5, 8), "k": KV, "v": KV, "m": (2, 1, 5, 7), "pk": PAST, "pv": PAST},
        opset=23,
        outputs=outputs("float", "float", "float"),
    ),
    Case(
        "y = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1>(q, k, v, , , , n)",
        {"q": (2, 2, 8), "k": (2, 6, 4), "v": (2, 6, 3), "n": i64([6, 3])},
        opset=24,
    ),
    Case(
        "y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(x, c, s, p)",
        {"x": (2, 2, 3, 6), "p": i64([[0, 8, 2], [5, 5, 1]])},
        ANGLES,
        opset=23,
    ),
    Case("y = com.microsoft.RotaryEmbedding(x, p, c, s)", {"x": (2, 3, 8), "p": i64([4])}, ANGLES),
    *(
        Case(
            f"y = com.microsoft.Attention<num_heads=2{attributes}>(x, w, b, m)",
            {"x": (2, 3, 8), "m": mask},
            {"w": noise(8, 24, scale=0.4), "b": noise(24)},
        )
        for attributes, mask in [
            (", unidirectional=1", i32([3, 2])),
            (", scale=0.3", i32([3, 2, 1, 0])),
            (", qkv_hidden_sizes=[10, 10, 4]", i32([[1, 0, 1], [1, 1, 0]])),
            (", mask_filter_value=-2.0", i32(np.tri(3)[None].repeat(2, 0))),
        ]
    ),
    Case(
        "y, z = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)",
        {"x": (1, 2, 8), "past": (2, 1, 2, 3, 4)},
        {"w": noise(8, 24, scale=0.4), "b": noise(24)},
        outputs=outputs("float", "float"),
    ),
    Case(
        "y, z, w = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b, m, a, pk, pv)",
        {
            **dict.fromkeys("qkv", (2, 3, 16)),
            "m": i32([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]]),
            "a": (1, 2, 3, 5),
            "pk": PAST,
            "pv": PAST,
        },
        {"b": noise(48)},
        outputs=outputs("float", "float", "float"),
    ),
    Case(
        "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b)",
        {"q": (2, 3, 16), "k": KV, "v": KV},
        {"b": noise(48)},
    ),
    on(
        codes(2, 3, 8),
        "y = com.microsoft.QAttention<num_heads=2>(x, w, b, s, s, , xz, wz)",
        w=codes(8, 24),
        b=noise(24),
        s=f32(0.007),
        xz=np.uint8(120),
        wz=np.uint8(131),
    ),
]


@each_case(rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


def test_a_position_out_of_range_names_its_node(provider):
    case = Case(
        "y = RotaryEmbedding(x, c, s, p)", {"x": (1, 1, 1, 4), "p": i64([[-1]])}, ANGLES, 23
    )
    assert_out_of_range(case, provider)


@pytest.mark.parametrize("case", [c for c in RARE if "Attention" in c.nodes])
def test_attention_never_stores_its_scores(case):
    plan = plan_for(case.model(symbolic=True), feeds=case.feeds())
    assert [step.kind for step in plan.steps].count("attention") == 1


def test_each_further_rotation_costs_one_kernel():
    def kernels(nodes):
        inputs = {"x": (2, 2, 3, 4), "p": i64([[0, 8, 2], [5, 5, 1]])}
        return len(plan_for(Case(nodes, inputs, ANGLES, 23).model(symbolic=False)).steps)

    once = "y = RotaryEmbedding(x, c, s, p)"
    twice = "t = RotaryEmbedding(x, c, s, p)  y = RotaryEmbedding(t, c, s, p)"
    assert kernels(twice) == kernels(once) + 1


def test_a_fully_masked_attention_row_is_zero(outputs_of):
    q, k, v = (noise(1, 2, 3, 4, seed=seed) for seed in range(3))
    keep = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]], bool)
    nodes = """
        keys = Transpose<perm=[0, 1, 3, 2]>(k)  scores = MatMul(q, keys)
        masked = Where(keep, scores, never)  weights = Softmax(masked)
        undefined = IsNaN(weights)  defined = Where(undefined, zero, weights)
        y = MatMul(defined, v)"""
    case = Case(
        nodes, {"q": q, "k": k, "v": v, "keep": keep}, {"never": f32(-np.inf), "zero": f32(0)}
    )
    with np.errstate(invalid="ignore"):
        want = np.nan_to_num(softmax(np.where(keep, q @ k.mT, -np.inf))) @ v
    assert_close(outputs_of(case), [want])


def test_attention_gives_zeros_only_where_its_mask_hides_every_key(outputs_of):
    q, k, v = (noise(1, 1, 3, 4, seed=seed) for seed in range(3))
    q[..., 2, 0] = np.nan
    bias = f32([[0, -np.inf, 1], [-np.inf] * 3, [0, 0, 0]])
    with np.errstate(invalid="ignore"):
        want = softmax(q @ k.mT / 2 + bias) @ v
    want[..., 1, :] = 0
    case = Case("y = Attention(q, k, v, m)", {"q": q, "k": k, "v": v, "m": bias}, opset=23)
    assert_close(outputs_of(case), [want])


@pytest.mark.parametrize(("opset", "visible"), [(23, 5), (24, 1)])
def test_a_mask_of_one_column_is_broadcast_until_opset_24_pads_it(outputs_of, opset, visible):
    q, k, v = noise(1, 2, 3, 4), noise(1, 2, 5, 4), noise(1, 2, 5, 4, seed=1)
    case = Case("y = Attention(q, k, v, m)", {"q": q, "k": k, "v": v, "m": (3, 1)}, opset=opset)
    k, v = k[:, :, :visible], v[:, :, :visible]
    assert_close(outputs_of(case), [softmax(q @ k.mT / 2) @ v])
