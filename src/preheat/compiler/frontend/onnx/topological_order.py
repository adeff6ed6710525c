"""Checks that nodes form an acyclic graph in SSA form, and sorts them topologically."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

from preheat.compiler.frontend.onnx.model import Node
from preheat.errors import InvalidGraph


def sort_nodes(
    nodes: Sequence[Node], given: Collection[str], outputs: Sequence[str]
) -> tuple[Node, ...]:
    """A stable topological sort: the model's own order is kept wherever it is valid."""
    producers = _producers(nodes, given)
    for name in outputs:
        if name not in producers and name not in given:
            raise InvalidGraph(f"No node computes the output {name!r}.")
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for position, node in enumerate(nodes):
        for name in node.reads:
            if name not in producers and name not in given:
                raise InvalidGraph(f"Invalid {node}: nothing defines its input {name!r}.")
        sorter.add(position, *(producers[name] for name in node.reads if name in producers))
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = ", ".join(str(nodes[position]) for position in error.args[1][1:])
        raise InvalidGraph(f"The graph has a cycle through {cycle}.") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(position := heapq.heappop(ready))
        ordered.append(nodes[position])
    return tuple(ordered)


def _producers(nodes: Sequence[Node], given: Collection[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise InvalidGraph(f"Invalid {node}: its output {name!r} is already defined.")
            producers[name] = position
    return producers
