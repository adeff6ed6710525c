"""The driver interface, on NVIDIA's driver."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from preheat.dtypes import Array
from preheat.errors import EPFail, RuntimeException
from preheat.plan import Binary, GpuTarget, Kernel
from preheat.runtime.cuda.driver import DEFAULT_STREAM, Handle

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_OLDEST_DRIVER = 12030
"""CUDA 12.3 is the first that can capture overlapping launches in a graph."""


class _Function(NamedTuple):
    module: Handle
    entry: Handle
    binary: Binary


def _check(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        meaning = (cu.cuGetErrorString(result[0])[1] or b"unknown error").decode()
        raise RuntimeException(f"The CUDA driver reports {result[0].name}: {meaning}.")
    return result[1] if len(result) > 1 else None


def _start(ordinal: int) -> Handle:
    try:
        _check(cu.cuInit(0))
    except RuntimeException as error:
        raise EPFail(str(error)) from None
    except Exception as error:  # noqa: BLE001 - each release of cuda-bindings has its own
        raise EPFail(f"NVIDIA's driver could not be loaded ({str(error).strip()}).") from None
    if (version := _check(cu.cuDriverGetVersion())) < _OLDEST_DRIVER:
        raise EPFail(
            f"The driver supports CUDA {version // 1000}.{version % 1000 // 10}, and 12.3 or "
            "later is needed. Update the NVIDIA driver."
        )
    if not 0 <= ordinal < (count := _check(cu.cuDeviceGetCount())):
        raise EPFail(f"device_id is {ordinal}, and the number of visible GPUs is {count}.")
    return _check(cu.cuDeviceGet(ordinal))


class NvidiaDriver:
    def __init__(self, ordinal: int) -> None:
        device = _start(ordinal)

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_check(cu.cuDeviceGetAttribute(which, device)))

        self.name: str = _check(cu.cuDeviceGetName(128, device)).partition(b"\0")[0].decode()
        self.target = GpuTarget(
            arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            processors=attribute("MULTIPROCESSOR_COUNT"),
        )
        self.cache_bytes = attribute("L2_CACHE_SIZE")
        try:
            self._context = _check(cu.cuDevicePrimaryCtxRetain(device))
        except RuntimeException as error:
            raise EPFail(f"{self.name} cannot be opened. {error}") from None
        self._default_stream = self.foreign_stream(DEFAULT_STREAM)
        # Waiting for the whole device would spoil a capture on another thread.
        self._capturing = threading.Lock()
        self._early = cu.CUlaunchAttribute()
        self._early.id = (
            cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        self._early.value.programmaticStreamSerializationAllowed = 1

    def activate(self) -> None:
        _check(cu.cuCtxSetCurrent(self._context))

    def allocate(self, size: int) -> int:
        result = cu.cuMemAlloc(size)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise RuntimeException(
                f"{self.name} is out of memory: {size >> 20} MiB are needed, "
                f"and {_check(cu.cuMemGetInfo()) >> 20} MiB are free."
            )
        return int(_check(result))

    def free(self, address: int) -> None:
        _check(cu.cuMemFree(address))

    def knows(self, address: int) -> bool:
        kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return bool(cu.cuPointerGetAttribute(kind, address)[0] == _SUCCESS)

    def allocate_pinned(self, size: int) -> Array:
        address = int(_check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        return np.asarray((ctypes.c_uint8 * size).from_address(address))

    def free_pinned(self, memory: Array) -> None:
        _check(cu.cuMemFreeHost(memory.ctypes.data))

    def copy_in(self, address: int, host: Array, stream: Handle) -> None:
        _check(cu.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, stream))

    def copy_out(self, host: Array, address: int, stream: Handle) -> None:
        _check(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, stream))

    def copy_within(self, destination: int, source: int, size: int, stream: Handle) -> None:
        _check(cu.cuMemcpyDtoDAsync(destination, source, size, stream))

    def fill(self, address: int, byte: int, size: int, stream: Handle) -> None:
        _check(cu.cuMemsetD8Async(address, byte, size, stream))

    def create_stream(self) -> Handle:
        return _check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def destroy_stream(self, stream: Handle) -> None:
        _check(cu.cuStreamDestroy(stream))

    def foreign_stream(self, address: int) -> Handle:
        return cu.CUstream(address)

    def follow_default(self, stream: Handle) -> None:
        event = _check(cu.cuEventCreate(_UNTIMED))
        try:
            _check(cu.cuEventRecord(event, self._default_stream))
            _check(cu.cuStreamWaitEvent(stream, event, 0))
        finally:
            cu.cuEventDestroy(event)

    def synchronize(self, stream: Handle) -> None:
        _check(cu.cuStreamSynchronize(stream))

    def synchronize_all(self) -> None:
        with self._capturing:
            _check(cu.cuCtxSynchronize())

    def load(self, kernel: Kernel, binary: Binary) -> Handle:
        module = _check(cu.cuModuleLoadData(binary.image))
        entry = _check(cu.cuModuleGetFunction(module, kernel.name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(cu.cuFuncSetAttribute(entry, limit, binary.shared_bytes))
        return _Function(module, entry, binary)

    def unload(self, function: Handle) -> None:
        _check(cu.cuModuleUnload(function.module))

    def launch(
        self, function: Handle, blocks: int, arguments: Sequence[int], stream: Handle, early: bool
    ) -> None:
        # Each value gets 8 bytes. A 32-bit parameter reads the low half, which comes first.
        count = len(arguments) + function.binary.hidden_pointers
        values = (ctypes.c_int64 * count)(*arguments)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = function.binary.threads, 1, 1
        config.sharedMemBytes, config.hStream = function.binary.shared_bytes, stream
        if early:
            config.attrs, config.numAttrs = [self._early], 1
        _check(cu.cuLaunchKernelEx(config, function.entry, ctypes.addressof(pointers), 0))

    def capture(self, stream: Handle, enqueue: Callable[[], None]) -> Handle:
        # Relaxed, so that other threads and libraries may go on allocating meanwhile.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._capturing:
            _check(cu.cuStreamBeginCapture(stream, relaxed))
            try:
                enqueue()
            finally:
                ended = cu.cuStreamEndCapture(stream)
        graph = _check(ended)
        try:
            ready = _check(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        cu.cuGraphUpload(ready, stream)  # If this fails, the first replay does it.
        return ready

    def replay(self, graph: Handle, stream: Handle) -> None:
        _check(cu.cuGraphLaunch(graph, stream))

    def time_replay(self, graph: Handle, stream: Handle, lead_in: Callable[[], None]) -> float:
        return self._time(stream, [lead_in, lambda: self.replay(graph, stream)])[0]

    def time_each(self, stream: Handle, enqueuers: Sequence[Callable[[], None]]) -> list[float]:
        return self._time(stream, [lambda: None, *enqueuers])

    def _time(self, stream: Handle, enqueuers: Sequence[Callable[[], None]]) -> list[float]:
        """The seconds of each but the first."""
        with contextlib.ExitStack() as stack:
            events = []
            for _ in enqueuers:
                events.append(_check(cu.cuEventCreate(0)))
                stack.callback(cu.cuEventDestroy, events[-1])
            for enqueue, event in zip(enqueuers, events, strict=True):
                enqueue()
                _check(cu.cuEventRecord(event, stream))
            self.synchronize(stream)
            pairs = itertools.pairwise(events)
            return [float(_check(cu.cuEventElapsedTime(*pair))) / 1e3 for pair in pairs]

    def destroy_graph(self, graph: Handle) -> None:
        _check(cu.cuGraphExecDestroy(graph))
