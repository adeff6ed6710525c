"""Finding large tensors and external data in a serialised model."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from preheat.sources import protobuf


def test_long_lists_are_passed_over_and_tensors_beside_them_are_stripped(monkeypatch):
    weights = np.arange(10_000, dtype=np.float32)
    lists = {"ints": range(10_000), "names": ["LEAF"] * 10_000}
    node = helper.make_node("Trees", [], [], weights=numpy_helper.from_array(weights), **lists)
    model = helper.make_model(helper.make_graph([node], "forest", [], []))
    reads, read = [], protobuf._varint
    monkeypatch.setattr(protobuf, "_varint", lambda *place: reads.append(place) or read(*place))

    slim, stripped = protobuf.strip_large_tensors(memoryview(model.SerializeToString()))

    assert len(reads) < 200
    ints, names, tensor = ModelProto.FromString(slim).graph.node[0].attribute
    assert [ints, names] == node.attribute[:2]
    assert stripped[tensor.t.raw_data] == weights.tobytes()


def test_external_data_is_found_wherever_a_tensor_can_be():
    names = []

    def tensor():
        names.append(f"data/{len(names):02}")
        made = TensorProto(name="t", dims=[2], data_location=TensorProto.EXTERNAL)
        made.external_data.add(key="offset", value="64")
        made.external_data.add(key="location", value=names[-1])
        return made

    def sparse():
        return helper.make_sparse_tensor(tensor(), tensor(), [4])

    def graph(*nodes):
        return helper.make_graph(nodes, "g", [], [], [tensor()], sparse_initializer=[sparse()])

    def node():
        single = {"a": tensor(), "b": graph(), "c": sparse()}
        return helper.make_node("X", [], [], **single, d=[tensor()], e=[graph()], f=[sparse()])

    defaults = [helper.make_attribute("a", tensor())]
    function = helper.make_function("d", "f", [], [], [node()], [], attribute_protos=defaults)
    model = helper.make_model(graph(node()), functions=[function])
    model.training_info.add(initialization=graph(), algorithm=graph())
    data = memoryview(model.SerializeToString())

    assert protobuf.external_locations(data) == names
    assert protobuf.external_locations(data[:-9]) == []
