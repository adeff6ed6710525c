"""`preheat verify`, with faults planted for it to find."""

import sys

import numpy as np
import onnx
import pytest

from preheat.cli import main
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen.llvm import scalars
from preheat.compiler.frontend.onnx.registry import LOWERINGS, Lowering
from tests.support.host_models import CLASSIFIER
from tests.support.models import noise, parse_model

LAYERS = parse_model(
    """g (float[rows, 16] x) => (float[] y) {
        [mix] p = MatMul(x, w)  [squash] t = Tanh(p)  [grow] e = Exp(t)  [join] y = Add(e, x) }""",
    {"w": noise(16, 16)},
)


@pytest.fixture
def verify(tmp_path, capsys):
    def call(model, *options, **saving):
        onnx.save(onnx.load_from_string(model), tmp_path / "model.onnx", **saving)
        with pytest.raises(SystemExit) as stop:
            main(["verify", str(tmp_path / "model.onnx"), "--device", "cpu", *options])
        return stop.value.code, capsys.readouterr().out

    return call


@pytest.mark.parametrize("model", [LAYERS, CLASSIFIER], ids=["numbers", "strings and maps"])
@pytest.mark.parametrize("reference", ["onnxruntime", "oracle"])
def test_a_sound_model_agrees(verify, model, reference):
    status, printed = verify(model, "--against", reference)
    assert status == 0
    assert "The outputs agree" in printed


def test_a_wrong_lowering_is_named(verify, monkeypatch):
    def same(x: ir.Value) -> ir.Value:
        return x

    monkeypatch.setitem(LOWERINGS, "Tanh", {1: Lowering(same, (), None)})
    status, _ = verify(LAYERS, save_as_external_data=True, size_threshold=0)
    assert "first to depart is node 'squash' (Tanh), whose output 't' is off by" in status


def test_a_wrong_kernel_is_named_without_onnxruntime(verify, monkeypatch):
    right = scalars.operation
    monkeypatch.setattr(
        scalars, "operation", lambda op, *x: x[0] if op is ir.Op.EXP else right(op, *x)
    )
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, printed = verify(LAYERS)
    assert "against oracle" in printed
    assert "first to depart is node 'grow' (Exp)" in status


def test_a_fault_that_needs_fusion_is_still_found(verify, monkeypatch):
    def spoil(graph):
        """Goes wrong on an exponential that is not kept, or that stands alone."""
        is_hit = len(graph.outputs) == 1 and any(x.applies(ir.Op.EXP) for x in graph.values)
        return ir.Graph((-graph.outputs[0],)) if is_hit else graph

    monkeypatch.setattr(pipeline, "merge_matmuls", spoil)
    status, _ = verify(LAYERS)
    assert "node 'grow' (Exp)" in status
    assert "only when it is fused" in status


def test_a_result_of_another_length_is_described(verify, monkeypatch):
    from preheat.host import OPERATORS, Operator

    model = parse_model("g (float[6] x) => (int64[] y) { [find] y = NonZero(x) }")
    empty = Operator(lambda x: np.zeros((1, 0), np.int64), False, False, ())
    monkeypatch.setitem(OPERATORS, "NonZero", empty)
    assert "'y' is int64 1x0, not int64 1x6" in verify(model)[0]
