"""Quantise and dequantise, and the operators on integer codes."""

import numpy as np

from tests.support.models import assert_close, noise
from tests.support.operators import (
    WIDE_RANGE,
    Case,
    assert_matches_onnx_runtime,
    codes,
    each_case,
    f32,
    i32,
    on,
    outputs,
)

KEEP = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 1]], bool)
STEP = {"s": f32(0.031), "z0": np.uint8(119), "t": f32(0.043), "z1": np.uint8(130)}
BY_FILTER = {"w": codes(4, 2, 3, 2), "ws": f32([1, 2, 3, 4]) / 1700, "wz": np.uint8([9, 9, 9, 9])}


def quantized(nodes, inputs, **constants):
    return Case(nodes, inputs, STEP | constants, outputs="uint8[] y")


RARE = [
    on(WIDE_RANGE, "y = QuantizeLinear(x, s, z)", outputs="int8[] y", s=f32(0.2), z=np.int8(-3)),
    on(
        (3, 7),
        """q = QuantizeLinear<block_size=3, output_dtype=22>(x, s)
        y = DequantizeLinear<block_size=3>(q, s)""",
        21,
        s=abs(noise(3, 3)) / 4,
    ),
    on((3, 2, 9), "y, z, w = DynamicQuantizeLinear(x)", outputs=outputs("uint8", "float", "uint8")),
    Case(
        "y = MatMulInteger(a, b, p, q)",
        {"a": codes(2, 3, 300), "b": codes(300, 5), "p": np.array(200, np.uint8), "q": codes(5)},
        outputs="int32[] y",
    ),
    Case(
        "y = ConvInteger<group=2, pads=[1, 0, 2, 1]>(x, w, p, q)",
        {"x": codes(2, 4, 5, 4), "p": np.array(77, np.uint8)},
        {"w": codes(4, 2, 3, 2), "q": np.uint8(140)},
        outputs="int32[] y",
    ),
    quantized(
        "y = QLinearConv<group=2, pads=[1, 1, 1, 1]>(x, s, z0, w, ws, wz, t, z1, b)",
        {"x": codes(2, 4, 5, 4)},
        b=i32([900, -40, 0, 7]),
        **BY_FILTER,
    ),
    quantized(
        "y = com.microsoft.QLinearConv<group=2, channels_last=1>(x, s, z0, w, ws, wz, t, z1)",
        {"x": codes(1, 5, 4, 4)},
        **BY_FILTER,
    ),
    quantized(
        "y = com.microsoft.QGemm<transB=1, alpha=0.01>(x, s, z0, w, s, z1, c, t, z1)",
        {"x": codes(3, 9)},
        w=codes(4, 9),
        c=i32([500, -9000, 3, 0]),
    ),
    on(
        (2, 3, 9),
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)",
        w=codes(9, 4),
        s=abs(noise(4)),
        z=codes(4),
        b=noise(4),
    ),
    *(
        quantized(
            f"y = com.microsoft.QLinear{op}(a, s, z0, b, t, z1, u, z0)",
            {"a": codes(3, 4), "b": codes(4)},
            u=f32(0.0771),
        )
        for op in ["Add", "Mul"]
    ),
    *(
        quantized(
            f"y = com.microsoft.QLinear{op}(x, s, z0, u, low)",
            {"x": codes(1, 3, 4, 3)},
            u=f32(step),
            low=np.uint8(low),
        )
        for op, step, low in [
            ("Sigmoid", 1 / 256, 0),
            ("LeakyRelu<alpha=0.2>", 0.0213, 50),
            ("Softmax<opset=13, axis=2>", 1 / 256, 0),
            ("AveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>", 0.0213, 128),
            ("GlobalAveragePool<channels_last=1>", 0.0213, 128),
        ]
    ),
    quantized(
        "y = com.microsoft.QLinearConcat<axis=1>(t, z1, a, s, z0, b, t, z1)",
        {"a": codes(2, 3), "b": codes(2, 2)},
    ),
    quantized(
        "y = com.microsoft.QLinearWhere(c, a, s, z0, b, t, z1, t, z1)",
        {"c": KEEP, "a": codes(3, 5), "b": codes(5)},
    ),
    quantized("y = com.microsoft.NhwcMaxPool<kernel_shape=[2, 2]>(x)", {"x": codes(1, 3, 4, 2)}),
]


@each_case(rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


def test_integer_matmuls_do_not_saturate_or_round(outputs_of):
    a, b = np.full((2, 1031), 255, np.uint8), np.full((1031, 3), -127, np.int8)
    inputs = {"a": a, "b": b, "p": np.array(1, np.uint8), "q": np.int8([127, 0, -128])}
    case = Case("y = MatMulInteger(a, b, p, q)", inputs, outputs="int32[] y")
    want = (np.int32(a) - 1) @ (np.int32(b) - inputs["q"])
    assert_close(outputs_of(case), [want])
