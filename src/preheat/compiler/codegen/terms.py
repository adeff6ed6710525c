"""The scalar operations, loads and stores that a back end provides to `Fused`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from functools import reduce
from typing import Generic, TypeVar

from preheat.compiler.codegen.template import ErrorFlag
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType, Scalar

T = TypeVar("T", bound=Hashable)
"""The back end's handle on a value in registers."""


class Terms(ABC, Generic[T]):
    """Formulas are already bound to the kernel's own counters and lanes."""

    def all_of(self, conditions: Iterable[T]) -> T:
        return reduce(lambda a, b: self.operation(Op.AND, DType.BOOL, a, b), conditions)

    @abstractmethod
    def number(self, number: Scalar, dtype: DType) -> T: ...

    @abstractmethod
    def operation(self, op: Op, dtype: DType, *operands: T) -> T:
        """An elementwise operation. `dtype` is that of the operands."""

    @abstractmethod
    def _cast(self, term: T, source: DType, to: DType) -> T: ...

    @abstractmethod
    def _integer(self, formula: Dim) -> T:
        """A formula's value, as an int64 element."""

    @abstractmethod
    def _is_nonnegative(self, formula: Dim) -> T: ...

    @abstractmethod
    def _as_index(self, term: T, extent: Dim) -> Dim:
        """Let formulas refer to a position that came from data."""

    @abstractmethod
    def _load(self, value: Value, offset: Dim, conditions: tuple[T, ...]) -> T:
        """A masked load. It gives zero, and touches nothing, where a condition is false."""

    @abstractmethod
    def _store(self, value: Value, offset: Dim, term: T, conditions: tuple[T, ...]) -> None: ...

    @abstractmethod
    def _report(self, flag: ErrorFlag, conditions: tuple[T, ...]) -> None:
        """Set the error flag if all of `conditions` hold anywhere."""

    @abstractmethod
    def _remember(self, key: Hashable, term: T) -> object: ...

    @abstractmethod
    def _recall(self, key: Hashable) -> T | None:
        """What was remembered, if it is still in scope."""
