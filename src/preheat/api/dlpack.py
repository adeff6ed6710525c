"""DLPack, for tensors on any device and of any type.

A capsule needs a native destructor, which NumPy has. So NumPy makes and consumes every capsule,
as plain integers in host memory that it never reads, and the true device and type are swapped in.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int32, c_int64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np

from preheat.dtypes import Array, DType
from preheat.errors import Misuse
from preheat.runtime.buffers import Buffer, DeviceArray, address_of, host_view
from preheat.runtime.transfers import gpu

_CPU, _CUDA, _PINNED, _ROCM, _MANAGED = 1, 2, 3, 10, 13
_DEFAULT_STREAMS = {_CUDA: 1, _ROCM: 0}
_UNSIGNED = 1
_TYPE_CODES = {
    **dict.fromkeys([DType.INT8, DType.INT16, DType.INT32, DType.INT64], 0),
    **dict.fromkeys([DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64], _UNSIGNED),
    **dict.fromkeys([DType.FLOAT16, DType.FLOAT32, DType.FLOAT64], 2),
    DType.BFLOAT16: 4,
    DType.BOOL: 6,
    DType.FLOAT8_E4M3FN: 10,
    DType.FLOAT8_E4M3FNUZ: 11,
    DType.FLOAT8_E5M2: 12,
    DType.FLOAT8_E5M2FNUZ: 13,
    DType.FLOAT8_E8M0FNU: 14,
}
_TYPES = {(code, dtype.bits): dtype for dtype, code in _TYPE_CODES.items()}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def device_of(buffer: Buffer) -> tuple[int, int]:
    return (_gpu_type(), buffer.ordinal) if isinstance(buffer, DeviceArray) else (_CPU, 0)


def _gpu_type() -> int:
    from preheat.runtime import gpu as gpu_runtime

    return _ROCM if gpu_runtime.uses_amd() else _CUDA


def export(buffer: Buffer, max_version: tuple[int, int] | None) -> Any:
    code = next((code for x, code in _TYPE_CODES.items() if str(x) == buffer.dtype.name), None)
    if code is None:
        raise BufferError(f"DLPack cannot carry a tensor of {buffer.dtype}.")
    bits = np.dtype(f"u{buffer.dtype.itemsize}")
    if isinstance(buffer, DeviceArray):
        plain = host_view(buffer.address, (buffer.shape, bits), buffer)
    else:
        plain = buffer.view(bits)
    # NumPy has versioned capsules from 2.1 on, and a consumer must take the older kind too.
    is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = plain.__dlpack__(max_version=max_version) if is_versioned else plain.__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.code, (tensor.device_type, tensor.device_id) = code, device_of(buffer)
    if not buffer.size and isinstance(buffer, DeviceArray):
        tensor.data = None
    return capsule


def adopt(source: Any, reader: int = 0) -> Buffer:
    """The memory of a tensor or a capsule. Only an array on the host may have gaps.

    Args:
        reader: The CUDA stream that will use it, if not the default one.
    """
    if isinstance(source, np.ndarray):
        return source
    capsule = source
    if hasattr(source, "__dlpack__"):
        capsule = _capsule_of(source, reader)
    tensor = _tensor_in(capsule)
    device, ordinal, code = tensor.device_type, tensor.device_id, tensor.code
    if device not in (_CPU, _PINNED, _MANAGED) and device != _gpu_type():
        raise Misuse(f"The tensor is on DLPack's device type {device}, not the CPU or CUDA.")
    if tensor.lanes != 1 or (dtype := _TYPES.get((code, tensor.bits))) is None:
        raise Misuse(f"DLPack's type {code} with {tensor.bits} bits is not supported.")
    tensor.device_type, tensor.code = _CPU, _UNSIGNED
    giver: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    try:
        plain = np.from_dlpack(giver)
    finally:
        tensor.device_type, tensor.code = device, code  # The producer's deleter may read them.
    if device in (_CPU, _PINNED):
        return _on_host(plain, dtype)
    if not plain.flags.c_contiguous:
        raise Misuse("A tensor on a GPU must be contiguous. In PyTorch, call .contiguous().")
    return DeviceArray(ordinal, address_of(plain), plain.shape, dtype.numpy, plain)


def _capsule_of(tensor: Any, reader: int) -> Any:
    device, ordinal = tensor.__dlpack_device__()
    if device not in _DEFAULT_STREAMS or device != _gpu_type():
        return tensor.__dlpack__()
    # PyTorch exports only from the current device. Every call follows the default stream, and
    # the argument makes that follow the tensor's own.
    with gpu(ordinal).driver.visit():
        return tensor.__dlpack__(stream=reader or _DEFAULT_STREAMS[device])


def _on_host(plain: Array, dtype: DType) -> Array:
    if not plain.flags.c_contiguous:
        return plain.view(dtype.numpy)
    # NumPy takes every capsule of the older kind to be read-only.
    return host_view(address_of(plain), (plain.shape, dtype.numpy), plain)


def _tensor_in(capsule: Any) -> _Tensor:
    if type(capsule).__name__ != "PyCapsule":
        raise TypeError(f"Expected a tensor that supports DLPack, not {type(capsule).__name__}.")
    if (name := _name(capsule)) not in _TENSOR_OFFSETS:
        raise Misuse("The capsule holds no DLPack tensor. Each can be used only once.")
    return _Tensor.from_address(_pointer(capsule, name) + _TENSOR_OFFSETS[name])
