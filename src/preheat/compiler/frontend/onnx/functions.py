"""Expands calls to a model's own functions, and to operators that ONNX defines by a body."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import AttributeProto, FunctionProto, NodeProto

from preheat.compiler.frontend.onnx.schemas import definition
from preheat.errors import InvalidGraph


def standard_function(op_type: str, opset: int) -> FunctionProto | None:
    """The operator's body, if it has one that does not depend on its operands' types."""
    if (schema := definition(op_type, opset)) is None:
        return None
    versions = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    if not versions:
        return None
    function = FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))  # type: ignore[attr-defined]
    for attribute in schema.attributes.values():
        if attribute.default_value.type != AttributeProto.UNDEFINED:
            function.attribute_proto.append(attribute.default_value)
    return function


def expand(call: NodeProto, function: FunctionProto, name: str, scope: str) -> Iterator[NodeProto]:
    """The nodes that stand for `call`. `scope` sets their values apart from all others."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InvalidGraph("it has more inputs or outputs than the function that it calls")
    arguments = {attribute.name: attribute for attribute in function.attribute_proto}
    for attribute in call.attribute:
        if attribute.name not in arguments and attribute.name not in function.attribute:
            raise InvalidGraph(f"the function that it calls has no attribute {attribute.name!r}")
        arguments[attribute.name] = attribute
    renamed = dict.fromkeys(["", *function.input], "")
    renamed.update(zip(function.input, call.input, strict=False))
    renamed.update(pair for pair in zip(function.output, call.output, strict=False) if pair[1])
    for position, node in enumerate(function.node):
        yield NodeProto(
            name=f"{name}/{node.name or position}",
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            input=[renamed.get(value, scope + value) for value in node.input],
            output=[renamed.get(value, scope + value) for value in node.output],
            attribute=_bind_attributes(node, arguments),
        )


def _bind_attributes(
    node: NodeProto, arguments: Mapping[str, AttributeProto]
) -> Iterator[AttributeProto]:
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            yield attribute
        elif attribute.ref_attr_name in arguments:
            bound = AttributeProto()
            bound.CopyFrom(arguments[attribute.ref_attr_name])
            bound.name = attribute.name
            yield bound
