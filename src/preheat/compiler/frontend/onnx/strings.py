"""Dictionary-encodes strings as integers, so that the operators around them can run in kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from preheat.compiler.frontend.onnx.model import Node
from preheat.compiler.frontend.onnx.node_builder import UNCHECKED, NodeBuilder

ATTRIBUTES = frozenset({"cats_strings", "classlabels_strings", "value_string", "value_strings"})
"""The string attributes that these rewrites remove, so that no lowering has to accept them."""
_MOVERS = frozenset(
    {
        "CenterCropPad",
        "DepthToSpace",
        "Expand",
        "GatherElements",
        "GatherND",
        "OneHot",
        "Pad",
        "ReverseSequence",
        "Scatter",
        "ScatterElements",
        "ScatterND",
        "SpaceToDepth",
        "Split",
        "TensorScatter",
        "Tile",
        "Trilu",
    }
)


def without_strings(make: NodeBuilder, node: Node, strings: Collection[str]) -> list[Node]:
    """The nodes that replace `node`. `strings` names those of its inputs that hold strings."""
    attributes: Mapping[str, Any] = node.attributes
    if node.lowering and "classlabels_strings" in attributes:
        return _numbered_classes(make, node, attributes["classlabels_strings"])
    if node.lowering and "cats_strings" in attributes:
        return _numbered_categories(make, node, attributes["cats_strings"])
    if strings and node.operator in _MOVERS and attributes.get("reduction", "none") == "none":
        return _on_codes(make, node, strings)
    return [node]


def _numbered_classes(make: NodeBuilder, node: Node, labels: list[str]) -> list[Node]:
    attributes = {k: v for k, v in node.attributes.items() if k != "classlabels_strings"}
    if not labels:
        return [replace(node, attributes=attributes)]
    (key,) = {"classlabels_ints", "classlabels_int64s"} & node.schema.attribute_kinds.keys()
    attributes[key], chosen = tuple(range(len(labels))), make.name(node)
    table = make.constant(node, np.array(labels, object))
    return [
        replace(node, attributes=attributes, outputs=(chosen, *node.outputs[1:])),
        make.node(node, "Gather", [table, chosen], node.outputs[:1]),
    ]


def _numbered_categories(make: NodeBuilder, node: Node, categories: list[str]) -> list[Node]:
    attributes = {k: v for k, v in node.attributes.items() if k != "cats_strings"}
    if not categories:
        return [replace(node, attributes=attributes)]
    numbers = attributes["cats_int64s"] = tuple(range(len(categories)))
    table = {"keys_strings": categories, "values_int64s": numbers}
    look_up = make.node(node, "ai.onnx.ml.LabelEncoder", node.inputs, None, table)
    return [look_up, replace(node, attributes=attributes, inputs=look_up.outputs)]


def _on_codes(make: NodeBuilder, node: Node, strings: Collection[str]) -> list[Node]:
    """Encodes the strings, runs a data movement operator on the codes, and decodes them."""
    table, codes = make.name(node), {name: make.name(node) for name in strings}
    moved = [make.name(node) for _ in node.outputs]
    inputs = tuple(codes.get(name, name) for name in node.inputs)
    spelled = zip(moved, node.outputs, strict=True)
    return [
        make.node(node, "preheat.Encode", list(codes), [table, *codes.values()]),
        replace(node, inputs=inputs, outputs=tuple(moved), schema=UNCHECKED),
        *(make.node(node, "Gather", [table, code], [name]) for code, name in spelled),
    ]
