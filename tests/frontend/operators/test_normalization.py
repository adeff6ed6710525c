"""Softmax and the normalisations."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.models import assert_close, noise, reference, run
from tests.support.operators import (
    IMAGE,
    Case,
    assert_matches_onnx_runtime,
    each_case,
    f32,
    i64,
    on,
    outputs,
    softmax,
)


def convolve(x, weights):
    patches = sliding_window_view(x.astype(np.float64), weights.shape[2:], axis=(2, 3))
    return np.einsum("ncyxij,fcij->nfyx", patches, weights)


COMMON = [
    *(
        on((2, 3, 4), f"y = {op}<axis=1>(x)", opset)
        for op in ["Softmax", "LogSoftmax"]
        for opset in [11, 13]
    ),
    on(
        (2, 3, 4),
        "y, m, r = LayerNormalization<axis=1>(x, s, b)",
        outputs="float[] y, float[] m, float[] r",
        s=noise(3, 4),
        b=noise(4),
    ),
    on((2, 3, 4), "y = RMSNormalization(x, s)", 23, s=noise(4)),
    on(IMAGE, "y = InstanceNormalization(x, s, b)", s=noise(4), b=noise(4, seed=1)),
    on(IMAGE, "y = GroupNormalization<num_groups=2>(x, s, s)", 21, s=noise(4)),
    on(
        (2, 4, 13, 11),
        "far = Add(x, k)  g = Reshape(far, rows)  y = InstanceNormalization(g, s, s)",
        k=f32(20),
        rows=i64([0, 2, -1]),
        s=noise(2),
    ),
    on(IMAGE, "y = BatchNormalization(x, s, s, s, v)", 9, s=noise(4), v=f32([1, 2, 3, 4])),
    on(IMAGE, "y = LRN<size=3, alpha=0.5>(x)"),
    on((3, 4), "y = LpNormalization<p=1>(x)"),
    on(IMAGE, "y = MeanVarianceNormalization(x)"),
]


RARE = [
    on(
        (3, 2, 4),
        "y, z, w = BatchNormalization<training_mode=1>(x, s, s, s, s)",
        outputs=outputs("float", "float", "float"),
        s=f32([2, 3]),
    ),
    on((3, 2, 4), "y = BatchNormalization<spatial=0>(x, s, s, s, s)", 7, s=abs(noise(2, 4))),
    Case(
        "y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t, w)",
        {"x": (3, 4, 2), "t": i64([[0, 1], [3, 3], [1, 2]]), "w": abs(noise(4))},
    ),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


@pytest.mark.parametrize(
    "nodes",
    ["y = ReduceMean(x)", "y = Softmax(x)", "y = LayerNormalization(x, scale)", "y = Gelu(x)"],
)
def test_float16_is_worked_in_float32(provider, nodes):
    """These sums pass 65504, the largest float16."""
    x, scale = noise(2, 200, dtype=np.float16, scale=300) + 900, noise(200, dtype=np.float16)
    half = on(x, nodes, outputs="float16[] y", scale=scale)
    single = on(f32(x), nodes, scale=f32(scale))
    (want,) = reference(single.model(symbolic=False), single.feeds())
    assert_close(run(half.model(symbolic=False), half.feeds(), provider), [want.astype(np.float16)])


def test_layer_norm_survives_a_large_mean(outputs_of):
    steps = f32([[-2, 1, 0, 3, -1, 4, -4, -1] * 2])
    case = on(steps + 32768, "y = LayerNormalization(x, scale)", scale=np.ones(16, np.float32))
    assert_close(outputs_of(case), [steps / np.sqrt(steps.var() + 1e-5)])


def test_softmax_keeps_the_meaning_of_its_opset(outputs_of):
    x = noise(2, 3, 4)
    assert_close(
        outputs_of(on(x, "y = Softmax(x)", 11)), [softmax(x.reshape(2, 12)).reshape(x.shape)]
    )
    assert_close(outputs_of(on(x, "y = Softmax(x)", 13)), [softmax(x)])


def test_batch_norm_leaves_shared_weights_and_results_alone(outputs_of):
    x, w, gain, var = noise(1, 2, 4, 4), noise(3, 2, 3, 3), noise(3), 0.5 + abs(noise(3, seed=1))
    nodes = """
        raw = Conv(x, w)  first = BatchNormalization(raw, gain, var, gain, var)
        r = Relu(x)  c = Conv(r, w)  second = BatchNormalization(c, var, var, gain, var)"""
    case = on(
        x, nodes, outputs="float[] raw, float[] first, float[] second", w=w, gain=gain, var=var
    )
    gain, var = gain[:, None, None], var[:, None, None]
    first = (convolve(x, w) - gain) / np.sqrt(var + 1e-5) * gain + var
    second = (convolve(x.clip(0), w) - gain) / np.sqrt(var + 1e-5) * var + var
    assert_close(outputs_of(case), [f32(convolve(x, w)), f32(first), f32(second)])
