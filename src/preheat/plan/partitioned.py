"""A model that no single plan can hold, as plain data: compiled segments between host calls.

No two values of a model share a name, even in subgraphs. So a segment needs only names.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from preheat.dtypes import Array
from preheat.plan.interface import Declaration
from preheat.plan.signature import Signature


@dataclass(frozen=True)
class Segment:
    """The nodes that lead from `inputs` to `outputs`. They have plans of their own."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class _Graph:
    stages: tuple[Stage, ...]

    def all_stages(self) -> Iterator[Stage]:
        """Its own stages, and those of the bodies inside it."""
        for stage in self.stages:
            yield stage
            for body in stage.bodies.values() if isinstance(stage, HostCall) else ():
                yield from body.all_stages()

    def host_calls(self) -> Iterator[HostCall]:
        return (stage for stage in self.all_stages() if isinstance(stage, HostCall))


@dataclass(frozen=True)
class Body(_Graph):
    """A branch, or what a loop repeats."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...]
    """The values that its stages take from the graphs around it."""
    stages: tuple[Stage, ...]
    declared: Mapping[str, Declaration]

    def scalar_shape(self, position: int) -> tuple[int, ...]:
        """Some bodies declare their counter and condition as vectors of one element."""
        declared = self.declared.get(self.inputs[position])
        return (1,) if declared and declared.shape else ()


@dataclass(frozen=True)
class HostCall:
    """A node that runs in Python. An empty name marks an input or output that is left out."""

    operator: str
    """The name with its domain. After a rewrite it may differ from the model's `op_type`."""
    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    bodies: Mapping[str, Body]
    reason: str

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


Stage: TypeAlias = Segment | HostCall


@dataclass(frozen=True)
class PartitionedModel(_Graph):
    signature: Signature
    constants: Mapping[str, Array]
    """The constants that host calls read, or that are outputs."""
    stages: tuple[Stage, ...]
    outputs: tuple[str, ...]
