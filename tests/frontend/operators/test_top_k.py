"""TopK, ArgMax, ArgMin and Hardmax."""

import numpy as np
import pytest

from tests.support.models import assert_close, noise, run
from tests.support.operators import (
    assert_matches_onnx_runtime,
    codes,
    each_case,
    f32,
    i64,
    on,
    outputs,
)

TIES = f32([[2, -0.0, 7, 2, 0, -np.inf, 7, 2, np.inf], [1, 1, 1, 1, 1, 1, 1, 1, 1]])

COMMON = [
    on(f32([[1, 3, 3], [2, 2, 0]]), "y = ArgMax<axis=1>(x)", outputs="int64[] y"),
    on(f32([[1, 3], [1, 2]]), "y = ArgMin<select_last_index=1>(x)", outputs="int64[] y"),
]


RARE = [
    *(
        on(x, f"y, z = TopK<{attributes}>(x, k)", outputs=outputs(kind, "int64"), k=i64([k]))
        for x, kind, attributes, k in [
            (TIES, "float", "largest=1", 7),
            (TIES, "float", "largest=0", 9),
            (TIES, "float", "largest=1", 1),
            (TIES, "float", "largest=1", 0),
            (noise(2, 11, 3, dtype=np.float64), "double", "axis=1", 5),
            (codes(70, dtype=np.int64), "int64", "largest=0", 37),
            (codes(3, 20, dtype=np.int32), "int32", "axis=0", 2),
        ]
    ),
    on((3, 6), "y, z = TopK<k=2>(x)", 9, outputs("float", "int64")),
    *(on(TIES.reshape(2, 3, 3), "y = Hardmax<axis=1>(x)", opset) for opset in [11, 13]),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


@pytest.mark.parametrize(("length", "count"), [(1500, 1100), (65, 65), (300, 2)])
def test_top_k_is_a_stable_sort(provider, length, count):
    x = codes(length, dtype=np.int8)
    case = on(x, "y, z = TopK<largest=0>(x, k)", outputs=outputs("int8", "int64"), k=i64([count]))
    order = np.argsort(x, kind="stable")[:count]
    assert_close(run(case.model(symbolic=False), case.feeds(), provider), [x[order], order])


def test_top_k_ranks_nan_highest_and_ties_by_position(outputs_of):
    x = f32([0, -np.nan, np.inf, -0.0, np.nan, -1, 0])
    case = on(x, "y, z = TopK(x, k)", outputs="float[] y, int64[] z", k=i64([6]))
    order = i64([1, 4, 2, 0, 3, 6])
    assert_close(outputs_of(case), [x[order], order])
