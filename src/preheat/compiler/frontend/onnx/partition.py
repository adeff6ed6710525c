"""Cuts a model into segments that compile on their own, and the host calls between them.

Each node runs as early as it can, in rounds: a round's host calls, and then its one segment.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from preheat.compiler.frontend.onnx.lowering import NeedsHost
from preheat.compiler.frontend.onnx.model import Block, Node, ParsedModel, needed_for
from preheat.compiler.frontend.onnx.node_builder import literal_of
from preheat.compiler.frontend.onnx.operators.randomness import RANDOM_OPERATORS
from preheat.dtypes import Array
from preheat.plan import Body, HostCall, PartitionedModel, Segment, Stage

_SIZE_ARITHMETIC = frozenset(
    {"Add", "Concat", "Identity", "Max", "Min", "Mul", "Reshape", "Squeeze", "Sub", "Unsqueeze"}
)
"""Operators that a segment can carry out on sizes, with no kernel."""


def cut(model: ParsedModel, need: NeedsHost) -> PartitionedModel:
    """Partition it at `need`, and at each graph break that can be foreseen, to save later cuts."""
    cutter = _Cutter(model, need)
    stages, _ = cutter.stages(model.nodes, model.outputs)
    return PartitionedModel(need.signature, cutter.constants, stages, model.outputs)


class _Cutter:
    def __init__(self, model: ParsedModel, need: NeedsHost) -> None:
        self._need = need
        fed = need.signature.ranks
        self._literals = {name: x for name, x in model.constants.items() if name not in fed}
        self.constants: dict[str, Array] = {}
        self._free: dict[str, Node] = {}
        """Constants and sizes. Each segment works these out for itself, so that they stay known."""
        self._on_host: dict[Node, str] = {}
        """The nodes that become host calls, each with the reason."""
        self._awaited: set[str] = set()
        """Values that decide sizes, and so must exist before the segment that reads them starts."""

    def stages(
        self, nodes: Sequence[Node], outputs: Sequence[str]
    ) -> tuple[tuple[Stage, ...], list[str]]:
        """The stages of one graph, and the values that they read but do not define."""
        nodes = needed_for(outputs, nodes)
        compiled = self._classify(nodes)
        made: dict[str, int] = defaultdict(int)  # The round that computes each value.
        calls: dict[int, list[HostCall]] = defaultdict(list)
        wanted: dict[int, dict[str, None]] = defaultdict(dict)
        read: dict[str, None] = {}

        def want(name: str) -> int:
            """Make a value available between stages, and give the first round that can read it."""
            if name in self._literals:
                self.constants[name] = self._literals[name]
            elif name in compiled or name in self._free:
                wanted[made[name]][name] = None
                return made[name] + 1
            else:
                read[name] = None
            return made[name]

        for node in nodes:
            if node in self._on_host:
                call = self._call(node)
                captures = (name for body in call.bodies.values() for name in body.captures)
                number = max(map(want, filter(None, (*call.inputs, *captures))), default=0)
                calls[number].append(call)
            else:
                number = max(
                    (made[x] + (x in self._awaited and x in compiled) for x in node.reads),
                    default=0,
                )
            made.update(dict.fromkeys(node.outputs, number))
        for name in outputs:
            want(name)

        stages: list[Stage] = []
        for number in range(max(made.values(), default=0), -1, -1):
            if results := tuple(wanted[number]):
                inputs = self._inputs(results, compiled, made, number)
                for name in inputs:
                    want(name)
                stages.append(Segment(inputs, results))
            stages += reversed(calls[number])
        defined = {name for node in nodes for name in node.outputs}
        return tuple(reversed(stages)), [name for name in read if name not in defined]

    def _classify(self, nodes: Sequence[Node]) -> dict[str, Node]:
        """Sorts out the free nodes and the host calls. Gives the other nodes, by their outputs."""
        compiled: dict[str, Node] = {}
        for node in nodes:
            outputs = dict.fromkeys(filter(None, node.outputs), node)
            if (literal := literal_of(node)) is not None:
                self._literals[node.outputs[0]] = literal
            elif reason := self._why_on_host(node, compiled):
                self._on_host[node] = reason
            elif self._is_free(node):
                self._free |= outputs
            else:
                self._awaited.update(self._sources(node.size_inputs, compiled))
                if node is self._need.node:
                    self._awaited.update(self._need.awaited)
                compiled |= outputs
        return compiled

    def _why_on_host(self, node: Node, compiled: Collection[str]) -> str:
        if node.on_host:
            return node.on_host
        if node is self._need.node:
            return "" if self._need.awaited else self._need.reason
        control_value = {"If": node.inputs, "Loop": node.inputs[:2]}.get(node.operator, ())
        if not self._are_known(filter(None, control_value)):
            return "its course depends on data"
        if node.operator == "Identity" and not (node.inputs[0] in compiled or self._is_free(node)):
            return "it only passes a value on"
        return ""

    def _is_free(self, node: Node) -> bool:
        if not set(node.outputs).isdisjoint(self._need.awaited):
            return False  # It follows from a size that data decided.
        repeatable = not node.blocks and node.operator not in RANDOM_OPERATORS
        return node.operator in ("Shape", "Size") or (repeatable and self._are_known(node.reads))

    def _are_known(self, names: Iterable[str]) -> bool:
        return all(name in self._free or name in self._literals for name in names)

    def _sources(self, sizes: Iterable[str], compiled: Mapping[str, Node]) -> set[str]:
        """The computed values that `sizes` follow from, by arithmetic that needs no kernel."""
        found, pending, seen = set(), list(sizes), set()
        while pending:
            if (name := pending.pop()) in compiled and name not in seen:
                seen.add(name)
                if compiled[name].operator in _SIZE_ARITHMETIC:
                    pending += compiled[name].inputs
                else:
                    found.add(name)
        return found

    def _inputs(
        self,
        outputs: Sequence[str],
        compiled: Mapping[str, Node],
        made: Mapping[str, int],
        number: int,
    ) -> tuple[str, ...]:
        """What the segment of one round takes from earlier stages."""
        inputs, pending, seen = [], list(outputs), set(outputs)
        for name in pending:
            node = (
                compiled[name]
                if name in compiled and made[name] == number
                else self._free.get(name)
            )
            if node is not None:
                pending += (x for x in node.reads if x not in seen)
                seen.update(node.reads)
            elif name not in self._literals:
                inputs.append(name)
        return tuple(inputs)

    def _call(self, node: Node) -> HostCall:
        bodies = {name: self._body(block) for name, block in node.blocks.items()}
        attributes = {name: x for name, x in node.attributes.items() if name not in bodies}
        return HostCall(
            node.operator,
            node.op_type,
            node.name,
            node.inputs,
            node.outputs,
            attributes,
            bodies,
            self._on_host[node],
        )

    def _body(self, block: Block) -> Body:
        stages, read = self.stages(block.nodes, block.outputs)
        captures = tuple(name for name in read if name not in block.inputs)
        return Body(block.inputs, block.outputs, captures, stages, block.declared)
