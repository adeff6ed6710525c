"""Makes the nodes and constants that a rewrite of a model needs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from preheat.compiler.frontend.onnx.model import Node
from preheat.compiler.frontend.onnx.operators import find_lowering
from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.frontend.onnx.schemas import Operand, Schema
from preheat.dtypes import Array, DType

_MANY = range(2**31)
UNCHECKED = Schema((Operand("input", True, None, frozenset(DType)),), _MANY, _MANY, {}, frozenset())
"""A schema that accepts anything, for operators that ONNX does not define."""
_OPSET = 18


class NodeBuilder:
    def __init__(self) -> None:
        self.added: dict[str, Array] = {}
        """The constants that it has made."""
        self.literals: dict[str, Array] = {}
        """Every value known at compile time: Constant nodes, and initializers that cannot be fed.
        """
        self._numbers = itertools.count()

    def name(self, origin: Node) -> str:
        return f"{origin.name}\0made{next(self._numbers)}"

    def constant(self, origin: Node, data: Array, name: str = "") -> str:
        name = name or self.name(origin)
        self.added[name] = self.literals[name] = data
        return name

    def integer(self, name: str) -> int | None:
        data = self.literals.get(name)
        return (
            data.item() if data is not None and data.size == 1 and data.dtype.kind == "i" else None
        )

    def node(
        self,
        origin: Node,
        operator: str | Lowering,
        inputs: Sequence[str],
        outputs: Sequence[str] | None = None,
        attributes: Mapping[str, object] | None = None,
    ) -> Node:
        """A new node. It keeps the name and type of `origin`, so that messages show the user's."""
        return replace(
            origin,
            operator=operator if isinstance(operator, str) else "",
            lowering=find_lowering(operator, _OPSET) if isinstance(operator, str) else operator,
            schema=UNCHECKED,
            inputs=tuple(inputs),
            outputs=tuple(outputs or [self.name(origin)]),
            attributes=attributes or {},
        )


def literal_of(node: Node) -> Array | None:
    """The value of a Constant node."""
    if node.operator != "Constant":
        return None
    if len(node.attributes) != 1:
        raise ValueError("it needs exactly one value")
    ((form, value),) = node.attributes.items()
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, types.get(form.removesuffix("s")))
