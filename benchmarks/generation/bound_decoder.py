"""ONNX Runtime's best way to run a decoder: bound buffers, an in-place KV cache and CUDA graphs."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.harness.sides import open_onnxruntime
from corpus.layout import Array
from corpus.random_phi import Phi


@dataclass(frozen=True)
class BoundCall:
    session: Any
    binding: Any
    options: Any
    values: dict[str, Any]

    def time_ms(self) -> float:
        """The model's time alone. Unlike preheat's side, it copies and samples nothing."""
        began = time.perf_counter()
        self.session.run_with_iobinding(self.binding, self.options)
        return (time.perf_counter() - began) * 1e3

    def logits(self) -> Array:
        self.time_ms()
        return np.array(self.values["logits"].numpy()[:, -1], np.float32)


def _with_last_logits(path: Path) -> Path:
    """A copy of the graph whose output head, like preheat's, sees only the last position."""
    model = onnx.load(path, load_external_data=False)
    graph, head = model.graph, model.graph.node.pop()
    assert (head.op_type, head.output[0]) == ("MatMul", "logits")
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last_position"))
    last = onnx.helper.make_node("Gather", [head.input[0], "last_position"], ["last"], axis=1)
    head.input[0] = "last"
    graph.node.extend([last, head])
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, copy := path.with_stem("last_logits"))
    return copy


class BoundDecoder:
    def __init__(self, path: Path, phi: Phi, capacity: int, device: str) -> None:
        self._session = open_onnxruntime(
            _with_last_logits(path), device, {"enable_cuda_graph": "1"}
        )
        self._phi, self._capacity, self._device = phi, capacity, device
        shape = (1, phi.kv_heads, capacity, phi.head_size)
        pasts = [x.name for x in self._session.get_inputs() if x.name.startswith("past")]
        self._cache = {name: self._value(np.zeros(shape, phi.dtype)) for name in pasts}
        self._calls: list[BoundCall] = []  # A captured graph holds their buffers' addresses.

    def call(self, ids: Array, total: int) -> BoundCall:
        """Runs `ids` as the last of `total` tokens."""
        import onnxruntime as ort

        width = total if total == ids.size else self._capacity
        values = self._cache | {
            "input_ids": self._value(ids.astype(np.int64)),
            "attention_mask": self._value((np.arange(width) < total)[None].astype(np.int64)),
            "logits": self._value(np.zeros((1, 1, self._phi.vocabulary), self._phi.dtype)),
        }
        binding, options = self._session.io_binding(), ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(len(self._calls) + 1))
        for each in self._session.get_inputs():
            binding.bind_ortvalue_input(each.name, values[each.name])
        for each in self._session.get_outputs():
            shared = each.name.replace("present", "past_key_values")
            binding.bind_ortvalue_output(each.name, values[shared])
        self._calls.append(BoundCall(self._session, binding, options, values))
        return self._calls[-1]

    def _value(self, array: Array) -> Any:
        import onnxruntime as ort

        return ort.OrtValue.ortvalue_from_numpy(array, self._device)
