"""Pooling and unpooling."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.models import assert_close, noise
from tests.support.operators import (
    IMAGE,
    PICTURE,
    Case,
    assert_matches_onnx_runtime,
    assert_out_of_range,
    each_case,
    f32,
    i64,
    on,
    outputs,
)

COMMON = [
    *(
        on((1, 2, 7, 6), f"y = {op}<kernel_shape=[3, 2], {attributes}>(x)")
        for op in ["MaxPool", "AveragePool"]
        for attributes in [
            "strides=[2, 2], pads=[1, 0, 2, 1]",
            "strides=[3, 3], pads=[0, 1, 0, 1], ceil_mode=1",
            "dilations=[2, 3], pads=[1, 1, 1, 1]",
            'strides=[2, 1], auto_pad="SAME_LOWER"',
        ]
    ),
    on((1, 2, 7), "y = AveragePool<kernel_shape=[3], pads=[2, 1], count_include_pad=1>(x)"),
    on(
        (1, 1, 11),
        "y = AveragePool<kernel_shape=[3], dilations=[2], strides=[4], ceil_mode=1, "
        "count_include_pad=1>(x)",
    ),
    on((1, 2, 2), "y = MaxPool<kernel_shape=[3], strides=[2]>(x)"),
    on((1, 2, 2), "y = AveragePool<kernel_shape=[3]>(x)"),
    on(IMAGE, "y = AveragePool<kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1>(x)"),
    on(IMAGE, "y = MaxPool<kernel_shape=[20, 2], pads=[3, 0, 14, 0]>(x)"),
    on(IMAGE, "y = MaxPool<kernel_shape=[5, 4], pads=[2, 1, 2, 3]>(x)"),
    on(IMAGE, "y = AveragePool<kernel_shape=[4, 6], strides=[1, 2], pads=[2, 1, 0, 3]>(x)"),
    on(IMAGE, "y = GlobalAveragePool(x)"),
    on(IMAGE, "y = GlobalMaxPool(x)"),
]


RARE = [
    *(
        on(PICTURE, f"y, z = MaxPool<{attributes}>(x)", outputs=outputs("float", "int64"))
        for attributes in [
            "kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]",
            "kernel_shape=[2, 2], dilations=[2, 1], storage_order=1",
        ]
    ),
    on((1, 2, 2), "y = MaxPool<kernel_shape=[2], dilations=[3], pads=[1, 1]>(x)"),
    on(
        (2, 2, 4, 6),
        """p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i)""",
    ),
    on(PICTURE, "y = LpPool<kernel_shape=[3, 2], p=3, pads=[1, 0, 1, 1], strides=[2, 2]>(x)"),
    on(PICTURE, "y = GlobalLpPool(x)"),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


def test_a_position_out_of_range_names_its_node(provider):
    case = Case("y = MaxUnpool<kernel_shape=[2]>(x, i)", {"x": (1, 1, 2), "i": i64([[[0, -1]]])})
    assert_out_of_range(case, provider)


def test_zero_padding_can_win_a_max_pool(outputs_of):
    x = -1 - abs(noise(1, 2, 4, 5))
    nodes = "p = Pad(x, pads)  y = MaxPool<kernel_shape=[2, 2], pads=[1, 1, 1, 1]>(p)"
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)])
    padded = np.pad(padded, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    want = sliding_window_view(padded, (2, 2), axis=(2, 3)).max((4, 5))
    assert_close(outputs_of(on(x, nodes, pads=i64([0, 0, 1, 0, 0, 0, 0, 2]))), [want])


def test_a_max_pool_tells_padding_from_minus_infinity(outputs_of):
    x = f32([[[-np.inf, -np.inf]]])
    nodes = "y, z = MaxPool<kernel_shape=[2], dilations=[3], pads=[2, 1]>(x)"
    want = f32([[[-np.inf, np.finfo(np.float32).min]]]), i64([[[1, -1]]])
    assert_close(outputs_of(on(x, nodes, outputs="float[] y, int64[] z")), want)


@pytest.mark.parametrize("opset", [17, 19])
def test_average_pool_does_not_count_cells_beyond_the_padding(outputs_of, opset):
    x = 3 + noise(1, 2, 8)
    nodes = """y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1,
        count_include_pad=1>(x)"""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    want = np.stack([padded[..., start : start + 3].mean(-1) for start in range(0, 10, 2)], -1)
    assert_close(outputs_of(on(x, nodes, opset)), [want])
