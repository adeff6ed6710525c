"""Convolutions: plain, transposed and deformable."""

import numpy as np
import onnx
import pytest

from tests.support.models import CPU, assert_close, noise, run
from tests.support.operators import (
    IMAGE,
    Case,
    assert_matches_onnx_runtime,
    each_case,
    i64,
    on,
    outputs,
)

COMMON = [
    *(
        on(IMAGE, f"y = Conv<{attributes}>(x, w, b)", w=noise(4, depth, 3, 2), b=noise(4))
        for depth, attributes in [
            (4, "pads=[1, 0, 2, 1], strides=[2, 1]"),
            (2, "group=2, dilations=[1, 2]"),
            (1, 'group=4, auto_pad="SAME_UPPER", strides=[2, 3]'),
            (4, 'auto_pad="SAME_LOWER"'),
            (4, 'auto_pad="VALID", kernel_shape=[3, 2]'),
        ]
    ),
    Case("y = Conv<pads=[1, 1]>(x, w)", {"x": (2, 3, 7), "w": (2, 3, 3)}),
    on((1, 2, 3, 4, 3), "y = Conv(x, w)", w=noise(2, 2, 2, 2, 2)),
    *(
        on((2, 4, 3, 2), f"y = ConvTranspose<{attributes}>(x, w)", w=noise(4, 3, *window))
        for window, attributes in [
            ((2, 2), "strides=[2, 2]"),
            ((3, 4), "strides=[2, 3], pads=[1, 0, 1, 2], output_padding=[1, 2]"),
            ((3, 2), "group=2, strides=[2, 1], dilations=[2, 3]"),
            ((1, 2), "strides=[3, 3]"),
            ((3, 1), 'strides=[2, 2], auto_pad="SAME_UPPER"'),
            ((3, 3), 'strides=[2, 2], auto_pad="SAME_LOWER"'),
            ((3, 3), "strides=[2, 2], output_shape=[6, 4]"),
        ]
    ),
    on((1, 2, 4), "y = ConvTranspose<strides=[2]>(x, w, b)", w=noise(2, 3, 3), b=noise(3)),
]


RARE = [
    Case(
        "y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0]>(x, w, o, b, m)",
        {"x": (2, 4, 4, 4), "o": (2, 16, 2, 3), "m": (2, 8, 2, 3)},
        {"w": noise(6, 2, 2, 2), "b": noise(6)},
    ),
    on(
        (2, 12, 9),
        "y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, size, block)",
        size=i64([6, 6]),
        block=i64([2, 3]),
    ),
    Case("y = ConvTranspose<group=2>(x, w)", {"x": (1, 4, 3, 2), "w": (4, 3, 2, 2)}),
]


@each_case(common=COMMON, rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


@pytest.mark.skipif(not onnx.defs.has("CausalConvWithState"), reason="needs a newer onnx")
def test_a_body_that_needs_a_length_fixes_it():
    inputs = {"x": (2, 3, 5), "w": (3, 1, 2)}
    case = Case("y, z = CausalConvWithState(x, w)", inputs, {}, 27, outputs("float", "float"))
    x, w = case.feeds().values()
    earlier = np.pad(x, [(0, 0), (0, 0), (1, 0)])[..., :-1]
    got = run(case.model(symbolic=True), case.feeds(), CPU)
    assert_close(got, [earlier * w[..., 0] + x * w[..., 1], x[..., -1:]])
