"""Checks that the subgraphs of a node take and give as many values as they must."""

from __future__ import annotations

from preheat.compiler.frontend.onnx.model import Node
from preheat.compiler.frontend.onnx.operators.checks import check


def check_subgraphs(node: Node) -> None:
    takes, states, extra = _expected(node)
    for name, block in node.blocks.items():
        found, gives = len(block.inputs), len(block.outputs) - extra
        check(found == takes, f"its {name} has {found} inputs, but needs {takes}")
        needed = max(len(node.outputs), states)
        check(
            gives == needed, f"its {name} has {gives + extra} outputs, but needs {needed + extra}"
        )


def _expected(node: Node) -> tuple[int, int, int]:
    """A subgraph's inputs, how many of them are state, and its outputs beyond the node's own."""
    if node.op_type == "Loop":
        states = len(node.inputs[2:])
        return 2 + states, states, 1
    if node.op_type == "FlexAttention":
        return 1, 0, 0
    if node.op_type == "SequenceMap":
        return len(node.inputs), 0, 0
    if node.op_type == "Scan":
        operands = len(node.inputs) - node.schema.operand(0).is_optional
        scanned = node.attributes["num_scan_inputs"]
        assert isinstance(scanned, int)
        check(0 < scanned <= operands, f"num_scan_inputs is {scanned}")
        return operands, operands - scanned, 0
    return 0, 0, 0
