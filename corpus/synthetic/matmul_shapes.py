"""Matmuls in shapes that the timed networks lack, so that the tile rule fits more than those."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from corpus.layout import Array, Feeds

DTYPES = ("float32", "float16", "int8")
_CHANNELS, _SIDE = 32, 64

# filters, window, stride
_CONVOLUTIONS = (
    (32, 3, 1),
    (96, 1, 1),
    (24, 1, 1),
    (144, 1, 1),
    (160, 3, 2),
    (640, 1, 1),
    (320, 1, 1),
    (320, 3, 2),
    (1280, 1, 1),
    (384, 1, 1),
    (1536, 1, 1),
    (1024, 1, 2),
    (4096, 1, 1),
    (1024, 1, 1),
    (768, 3, 1),
    (80, 1, 1),
)


def feeds(dtype: str, batch: int) -> Feeds:
    image = np.random.default_rng(batch).standard_normal((batch, _CHANNELS, _SIDE, _SIDE), "f4")
    return {"image": image.astype(_real_type(dtype))}


def model(dtype: str) -> bytes:
    """The serialised model. With `int8`, it is in QDQ form."""
    rng, real = np.random.default_rng(0), _real_type(dtype)
    nodes: list[onnx.NodeProto] = []
    constants: list[onnx.TensorProto] = []

    def constant(array: Array) -> str:
        constants.append(numpy_helper.from_array(array, f"constant{len(constants)}"))
        return constants[-1].name

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def rounded(x: str, step: float) -> str:
        if dtype != "int8":
            return x
        coding = constant(np.array(step, real)), constant(np.array(0, np.int8))
        return node("DequantizeLinear", node("QuantizeLinear", x, *coding), *coding)

    x, channels = "image", _CHANNELS
    for filters, window, stride in _CONVOLUTIONS:
        spread = (2 / (channels * window**2)) ** 0.5
        weights = spread * rng.standard_normal((filters, channels, window, window), "f4")
        operands = rounded(x, 1 / 16), rounded(constant(weights.astype(real)), spread / 32)
        bias = constant(rng.normal(0, 0.1, filters).astype(real))
        x = node("Conv", *operands, bias, strides=[stride] * 2, pads=[window // 2] * 4)
        x, channels = node("Relu", x), filters

    element = helper.np_dtype_to_tensor_dtype(real)
    image = helper.make_tensor_value_info("image", element, ["batch", _CHANNELS, _SIDE, _SIDE])
    result = helper.make_tensor_value_info(x, element, None)
    graph = helper.make_graph(nodes, "matmul_shapes", [image], [result], constants)
    opsets = [helper.make_opsetid("", 21)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _real_type(dtype: str) -> np.dtype[np.floating]:
    return np.dtype("float16" if dtype == "float16" else "float32")
