"""Reading a model without the `onnx` package gives what that package would."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from preheat import errors
from preheat.compiler.frontend.onnx import read_model, standard
from preheat.dtypes import DType
from tests.support.protos import proto
from tests.support.stored import printed_json, python, save_model
from tools.schema_table import tabulate


def test_the_table_matches_the_installed_package():
    installed = tabulate()
    for operator in installed["operators"]:
        domain = operator.rpartition(".")[0]
        oldest = 1 if domain else standard.OLDEST_OPSET
        for opset in range(oldest, installed["opsets"][domain] + 1):
            schema = standard.onnx_schema(operator, opset)
            expected = schema and standard.describe(schema)
            assert standard.definition(operator, opset) == expected, "Run tools.schema_table"


def test_an_opset_newer_than_the_table_is_read_from_the_package(monkeypatch):
    newest = onnx.defs.onnx_opset_version()
    monkeypatch.setattr(standard, "_table", lambda: {"opsets": {"": 7}, "operators": {}})
    assert standard.newest_opset(newest) == standard.newest_opset(newest + 1) == newest
    assert standard.definition("Gelu", 20)["attributes"] == {"approximate": "STRING"}


def read_initializer(tensor):
    model = proto("y = Relu(x)")
    model.graph.initializer.append(tensor)
    return read_model(model.SerializeToString()).initializers[tensor.name]


@pytest.mark.parametrize("dtype", [x for x in DType if x is not DType.STRING], ids=str)
def test_typed_fields_are_read_as_the_package_reads_them(dtype):
    values = np.array([1, 0, -1, 2, -2]).astype(dtype.numpy)
    tensor = helper.make_tensor("w", dtype.value, [1, 5], values)
    found, expected = read_initializer(tensor), numpy_helper.to_array(tensor)
    assert (found.dtype, found.shape) == (expected.dtype, (1, 5))
    assert found.tobytes() == expected.tobytes()
    tensor.dims[0] = 2
    with pytest.raises(errors.InvalidGraph, match="its data does not fit"):
        read_initializer(tensor)


@pytest.mark.integration
def test_an_ordinary_model_compiles_without_onnx_or_ml_dtypes(tmp_path):
    program = """
import json, sys
import numpy as np
import preheat
session = preheat.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {"x": np.ones((3, 160), np.float32), "axes": [0]})
slow = {"onnx", "ml_dtypes", "preheat.compiler.frontend.onnx.operators.microsoft"}
loaded = sorted({"preheat.compiler", *slow} & set(sys.modules))
import onnx  # It must still work afterwards.
onnx.checker.check_model(onnx.load(sys.argv[1]))
print(json.dumps([loaded, onnx.onnx_ml_pb2.ModelProto is onnx.ModelProto]))"""
    process = python(program, save_model(tmp_path / "model.onnx"))
    assert printed_json(process) == [["preheat.compiler"], True]
