"""Unserialised ONNX messages, for tests that damage them before they are read."""

import onnx
from onnx import TensorProto


def proto(body, signature="(float[3] x) => (float[3] y)", opset=20, functions=""):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }} {functions}")


def external(shape=(3,), **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
