"""Gathers and scatters."""

import numpy as np
import pytest

from tests.support.models import assert_close, noise
from tests.support.operators import (
    Case,
    assert_matches_onnx_runtime,
    assert_out_of_range,
    codes,
    each_case,
    f32,
    i64,
    on,
    outputs,
)

REPEATS = i64([[0, -1, 2], [0, 3, 2], [1, 3, 2], [0, 0, -2], [3, 3, 3]])

COMMON = [
    Case("y = Gather<axis=1>(x, i)", {"x": (2, 5, 3), "i": i64([[4, -1], [0, 2]])}),
    Case("y = GatherElements<axis=1>(x, i)", {"x": (3, 4), "i": i64([[3, -4], [1, 1]])}),
    Case("y = GatherND(x, i)", {"x": (3, 4, 2), "i": i64([[2, -1], [0, 1]])}),
    Case("y = GatherND<batch_dims=1>(x, i)", {"x": (2, 4, 3), "i": i64([[3], [0]])}),
    Case("y = OneHot<axis=0>(i, n, v)", {"i": i64([2, -1, 9])}, {"n": i64(4), "v": f32([-1, 5])}),
]


RARE = [
    *(
        Case(
            f'y = ScatterElements<reduction="{reduction}">(x, i, u)',
            {"x": (4, 3), "i": REPEATS, "u": (5, 3)},
        )
        for reduction in ["add", "mul", "max", "min"]
    ),
    Case(
        'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
        {"x": codes(6, 4, dtype=np.int8), "i": REPEATS, "u": codes(5, 3, dtype=np.int8)},
        outputs="int8[] y",
    ),
    Case("y = ScatterND(x, i, u)", {"x": (4, 3, 21), "i": i64([[3, 0], [-4, 2]]), "u": (2, 21)}),
    Case(
        'y = ScatterND<reduction="mul">(x, i, u)',
        {"x": (3, 2, 2), "i": i64([[1], [0], [1]]), "u": (3, 2, 2)},
    ),
    Case(
        "t = Relu(x)  y = ScatterND(t, i, u)  n = Neg(u)  z = ScatterND(t, i, n)  w = Add(t, z)",
        {"x": (5,), "i": i64([[4], [1]]), "u": (2,)},
        outputs=outputs("float", "float", "float"),
    ),
    Case("y = ScatterND(x, i, u)", {"x": (3, 2), "i": i64(np.zeros((0, 1))), "u": (0, 2)}),
    Case(
        'y = TensorScatter<mode="circular">(x, u, i)',
        {"x": (2, 2, 5, 3), "u": (2, 2, 3, 3), "i": i64([4, 11])},
        opset=24,
    ),
    Case("y = ReverseSequence(x, n)", {"x": (4, 3, 2), "n": i64([4, 1, 2])}),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


OUT_OF_RANGE = [
    Case("y = ScatterElements(x, i, u)", {"x": (3, 2), "i": i64([[0, 3]]), "u": (1, 2)}),
    Case(
        'y = ScatterND<reduction="add">(x, i, u)',
        {"x": (3, 2), "i": i64([[-(2**63)]]), "u": (1, 2)},
    ),
    Case("y = ScatterElements(x, i, u)", {"x": (3, 1), "i": i64([[0, 1]]), "u": (1, 2)}),
    Case("y = ReverseSequence(x, n)", {"x": (3, 2), "n": i64([1, -1])}),
    Case("y = TensorScatter(x, u, i)", {"x": (1, 4, 2), "u": (1, 2, 2), "i": i64([3])}, opset=24),
]


@pytest.mark.parametrize("case", OUT_OF_RANGE, ids=lambda case: case.nodes[4:20])
def test_a_position_out_of_range_names_its_node(provider, case):
    assert_out_of_range(case, provider)


def test_a_scatter_leaves_its_base_alone(outputs_of):
    x, rows, updates = noise(4, 2), i64([[3], [3], [0]]), noise(3, 2)
    nodes = """r = Relu(x)  y = ScatterND<reduction="add">(r, i, u)
        s = ScatterND<reduction="max">(r, i, u)  z = Sub(s, r)"""
    case = Case(nodes, {"x": x, "i": rows, "u": updates}, outputs="float[] y, float[] z")
    sums, peaks = x.clip(0), x.clip(0)
    np.add.at(sums, rows[:, 0], updates)
    np.maximum.at(peaks, rows[:, 0], updates)
    assert_close(outputs_of(case), [sums, peaks - x.clip(0)])


def test_a_scatter_in_a_loop_starts_afresh_on_every_iteration(outputs_of):
    x = noise(3)
    nodes = """y = Loop<body = iteration (int64 i, bool go) => (bool on, float[3] row) {
        on = Identity(go)  at = Reshape(i, one)  row = ScatterElements(x, at, nine)
    }>(three, "")"""
    case = on(x, nodes, one=i64([1]), three=i64(3), nine=f32([9]))
    assert_close(outputs_of(case), [np.where(np.eye(3), f32(9), x)])
