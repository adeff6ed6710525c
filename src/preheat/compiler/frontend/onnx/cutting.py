"""Cuts a model around a node that the host drives, into parts that compile on their own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from preheat.compiler.frontend.onnx.model import Block, Model, Node
from preheat.compiler.frontend.onnx.operators import find_lowering
from preheat.compiler.frontend.onnx.operators.randomness import RANDOM_OPERATORS
from preheat.compiler.frontend.onnx.schemas import find_schema
from preheat.dtypes import Array, DType
from preheat.plan import Declaration


@dataclass(frozen=True, eq=False)
class Part:
    """Some nodes of a model. The types of their inputs are known only when those arrive."""

    whole: Model
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Any of these may be an input or an initializer, passed straight through."""
    initializers: Mapping[str, Array]
    nodes: tuple[Node, ...]

    def model(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> Model:
        inputs = tuple(Declaration(name, DType.of(x), None) for name, x in feeds.items())
        interface = replace(self.whole.interface, inputs=inputs, optional_inputs=(), outputs=())
        return Model(interface, self.initializers, self.nodes, tuple(outputs))

    def taking_lengths(self, ranks: Mapping[str, int]) -> Part:
        """Read each of these integers off the length of a vector, which `length_of` names."""
        nodes = []
        for name, rank in ranks.items():
            op_type = "Shape" if rank else "Size"
            schema, lowering = find_schema(op_type, 13), find_lowering(op_type, 13)
            assert schema is not None
            assert lowering is not None
            nodes.append(
                Node(op_type, name, (self.length_of(name),), (name,), {}, schema, lowering)
            )
        return replace(self, nodes=(*nodes, *self.nodes))

    @staticmethod
    def length_of(name: str) -> str:
        return f"{name}\0length"


@dataclass(frozen=True)
class Cut:
    before: Part
    node: Node
    blocks: Mapping[str, Part]
    after: Part


def cut(model: Model, node: Node, fed: Collection[str]) -> Cut:
    """Only what `node` depends on runs before it. `fed` names the inputs that calls give."""
    constants = {name: x for name, x in model.initializers.items() if name not in fed}
    model = replace(model, initializers=constants)
    ahead = {name for x in _extract(model, node.reads, fed).nodes for name in x.outputs if name}
    ahead -= _free_of_data(model)
    ready = {*fed, *ahead, *node.outputs}
    blocks = {name: _close(model, block, ready) for name, block in node.blocks.items()}
    after = _extract(model, model.outputs, ready)
    kept = (name for part in (*blocks.values(), after) for name in part.inputs if name in ahead)
    before = _extract(model, dict.fromkeys(filter(None, (*node.inputs, *kept))), fed)
    return Cut(before, node, blocks, after)


def _free_of_data(model: Model) -> set[str]:
    """Constants and sizes. Each part works these out for itself, so that they stay known."""
    found = set(model.initializers)
    for node in model.nodes:
        repeatable = not node.blocks and node.op_type not in RANDOM_OPERATORS
        if node.op_type in ("Shape", "Size") or (repeatable and found.issuperset(node.reads)):
            found.update(node.outputs)
    return found


def _close(model: Model, block: Block, ready: Collection[str]) -> Part:
    initializers = {**model.initializers, **block.initializers}
    joined = replace(model, initializers=initializers, nodes=(*model.nodes, *block.nodes))
    return _extract(joined, block.outputs, {*ready, *block.inputs})


def _extract(model: Model, outputs: Iterable[str], ready: Collection[str]) -> Part:
    """The nodes that it takes to get from `ready` values to `outputs`."""
    outputs = tuple(outputs)
    needed = dict.fromkeys(outputs)
    nodes = []
    for node in reversed(model.nodes):
        if any(name in needed and name not in ready for name in node.outputs):
            nodes.append(node)
            needed |= dict.fromkeys(node.reads)
    inputs = tuple(name for name in needed if name in ready)
    initializers = {name: x for name, x in model.initializers.items() if name in needed}
    return Part(model, inputs, outputs, initializers, tuple(reversed(nodes)))
