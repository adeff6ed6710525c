"""The driver interface, on AMD's HIP runtime. The names and numbers are `hip_runtime_api.h`'s."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from preheat.dtypes import Array
from preheat.errors import EPFail, RuntimeException
from preheat.plan import Binary, GpuTarget, Kernel
from preheat.runtime.cuda.driver import (
    DEFAULT_STREAM,
    CaptureLock,
    Function,
    Handle,
    Owner,
    check_ordinal,
    no_device,
    out_of_memory,
    pack_arguments,
)

_LIBRARIES = "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"
_OLDEST_RUNTIME = 60_200_000

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipDeviceSynchronize": (),
    "hipEventCreateWithFlags": (c_void_p, c_uint),
    "hipEventDestroy": (c_void_p,),
    "hipEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipFree": (c_void_p,),
    "hipGetDevice": (c_void_p,),
    "hipGetDeviceCount": (c_void_p,),
    "hipGetDevicePropertiesR0600": (c_void_p, c_int),
    "hipGetErrorName": (c_int,),
    "hipGetLastError": (),
    "hipGraphDestroy": (c_void_p,),
    "hipGraphExecDestroy": (c_void_p,),
    "hipGraphInstantiateWithFlags": (c_void_p, c_void_p, c_ulonglong),
    "hipGraphLaunch": (c_void_p, c_void_p),
    "hipHostFree": (c_void_p,),
    "hipHostMalloc": (c_void_p, c_size_t, c_uint),
    "hipMalloc": (c_void_p, c_size_t),
    "hipMemGetAddressRange": (c_void_p, c_void_p, c_void_p),
    "hipMemGetInfo": (c_void_p, c_void_p),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "hipMemsetAsync": (c_void_p, c_int, c_size_t, c_void_p),
    "hipModuleGetFunction": (c_void_p, c_void_p, c_void_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipModuleLoadData": (c_void_p, c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipRuntimeGetVersion": (c_void_p,),
    "hipSetDevice": (c_int,),
    "hipStreamBeginCapture": (c_void_p, c_int),
    "hipStreamCreateWithFlags": (c_void_p, c_uint),
    "hipStreamDestroy": (c_void_p,),
    "hipStreamEndCapture": (c_void_p, c_void_p),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
}

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3
_NON_BLOCKING, _UNTIMED, _MAPPED, _RELAXED = 1, 2, 2, 2
_PROPERTIES = struct.Struct("=256s 40x Q 84x i 224x i 540x 256s 56x")
"""`hipDeviceProp_t`: name, sharedMemPerBlock, multiProcessorCount, l2CacheSize and gcnArchName."""


def _load_library() -> Any:
    """The plain names come first, so that a copy that PyTorch has loaded is shared."""
    installed = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
    for name in (*_LIBRARIES, *(installed / name for name in _LIBRARIES)):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(name))
    raise EPFail(
        f"AMD's HIP runtime, {_LIBRARIES[0]}, could not be loaded. Install ROCm 6.2 or later, or "
        "say where it is with `export ROCM_PATH=...`."
    )


class HipDriver:
    def __init__(self, ordinal: int) -> None:
        self._hip, self._ordinal, self.owner = _load_library(), ordinal, Owner()
        version, count = c_int(), c_int()
        self._hip.hipRuntimeGetVersion(byref(version))
        self.version = f"ROCm {version.value // 10**7}.{version.value // 10**5 % 100}"
        if version.value < _OLDEST_RUNTIME:
            raise EPFail(f"This is {self.version}, and 6.2 or later is needed. Update ROCm.")
        for name, parameters in SIGNATURES.items():
            getattr(self._hip, name).argtypes = parameters
        self._hip.hipGetErrorName.restype = c_char_p

        if (status := self._hip.hipGetDeviceCount(byref(count))) == _NO_DEVICE:
            raise no_device("HIP_VISIBLE_DEVICES", "rocminfo")
        properties = ctypes.create_string_buffer(_PROPERTIES.size)
        try:
            self._check(status)
            self.device_count = count.value
            check_ordinal(ordinal, self.device_count)
            self._check(self._hip.hipGetDevicePropertiesR0600(properties, ordinal))
        except RuntimeException as error:
            raise EPFail(str(error)) from None
        title, shared_bytes, processors, self.cache_bytes, arch = _PROPERTIES.unpack(properties)
        self.name: str = _text(title)
        # The architecture comes with its modes, as in gfx90a:sramecc+:xnack-.
        self.target = GpuTarget(_text(arch).partition(":")[0], shared_bytes, processors)
        self._capturing = CaptureLock()

    def activate(self) -> None:
        self.owner.check(RuntimeException)
        self._check(self._hip.hipSetDevice(self._ordinal))

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        self.owner.check(RuntimeException)
        self._check(self._hip.hipGetDevice(byref(earlier := c_int())))
        try:
            self.activate()
            yield
        finally:
            self._check(self._hip.hipSetDevice(earlier.value))

    def free_and_total_bytes(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._check(self._hip.hipMemGetInfo(byref(free), byref(total)))
        return free.value, total.value

    def allocate(self, size: int) -> int:
        status = self._hip.hipMalloc(byref(address := c_void_p()), size)
        if status == _OUT_OF_MEMORY:
            self._hip.hipGetLastError()
            raise out_of_memory(self.name, size, self.free_and_total_bytes()[0])
        self._check(status)
        return address.value or 0

    def free(self, address: int) -> None:
        self._check(self._hip.hipFree(address))

    def knows(self, address: int) -> bool:
        if status := self._hip.hipMemGetAddressRange(byref(c_void_p()), byref(c_size_t()), address):
            self._hip.hipGetLastError()
        return not status

    def allocate_pinned(self, size: int) -> Array:
        address = self._create(self._hip.hipHostMalloc, size, _MAPPED)
        return np.asarray((ctypes.c_uint8 * size).from_address(address))

    def free_pinned(self, memory: Array) -> None:
        self._check(self._hip.hipHostFree(memory.ctypes.data))

    def copy_in(self, address: int, host: Array, stream: Handle) -> None:
        source, size = host.ctypes.data, host.nbytes
        self._check(self._hip.hipMemcpyAsync(address, source, size, _TO_DEVICE, stream))

    def copy_out(self, host: Array, address: int, stream: Handle) -> None:
        destination, size = host.ctypes.data, host.nbytes
        self._check(self._hip.hipMemcpyAsync(destination, address, size, _TO_HOST, stream))

    def copy_within(self, destination: int, source: int, size: int, stream: Handle) -> None:
        self._check(self._hip.hipMemcpyAsync(destination, source, size, _WITHIN_DEVICE, stream))

    def fill(self, address: int, byte: int, size: int, stream: Handle) -> None:
        self._check(self._hip.hipMemsetAsync(address, byte, size, stream))

    def create_stream(self) -> Handle:
        return self._create(self._hip.hipStreamCreateWithFlags, _NON_BLOCKING)

    def destroy_stream(self, stream: Handle) -> None:
        self._check(self._hip.hipStreamDestroy(stream))

    def foreign_stream(self, address: int) -> Handle:
        return 0 if address == DEFAULT_STREAM else address

    def follow_default(self, stream: Handle) -> None:
        event = self._create(self._hip.hipEventCreateWithFlags, _UNTIMED)
        try:
            self._check(self._hip.hipEventRecord(event, self.foreign_stream(DEFAULT_STREAM)))
            self._check(self._hip.hipStreamWaitEvent(stream, event, 0))
        finally:
            self._hip.hipEventDestroy(event)

    def synchronize(self, stream: Handle) -> None:
        self._check(self._hip.hipStreamSynchronize(stream))

    def synchronize_all(self) -> None:
        with self._capturing.held():
            self._check(self._hip.hipDeviceSynchronize())

    def load(self, kernel: Kernel, binary: Binary) -> Handle:
        module = self._create(self._hip.hipModuleLoadData, binary.image)
        entry = self._create(self._hip.hipModuleGetFunction, module, kernel.name.encode())
        return Function(module, entry, binary)

    def unload(self, function: Handle) -> None:
        self._check(self._hip.hipModuleUnload(function.module))

    def launch(
        self, function: Handle, blocks: int, arguments: Sequence[int], stream: Handle, early: bool
    ) -> None:
        binary = function.binary
        shape = blocks, 1, 1, binary.threads, 1, 1, binary.shared_bytes
        pointers = pack_arguments(arguments, binary)
        self._check(self._hip.hipModuleLaunchKernel(function.entry, *shape, stream, pointers, None))

    def capture(self, stream: Handle, enqueue: Callable[[], None]) -> Handle:
        with self._capturing.held():
            self._check(self._hip.hipStreamBeginCapture(stream, _RELAXED))
            try:
                enqueue()
            finally:
                status = self._hip.hipStreamEndCapture(stream, byref(graph := c_void_p()))
        self._check(status)
        try:
            return self._create(self._hip.hipGraphInstantiateWithFlags, graph.value, 0)
        finally:
            self._hip.hipGraphDestroy(graph.value)

    def replay(self, graph: Handle, stream: Handle) -> None:
        self._check(self._hip.hipGraphLaunch(graph, stream))

    def time_replay(self, graph: Handle, stream: Handle, lead_in: Callable[[], None]) -> float:
        lead_in()
        return self.time_each(stream, [lambda: self.replay(graph, stream)])[0]

    def time_each(self, stream: Handle, enqueuers: Sequence[Callable[[], None]]) -> list[float]:
        with contextlib.ExitStack() as stack:
            events = []
            for _ in range(len(enqueuers) + 1):
                events.append(self._create(self._hip.hipEventCreateWithFlags, 0))
                stack.callback(self._hip.hipEventDestroy, events[-1])
            for enqueue, event in zip([lambda: None, *enqueuers], events, strict=True):
                enqueue()
                self._check(self._hip.hipEventRecord(event, stream))
            self.synchronize(stream)
            return [self._seconds_between(*pair) for pair in itertools.pairwise(events)]

    def destroy_graph(self, graph: Handle) -> None:
        self._check(self._hip.hipGraphExecDestroy(graph))

    def _seconds_between(self, start: Handle, stop: Handle) -> float:
        self._check(self._hip.hipEventElapsedTime(byref(milliseconds := c_float()), start, stop))
        return milliseconds.value / 1e3

    def _create(self, function: Callable[..., int], *arguments: object) -> int:
        """Calls a function whose first parameter receives a handle."""
        self._check(function(byref(handle := c_void_p()), *arguments))
        return handle.value or 0

    def _check(self, status: int) -> None:
        if status:
            self._hip.hipGetLastError()  # Or PyTorch would take the error for its own.
            name = self._hip.hipGetErrorName(status).decode()
            raise RuntimeException(f"The HIP runtime reports {name}.")


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode()
