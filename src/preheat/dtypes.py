"""Element types."""

from __future__ import annotations

import enum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = bool | int | float


class DType(enum.Enum):
    """An element type. Its value is ONNX's code for it."""

    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    BFLOAT16 = 16

    def __str__(self) -> str:
        return self.name.lower()

    @classmethod
    def of(cls, array: Array) -> DType:
        return cls[array.dtype.name.upper()]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            import ml_dtypes  # noqa: F401 - teaches NumPy the name

        return np.dtype(str(self))

    @property
    def itemsize(self) -> int:
        return 2 if self.is_half else self.numpy.itemsize

    @property
    def is_half(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @property
    def is_float(self) -> bool:
        return "FLOAT" in self.name

    @property
    def is_integer(self) -> bool:
        return "INT" in self.name

    @property
    def arithmetic(self) -> DType:
        """The type that sums and formulas are worked in. Half types are only storage."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def lowest(self) -> Scalar:
        if self.is_integer:
            return int(np.iinfo(self.numpy).min)
        return -np.inf if self.is_float else False

    @property
    def highest(self) -> Scalar:
        if self.is_integer:
            return int(np.iinfo(self.numpy).max)
        return np.inf if self.is_float else True

    @property
    def onnx_name(self) -> str:
        """The spelling in ONNX's schemas and in `NodeArg.type`."""
        name = {DType.FLOAT32: "float", DType.FLOAT64: "double"}.get(self, str(self))
        return f"tensor({name})"

    def holds(self, other: DType) -> bool:
        """Whether a cast from `other` to this type keeps every value."""
        if DType.BFLOAT16 in (self, other):
            return self is other or self in (DType.FLOAT32, DType.FLOAT64)
        if self.is_float and other.is_integer:
            return self.itemsize > other.itemsize
        return bool(np.can_cast(other.numpy, self.numpy))
