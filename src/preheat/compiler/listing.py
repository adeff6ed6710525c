"""A compilation's stages as text, for `preheat explain --ir`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from preheat.compiler import ir
from preheat.compiler.codegen.assemble import Draft
from preheat.compiler.codegen.template import Template
from preheat.compiler.ir import Graph, Value
from preheat.compiler.ir.printing import format_value, name_values


class Listing:
    """The graph after each stage that changed it, and then the fusion groups."""

    def __init__(self) -> None:
        self.sections: list[tuple[str, list[str]]] = []
        """Each is a title and its lines."""

    def add_graph(self, stage: str, graph: Graph) -> None:
        lines = str(graph).split("\n")
        if not self.sections or lines != self.sections[-1][1]:
            self.sections.append((f"IR after {stage}", lines))

    def add_groups(self, draft: Draft) -> None:
        """Groups are numbered as the plan's steps are, and values as in the last graph."""
        self.add_graph("scheduling", draft.schedule.graph)
        names = name_values(draft.schedule.graph.values)
        for number, template in enumerate(draft.templates, 1):
            title = f"Fusion group {number}: {template.kind}"
            self.sections.append((title, list(_group_lines(template, names))))


def _group_lines(template: Template[Any, Any], names: Mapping[Value, str]) -> Iterator[str]:
    group, layout = template.group, template.schedule.layout

    def buffer(value: Value) -> str:
        order = list(layout.order(value))
        return names[value] + ("" if order == sorted(order) else f" (axis order {order})")

    loaded = dict.fromkeys(read.value for read in group.reads if read.value not in group.members)
    if loaded:
        yield f"load {', '.join(map(buffer, loaded))}"
    for value in ir.walk(group.members, lambda x: () if x in loaded else x.inputs):
        if value not in loaded:
            yield format_value(value, names)
    yield f"store {', '.join(map(buffer, group.stores))}"
