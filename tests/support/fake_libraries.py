"""Stand-ins for the makers' own libraries, so that the real drivers run on top of them."""

import ctypes
import struct
from types import SimpleNamespace

from preheat.runtime.cuda import device, hip

ANOTHER_DEVICE = 5
"""The one that the thread was using."""


def forget_devices():
    device._driver.cache_clear()
    device._device.cache_clear()


def install_cuda(monkeypatch, arch=90, version=12080, status="CUDA_SUCCESS", shared_kib=227):
    """One card, with no memory to spare. Gives the list of the calls that are made."""
    from cuda.bindings import driver as cu

    calls, ok = [], cu.CUresult.CUDA_SUCCESS
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": arch // 10,
        "COMPUTE_CAPABILITY_MINOR": arch % 10,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_kib << 10,
        "MULTIPROCESSOR_COUNT": 100,
        "L2_CACHE_SIZE": 1 << 20,
    }

    def attribute(which, _):
        return ok, attributes[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def launch(config, entry, pointers, extra):
        addresses = (ctypes.c_void_p * 4).from_address(pointers)
        values = [ctypes.c_int64.from_address(address).value for address in addresses]
        calls.append(("launch", config.numAttrs, values))
        return (ok,)

    def answer(name, result):
        monkeypatch.setattr(cu, name, lambda *given: calls.append((name, *given)) or result)

    for name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuModuleLoadData"):
        answer(name, (ok, 7))
    for name in ("cuModuleGetFunction", "cuCtxSetCurrent", "cuFuncSetAttribute", "cuModuleUnload"):
        answer(name, (ok, 7))
    answer("cuCtxGetCurrent", (ok, ANOTHER_DEVICE))
    answer("cuInit", (getattr(cu.CUresult, status),))
    answer("cuDriverGetVersion", (ok, version))
    answer("cuDeviceGetCount", (ok, 1))
    answer("cuDeviceGetName", (ok, b"Test card\0  "))
    answer("cuMemAlloc", (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    answer("cuMemGetInfo", (ok, 3 << 20, 16 << 30))
    monkeypatch.setattr(cu, "cuDeviceGetAttribute", attribute)
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(device, "_has_only_amd", lambda: False)
    return calls


def install_hip(monkeypatch, arch=b"gfx942:sramecc+:xnack-", version=70125424, count=1):
    """The same, through C function pointers, so that each argument is converted as it would be."""
    calls = []

    def put(address, layout, *values):
        data = struct.pack(layout, *values)
        ctypes.memmove(address, data, len(data))

    def properties(address, _):
        # The offsets are a C compiler's, for hipDeviceProp_t in ROCm 7.1.
        fields = {0: b"Test card", 296: 64 << 10, 388: 304, 616: 4 << 20, 1160: arch}
        for offset, value in fields.items():
            put(address + offset, "i" if isinstance(value, int) else "256s", value)

    def launch(*given):
        addresses = (ctypes.c_void_p * 4).from_address(given[9])
        calls.append(("arguments", [ctypes.c_int64.from_address(x).value for x in addresses]))

    def handle(address, *_):
        put(address, "Q", (1 << 40) + len(calls))

    effects = {
        "hipRuntimeGetVersion": lambda address: put(address, "i", version),
        "hipGetDeviceCount": lambda address: put(address, "i", count) if count else 100,
        "hipGetDevice": lambda address: put(address, "i", ANOTHER_DEVICE),
        "hipGetDevicePropertiesR0600": properties,
        "hipMalloc": lambda *_: 2,
        "hipMemGetInfo": lambda free, _: put(free, "Q", 3 << 20),
        "hipModuleLaunchKernel": launch,
        "hipEventElapsedTime": lambda address, *_: put(address, "f", 500),
        "hipStreamEndCapture": lambda _, address: handle(address),
        **{name: handle for name in hip.SIGNATURES if name.endswith(("Flags", "Data", "Function"))},
    }

    def function(name):
        def call(*given):
            calls.append((name, *given))
            return effects.get(name, lambda *_: 0)(*given) or 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *hip.SIGNATURES[name])(call)

    library = SimpleNamespace(**{name: function(name) for name in hip.SIGNATURES})
    monkeypatch.setattr(hip, "_load_library", lambda: library)
    monkeypatch.setattr(device, "_has_only_amd", lambda: True)
    return calls
