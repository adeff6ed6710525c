"""A model that has been read and checked. Nothing here refers to protobuf or to a file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from preheat.compiler.frontend.onnx.registry import Lowering
from preheat.compiler.frontend.onnx.schemas import Schema
from preheat.dtypes import Array
from preheat.plan import Declaration, Interface


@dataclass(frozen=True, eq=False)
class Node:
    """An ONNX node. An empty name marks an optional input or output that is left out."""

    operator: str
    """The operator with its domain. After a rewrite it may differ from the model's `op_type`."""
    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, object]
    schema: Schema
    lowering: Lowering | None
    on_host: str = ""
    """Why it must run on the host (a graph break), or empty if it can be compiled."""

    @property
    def has_host_fallback(self) -> bool:
        """Whether it can fall back to host control flow, if its lowering fails."""
        is_batched = self.operator == "Scan" and self.schema.operand(0).is_optional
        return self.operator in ("If", "Loop", "Range", "Scan", "SequenceMap") and not is_batched

    @property
    def size_inputs(self) -> Sequence[str]:
        """The inputs whose values, and not just shapes, its lowering needs at compile time."""
        if self.operator == "Range" or self.lowering is None:
            return self.inputs
        return [name for n, name in enumerate(self.inputs) if self.lowering.reads_contents(n)]

    @property
    def blocks(self) -> dict[str, Block]:
        return {name: x for name, x in self.attributes.items() if isinstance(x, Block)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and the outer-scope values that its subgraphs capture."""
        captured = (name for block in self.blocks.values() for name in block.captures)
        return tuple(filter(None, dict.fromkeys((*self.inputs, *captured))))

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


@dataclass(frozen=True, eq=False)
class Block:
    """A subgraph: a branch or a loop's body. The names it defines are unique in the model."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]
    declared: Mapping[str, Declaration]
    """The inputs and outputs whose types the model declares."""

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The outer-scope values that it reads."""
        own = {*self.inputs, *self.initializers, *(x for node in self.nodes for x in node.outputs)}
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(name for name in dict.fromkeys(read) if name not in own)

    def scalar_shape(self, position: int) -> tuple[int, ...]:
        """The shape of a scalar input. Some bodies declare their counter and condition as `[1]`."""
        declared = self.declared.get(self.inputs[position])
        return (1,) if declared and declared.shape else ()


@dataclass(frozen=True, eq=False)
class ParsedModel:
    """A checked ONNX graph with its initializers, ready to be lowered for any sizes."""

    interface: Interface
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]
    """In topological order, with every function call inlined."""
    outputs: tuple[str, ...]
    """The values to compute. A segment has some that no interface declares."""

    @cached_property
    def constants(self) -> Mapping[str, Array]:
        """The initializers of all its graphs."""
        blocks = [block for node in self._positions for block in node.blocks.values()]
        inner = {name: x for block in blocks for name, x in block.initializers.items()}
        return {**self.initializers, **inner}

    def part(self, interface: Interface, outputs: Sequence[str]) -> ParsedModel:
        """The nodes, from any of its graphs, that lead from the interface's inputs to `outputs`."""
        given = {x.name for x in interface.inputs}
        pending, seen, nodes = list(outputs), {*outputs, *given}, set()
        for name in pending:
            if name not in given and (node := self._producers.get(name)):
                nodes.add(node)
                pending += (x for x in node.reads if x not in seen)
                seen.update(node.reads)
        constants = {
            x: self.constants[x] for x in pending if x in self.constants and x not in given
        }
        ordered = tuple(sorted(nodes, key=self._positions.__getitem__))
        return ParsedModel(interface, constants, ordered, tuple(outputs))

    @cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(_walk(self.nodes))}

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self._positions for name in node.outputs}


def needed_for(outputs: Iterable[str], nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes that `outputs` depend on: dead code elimination."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.reads)
    return tuple(reversed(kept))


def _walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        for block in node.blocks.values():
            yield from _walk(block.nodes)
        yield node
