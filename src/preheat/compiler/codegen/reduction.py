"""The base of row kernels on any device: their loops, split into kept and reduced ones."""

from __future__ import annotations

from functools import cached_property

from preheat import dims
from preheat.compiler.codegen.template import Choice, Device, Template
from preheat.compiler.schedule.group import extent
from preheat.dims import Shape


class RowTemplate(Template[Device, Choice]):
    @property
    def kind(self) -> str:
        return "reduction"

    @property
    def problem(self) -> str:
        rows, length = (dims.product(map(extent, loops)) for loops in (self._kept, self._folded))
        return f"{rows} rows of {length}"

    @cached_property
    def _kept(self) -> Shape:
        return tuple(x for x in self.schedule.layout.loops(self.group) if x not in self._folded)

    @cached_property
    def _folded(self) -> Shape:
        return tuple(x for x in self.schedule.layout.loops(self.group) if x in self.group.reduced)
