"""`OrtValue`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from preheat.api.devices import OrtMemoryInfo, ordinal_for
from preheat.dtypes import Array, DType
from preheat.errors import Misuse
from preheat.runtime import buffers, transfers
from preheat.runtime.buffers import Buffer, DeviceArray, Layout


class OrtValue:
    """A tensor on the host or on a GPU. An output may also be a sequence, a map or nothing."""

    def __init__(self, value: Any) -> None:
        """Use the class methods."""
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the memory of a contiguous array. On a GPU it is a copy."""
        array = _plain(numpy_obj)
        if (ordinal := ordinal_for(device_type, device_id, vendor_id)) is None:
            return cls(array)
        transfers.copy(copy := transfers.empty((array.shape, array.dtype), ordinal), array)
        return cls(copy)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, as another type of the same width."""
        array = _plain(data)
        _, dtype = layout_of(array.shape, onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise Misuse(f"An array of {array.dtype} cannot hold {dtype}: their widths differ.")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Its contents are arbitrary. The type is NumPy's, or ONNX's code."""
        if memory_info is not None:
            device_type, device_id, vendor_id = memory_info.name, memory_info.device_id, -1
        ordinal = ordinal_for(device_type, device_id, vendor_id)
        return cls(transfers.empty(layout_of(shape, element_type), ordinal))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a contiguous tensor, or of a capsule."""
        from preheat.api import dlpack

        buffer = dlpack.adopt(data)
        if isinstance(buffer, DeviceArray):
            return cls(buffer)
        if not (buffer.flags.c_contiguous and buffer.dtype.isnative):
            raise Misuse("Only a contiguous tensor in native byte order can be shared.")
        return cls(_plain(buffer))

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceArray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(x, np.ndarray) for x in self._value)

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        """For example `tensor(float)`."""
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return DType(self.element_type()).onnx_name

    def element_type(self) -> int:
        """ONNX's code for it."""
        return DType.of(np.empty(0, self._tensor.dtype)).value

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def data_ptr(self) -> int:
        return buffers.address_of(self._tensor)

    def device_name(self) -> str:
        return "cuda" if isinstance(self._value, DeviceArray) else "cpu"

    def numpy(self) -> Array:
        """On the CPU it shares the memory. From a GPU it is a copy."""
        return transfers.to_host(self._tensor)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrite it with as many elements of the same type. Its address stays."""
        target, source = self._tensor, data._tensor if isinstance(data, OrtValue) else _plain(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise Misuse(
                f"Cannot update an OrtValue that is {described(target)} from {described(source)}."
            )
        if isinstance(source, DeviceArray):
            transfers.copy(target, dataclasses.replace(source, shape=target.shape))
        else:
            transfers.copy(target, source.reshape(target.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and isinstance(self._value, DeviceArray):
            raise ValueError("An OrtValue on a GPU cannot become an array without a copy.")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """No stream has to wait, since whatever writes an `OrtValue` has finished on return."""
        from preheat.api import dlpack

        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("An OrtValue is only shared where it is. For a copy, use .numpy().")
        return dlpack.export(self._tensor, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        from preheat.api import dlpack

        return dlpack.device_of(self._tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(value := self._value, DeviceArray):  # An address must not travel.
            return OrtValue.ortvalue_from_numpy, (self.numpy(), "cuda", value.ordinal)
        return OrtValue, (value,)

    def __repr__(self) -> str:
        what = described(self._value) if self.is_tensor() else type(self._value).__name__
        return f"<OrtValue: {what} on {self.device_name()}>"

    @property
    def _tensor(self) -> Buffer:
        if not isinstance(self._value, np.ndarray | DeviceArray):
            raise Misuse(f"The OrtValue holds {type(self._value).__name__}, not a tensor.")
        return self._value


def unwrapped(feed: Any) -> Any:
    """The buffer of an `OrtValue` or of another library's tensor. Anything else stays as it is."""
    if isinstance(feed, OrtValue):
        return feed._value
    if isinstance(feed, np.ndarray) or not hasattr(feed, "__dlpack__"):
        return feed
    from preheat.api import dlpack

    return dlpack.adopt(feed)


def layout_of(shape: Sequence[int], element_type: Any) -> Layout:
    lengths = tuple(map(operator.index, shape))
    if any(length < 0 for length in lengths):
        raise Misuse(f"The shape {lengths} has a negative length.")
    return lengths, _element_type(element_type)


def described(buffer: Buffer) -> str:
    return f"{buffer.dtype} of shape {buffer.shape}"


@functools.lru_cache(64, typed=True)
def _element_type(given: Any) -> np.dtype[Any]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        dtype = DType(given) if isinstance(given, int) else DType.of(np.empty(0, given))
        # ONNX Runtime packs narrower elements, and preheat does not.
        if given is not None and not dtype.numpy.hasobject and dtype.bits >= 8:
            return dtype.numpy
    raise Misuse(f"The element type {given!r} must be numeric, with a byte or more to an element.")


def _plain(array: object) -> Array:
    """Contiguous, and in native byte order."""
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"Expected a NumPy array, not {type(array).__name__}.")
    return np.asarray(array, _element_type(array.dtype), order="C")
