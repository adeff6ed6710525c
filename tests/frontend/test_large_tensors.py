"""Finding large tensors in a serialised model."""

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from preheat.compiler.frontend.onnx import large_tensors


def test_long_lists_are_passed_over_and_tensors_beside_them_are_lifted(monkeypatch):
    weights = np.arange(10_000, dtype=np.float32)
    lists = {"ints": range(10_000), "names": ["LEAF"] * 10_000}
    node = helper.make_node("Trees", [], [], weights=numpy_helper.from_array(weights), **lists)
    model = helper.make_model(helper.make_graph([node], "forest", [], []))
    reads, read = [], large_tensors._varint
    monkeypatch.setattr(
        large_tensors, "_varint", lambda *place: reads.append(place) or read(*place)
    )

    slim, lifted = large_tensors.lift_tensors(memoryview(model.SerializeToString()))

    assert len(reads) < 200
    ints, names, tensor = ModelProto.FromString(slim).graph.node[0].attribute
    assert [ints, names] == node.attribute[:2]
    assert lifted[tensor.t.raw_data] == weights.tobytes()
