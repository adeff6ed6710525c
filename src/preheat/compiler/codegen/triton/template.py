"""What every kind of kernel provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from preheat import dims
from preheat.compiler.codegen.triton.fused import Fused
from preheat.compiler.schedule.group import Group
from preheat.compiler.schedule.schedule import Schedule
from preheat.dims import Dim
from preheat.plan import Target


@dataclass(frozen=True)
class Tile:
    """The work of one block."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    """How many turns of the main loop have their loads in flight."""

    def __str__(self) -> str:
        shape = [self.rows, self.columns, *([self.depth] if self.depth > 1 else [])]
        stages = f", {self.stages} stages" if self.stages > 1 else ""
        return f"tiles of {'x'.join(map(str, shape))}, {self.warps} warps{stages}"


Choice = TypeVar("Choice")


@dataclass(frozen=True)
class SizeClasses(Generic[Choice]):
    """`choices[i]` serves up to `limits[i]` of `work`, and the last one serves the rest."""

    choices: tuple[Choice, ...]
    work: Dim = 0
    limits: tuple[int, ...] = ()


class Template(ABC):
    """A way to run a group. It does not time, build, allocate or launch."""

    def __init__(self, schedule: Schedule, group: Group, target: Target) -> None:
        self.schedule, self.group, self.target = schedule, group, target

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    @abstractmethod
    def problem(self) -> str:
        """The sizes, for people."""

    @abstractmethod
    def size_classes(self) -> SizeClasses[Tile]:
        """At most three tiles that between them serve every size."""

    @abstractmethod
    def emit(self, tile: Tile, fused: Fused) -> Dim:
        """Write the kernel, and return the number of blocks to launch."""

    @property
    def dot_precision(self) -> str:
        return "tf32" if self.schedule.use_tf32 else "ieee"


def covering_width(extent: Dim, least: int, most: int) -> int:
    """The smallest power of two, within bounds, that is known to cover `extent`."""
    largest = dims.interval(extent)[1]
    return most if largest >= most else max(least, 1 << max(int(largest) - 1, 0).bit_length())


def reachable(work: Dim, ladder: Sequence[tuple[float, Choice]]) -> SizeClasses[Choice]:
    """Of choices that each serve up to some amount of work, those that `work` can need."""
    low, high = dims.interval(work)
    rungs = [rung for rung in ladder if rung[0] >= low]
    rungs = rungs[: 1 + sum(limit < high for limit, _ in rungs)]
    return SizeClasses(tuple(c for _, c in rungs), work, tuple(int(n) for n, _ in rungs[:-1]))
