"""The table of lowerings for ATen operators.

A lowering takes its operator's own arguments, with a `Value` for each tensor. If its first
parameter is `out`, that is the type of the result, which PyTorch has already worked out. What it
returns is cast to that type.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from preheat.compiler.frontend.aten.graph import Operation, TensorType
from preheat.compiler.ir import Value

Results: TypeAlias = Value | Sequence[Value | None]
_Function = TypeVar("_Function", bound=Callable[..., Results])


class Unsupported(Exception):
    """This use of an operator has no lowering, and stays with PyTorch."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


@dataclass(frozen=True)
class AtenLowering:
    function: Callable[..., Results]
    is_view: bool
    """Whether its result is a view of its first argument in PyTorch."""
    races: bool
    """Whether it adds with atomics on a GPU, so that its last bits are not deterministic."""

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(
        self, out: TensorType | None, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Results:
        if next(iter(self._signature.parameters)) == "out":
            arguments = (out, *arguments)
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError:  # The lowering has no such parameter.
            raise Unsupported from None
        return self.function(*arguments, **keywords)


LOWERINGS: dict[str, AtenLowering] = {}


def lowers(
    *operators: str, is_view: bool = False, races: bool = False
) -> Callable[[_Function], _Function]:
    """Register a lowering. `add.Tensor` means `aten.add.Tensor`, and `mm`, `aten.mm.default`."""

    def register(function: _Function) -> _Function:
        for operator in operators:
            parts = operator.split(".")
            name = {1: f"aten.{operator}.default", 2: f"aten.{operator}"}.get(len(parts), operator)
            LOWERINGS[name] = AtenLowering(function, is_view, races)
        return function

    return register


def is_view(operation: Operation) -> bool:
    return operation.operator in LOWERINGS and LOWERINGS[operation.operator].is_view
