"""The table of host operators. Inputs are passed by position, and attributes by keyword.

Several outputs come as a tuple. An operator raises `OperandError` if its operands or attributes do
not suit it, and its caller adds the node's name. Any other exception is a bug in preheat.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from preheat.dtypes import Array

Function: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)


class OperandError(ValueError):
    """Bad operands or attributes. The message is a clause, to follow the node's name."""


@dataclass(frozen=True)
class Operator:
    function: Function
    is_factory: bool
    """Whether `function` takes only the attributes, and returns what takes the inputs."""
    shares: bool
    """Whether a result may share memory with an operand."""
    fixed_axes: Sequence[int] | None
    """The axes of its result whose lengths never change. With `None`, those of its operand."""
    gives_several: bool = False
    library_checks: bool = False
    """Whether it leaves the checking of shapes and values to a library, such as NumPy."""

    def blames_operands(self, error: Exception) -> bool:
        """Whether the operands are to blame for `error`."""
        if isinstance(
            error, OperandError | UnicodeEncodeError
        ):  # A string may hold a lone surrogate.
            return True
        return self.library_checks and isinstance(error, ValueError | IndexError | OverflowError)

    @functools.cached_property
    def attributes(self) -> set[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return {x.name for x in parameters if x.kind is x.KEYWORD_ONLY}

    def bind(self, attributes: Mapping[str, Any]) -> Function:
        if self.is_factory:
            bound: Function = self.function(**attributes)
            return bound
        return functools.partial(self.function, **attributes) if attributes else self.function


OPERATORS: dict[str, Operator] = {}


def defines(
    name: str,
    *,
    factory: bool = False,
    shares: bool = False,
    fixed_axes: Sequence[int] | None = (),
    several: bool = False,
    library_checks: bool = False,
) -> Callable[[_Function], _Function]:
    """Registers a host operator. The keywords set the fields of `Operator`."""

    def register(function: _Function) -> _Function:
        OPERATORS[name] = Operator(function, factory, shares, fixed_axes, several, library_checks)
        return function

    return register


def require(holds: object, error: str) -> None:
    if not holds:
        raise OperandError(error)


def scalar(x: Array, name: str) -> Any:
    if x.size != 1:
        raise OperandError(f"{name} has {x.size} elements, but must have 1")
    return x.item()


def vector(x: Array, name: str) -> list[Any]:
    if x.ndim != 1:
        raise OperandError(f"{name} has {x.ndim} axes, but must have 1")
    return list(x.tolist())


def each(function: Function, x: Array, dtype: Any = object) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def padded(rows: Sequence[list[str]], shape: Sequence[int], filler: str) -> Array:
    """A list of strings for each element of `shape`, along a new last axis."""
    width = max(map(len, rows), default=0)
    cells = [row + [filler] * (width - len(row)) for row in rows]
    return np.array(cells, object).reshape(*shape, width)
