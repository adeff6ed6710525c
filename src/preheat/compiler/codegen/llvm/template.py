"""What the CPU's templates share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from preheat import dims
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.template import Choice, Emitted, Template
from preheat.compiler.schedule.group import extent
from preheat.dims import Dim, Shape
from preheat.plan import CpuTarget


@dataclass(frozen=True)
class Tile:
    """What is worked on at once."""

    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"tiles of {self.rows} rows by {self.vectors} vectors"


class Work(NamedTuple):
    tasks: Dim
    cycles: Dim


class LlvmTemplate(Template[CpuTarget, Choice]):
    @abstractmethod
    def write(self, choice: Choice, fused: LlvmFused, /) -> Work:
        """Write the kernel's body."""

    def emit(self, choice: Choice) -> Emitted:
        fused = LlvmFused(self.schedule, self.group, self.target)
        tasks, cycles = self.write(choice, fused)
        frame = fused.frame
        kernel = frame.kernel(self.kind)
        return Emitted(
            kernel, tasks, list(frame.pointers), list(frame.sizes), fused.computed, cycles
        )

    @cached_property
    def offsets(self) -> list[Dim]:
        """Of every load and store, over the group's loops."""
        stores = [(value, self.group.members[value]) for value in self.group.stores]
        return [self.schedule.layout.offset(*access) for access in (*stores, *self.group.reads)]

    def vector_loops(self, loops: Shape) -> Shape:
        """The last of `loops`, and those before it that memory lets it run on into.

        Joining loops saves lanes from idling at the end of each turn.
        """
        chosen = loops[-1:]
        while len(chosen) < len(loops) and dims.content(length(chosen)) % self.target.lanes:
            longer = loops[-len(chosen) - 1 :]
            flat = dims.Index("flat", length(longer))
            digits = dims.unflatten(flat.expr, [extent(loop) for loop in longer])
            binding = {
                atom: d for x, d in zip(longer, digits, strict=True) if (atom := dims.as_atom(x))
            }
            rests = (dims.split_linear(dims.substitute(x, binding), flat)[1] for x in self.offsets)
            if flat in dims.indices(*rests):
                break
            chosen = longer
        return chosen


def length(loops: Shape) -> Dim:
    return dims.product(map(extent, loops))
