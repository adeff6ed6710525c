"""A model that has been read and checked. Nothing here refers to protobuf or to a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.frontend.onnx.schemas import Schema
from preheat.dtypes import Array
from preheat.plan import Declaration, Interface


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

    @property
    def blocks(self) -> dict[str, Block]:
        return {name: x for name, x in self.attributes.items() if isinstance(x, Block)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and whatever its subgraphs take from around it."""
        captured = (name for block in self.blocks.values() for name in block.captures)
        return tuple(filter(None, dict.fromkeys((*self.inputs, *captured))))

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


@dataclass(frozen=True, eq=False)
class Block:
    """A branch, or a loop's body. No other graph in the model defines the names that it does."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]
    declared: Mapping[str, Declaration]
    """Those inputs and outputs that have a type."""

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The names that it takes from the graphs around it."""
        own = {*self.inputs, *self.initializers, *(x for node in self.nodes for x in node.outputs)}
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(name for name in dict.fromkeys(read) if name not in own)

    def scalar_shape(self, position: int) -> tuple[int, ...]:
        """Some bodies declare their counter and condition as vectors of one element."""
        declared = self.declared.get(self.inputs[position])
        return (1,) if declared and declared.shape else ()


@dataclass(frozen=True, eq=False)
class Model:
    interface: Interface
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]
    """Each after the nodes that it reads, with every function call expanded."""
    outputs: tuple[str, ...]
    """A part cut from a model has outputs that no interface declares."""
