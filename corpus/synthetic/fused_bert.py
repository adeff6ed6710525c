"""BERT as ONNX Runtime's transformer optimiser would leave it.

ONNX Runtime cannot capture the exported model in a CUDA graph, so its best time needs this one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from corpus.layout import Array

_CONTRIB = "com.microsoft"
_EPSILON = 1e-12


def fused_bert(weights: Mapping[str, Array], layers: int, heads: int) -> onnx.ModelProto:
    """Build it from a Transformers state dict. Its two inputs are int32."""
    graph = _Graph(weights)
    x, lengths = graph.embed()
    for layer in range(layers):
        x = graph.encode(f"encoder.layer.{layer}", x, lengths, heads)
    return graph.finish(x)


class _Graph:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
        self._model = onnx.ModelProto(ir_version=10, opset_import=opsets)
        self._graph = self._model.graph
        self._graph.name = "fused_bert"

    def embed(self) -> tuple[str, str]:
        words, positions, segments = (
            self._weights[f"embeddings.{kind}_embeddings.weight"]
            for kind in ("word", "position", "token_type")
        )
        tables = words, positions + segments[0], ""  # Every token is in the first segment.
        inputs = "input_ids", "", *tables, *self._norm("embeddings"), "attention_mask"
        outputs = "embedded", "lengths"
        self._node("EmbedLayerNormalization", *inputs, outputs=outputs, epsilon=_EPSILON)
        return outputs

    def encode(self, layer: str, x: str, lengths: str, heads: int) -> str:
        parts = (
            self._dense(f"{layer}.attention.self.{part}") for part in ("query", "key", "value")
        )
        weight, bias = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
        attended = self._node("Attention", x, weight, bias, lengths, num_heads=heads)
        x = self._project_and_norm(f"{layer}.attention.output", attended, x)
        weight, bias = self._dense(f"{layer}.intermediate.dense")
        hidden = self._node("BiasGelu", self._node("MatMul", x, weight, domain=""), bias)
        return self._project_and_norm(f"{layer}.output", hidden, x)

    def finish(self, x: str) -> onnx.ModelProto:
        weight, bias = self._dense("pooler.dense")
        first = self._node("Gather", x, np.array(0), domain="", axis=1)
        pooled = self._node("Gemm", first, weight, bias, domain="")
        output = self._node("Tanh", pooled, domain="", outputs=("pooler_output",))
        self._graph.input.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.INT32, ["batch", "sequence"])
            for name in ("input_ids", "attention_mask")
        )
        dtype = helper.np_dtype_to_tensor_dtype(bias.dtype)
        self._graph.output.append(
            helper.make_tensor_value_info(output, dtype, ["batch", len(bias)])
        )
        return self._model

    def _project_and_norm(self, block: str, x: str, skip: str) -> str:
        weight, bias = self._dense(f"{block}.dense")
        product = self._node("MatMul", x, weight, domain="")
        inputs = product, skip, *self._norm(block), bias
        return self._node("SkipLayerNormalization", *inputs, epsilon=_EPSILON)

    def _dense(self, name: str) -> tuple[Array, Array]:
        return self._weights[f"{name}.weight"].T, self._weights[f"{name}.bias"]

    def _norm(self, block: str) -> tuple[Array, Array]:
        return self._weights[f"{block}.LayerNorm.weight"], self._weights[f"{block}.LayerNorm.bias"]

    def _node(
        self,
        op_type: str,
        *inputs: str | Array,
        outputs: tuple[str, ...] = (),
        domain: str = _CONTRIB,
        **attributes: Any,
    ) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        outputs = outputs or (f"v{len(self._graph.node)}",)
        self._graph.node.append(
            helper.make_node(op_type, names, outputs, domain=domain, **attributes)
        )
        return outputs[0]

    def _constant(self, array: Array) -> str:
        name = f"w{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
