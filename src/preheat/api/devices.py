"""ONNX Runtime's ways of naming a device and its memory."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass

from preheat.errors import Misuse


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(enum.IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


def ordinal_for(device_type: str, device_id: int, vendor_id: int = -1) -> int | None:
    """The number of a GPU, or `None` for the host."""
    if (kind := str(device_type).lower()) == "cpu":
        return None
    if kind not in ("cuda", "gpu") or vendor_id not in (-1, OrtDeviceVendorId.NVIDIA):
        raise Misuse(f"The device {device_type!r} is not supported. Give 'cpu' or NVIDIA's 'cuda'.")
    # PyTorch's index for the device "cuda" is None.
    return operator.index(device_id or 0)


@dataclass(frozen=True)
class OrtDevice:
    _ordinal: int | None

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(ordinal_for(ort_device_name, device_id, vendor_id))

    def device_id(self) -> int:
        return self._ordinal or 0

    def device_type(self) -> int:
        """0 for the CPU and 1 for a GPU."""
        return int(self._ordinal is not None)

    def device_vendor_id(self) -> int:
        return int(OrtDeviceVendorId.NVIDIA if self.device_type() else OrtDeviceVendorId.NONE)

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    """`Cpu` or `Cuda`."""
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType

    def __post_init__(self) -> None:
        ordinal_for(self.name, self.device_id)

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDeviceMemoryType.DEFAULT

    @property
    def device_vendor_id(self) -> int:
        return OrtDevice.make(self.name, self.device_id).device_vendor_id()


def memory_of(ordinal: int | None) -> OrtMemoryInfo:
    name, kind = "Cpu" if ordinal is None else "Cuda", OrtAllocatorType.ORT_ARENA_ALLOCATOR
    return OrtMemoryInfo(name, kind, ordinal or 0, OrtMemType.DEFAULT)
