"""A model that has been read and checked. Nothing here refers to protobuf or to a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.frontend.onnx.schemas import Schema
from preheat.dtypes import Array
from preheat.plan import Interface


@dataclass(frozen=True, eq=False)
class Node:
    """One operator. An empty name marks an optional input or output that is left out."""

    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, object]
    schema: Schema
    lowering: Lowering

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


@dataclass(frozen=True, eq=False)
class Model:
    interface: Interface
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]
    """Each after the nodes that it reads, with every function call expanded."""
