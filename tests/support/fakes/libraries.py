"""Stand-ins for the vendors' libraries, so that the real drivers run on top of them."""

import ctypes
import struct
from types import SimpleNamespace

from preheat.runtime.gpu import discovery, hip

ANOTHER_DEVICE = 5
"""The device that the thread was using before preheat was called."""


def forget_devices():
    discovery._driver.cache_clear()
    discovery._gpu.cache_clear()


def _arguments_at(pointers, count=4):
    """The first word of each."""
    addresses = (ctypes.c_void_p * count).from_address(pointers)
    return [ctypes.c_int64.from_address(address).value for address in addresses]


def install_cuda(
    monkeypatch,
    arch=90,
    version=12080,
    status="CUDA_SUCCESS",
    shared_kib=227,
    has_watchdog=False,
    arguments=4,
):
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
        "KERNEL_EXEC_TIMEOUT": has_watchdog,
    }

    def attribute(which, _):
        return ok, attributes[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def launch(config, entry, pointers, extra):
        for each in config.attrs:
            note_attribute(None, int(each.id), each.value.getPtr())
        calls.append(("grid", config.gridDimX))
        calls.append(("launch", config.numAttrs, _arguments_at(pointers, arguments)))
        return (ok,)

    def add_node(_graph, ahead, _count, parameters, *_context):
        if isinstance(parameters, cu.CUDA_MEMCPY3D):
            what = int(parameters.dstDevice), int(parameters.srcDevice), parameters.WidthInBytes
        elif isinstance(parameters, cu.CUDA_MEMSET_NODE_PARAMS):
            size = parameters.width * parameters.height * parameters.elementSize
            what = int(parameters.dst), parameters.value, size
        else:
            what = parameters.gridDimX, _arguments_at(parameters.kernelParams, arguments)
        calls.append(("node", number := 100 + len(calls), list(map(int, ahead)), what))
        return ok, cu.CUgraphNode(number)

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4, ctypes.c_size_t)
    def add_edge(_graph, ahead, node, data, _count):
        ends = (ctypes.c_int64.from_address(x).value for x in (ahead, node))
        edge = cu.CUgraphEdgeData(data)
        calls.append(("edge", *ends, edge.from_port, edge.to_port, edge.type))
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), *[ctypes.c_void_p] * 2)
    def elapsed(milliseconds, _start, _stop):
        milliseconds[0] = 500
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    def note_attribute(_node, which, value):
        name = cu.CUlaunchAttributeID(which).name.removeprefix("CU_LAUNCH_ATTRIBUTE_")
        calls.append(("attribute", name, list((ctypes.c_uint32 * 3).from_address(value))))
        return 0

    longs, ints = ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_int)

    @ctypes.CFUNCTYPE(
        ctypes.c_int,
        longs,
        *[ctypes.c_int] * 2,
        ctypes.c_void_p,
        longs,
        longs,
        ints,
        ints,
        *[ctypes.c_int] * 4,
    )
    def encode_tiled(words, kind, rank, address, shape, strides, box, _steps, _, swizzle, *_rest):
        assert ctypes.addressof(words.contents) % 64 == 0
        element = cu.CUtensorMapDataType(kind).name.removeprefix("CU_TENSOR_MAP_DATA_TYPE_")
        calls.append(("map", element, shape[:rank], strides[: rank - 1], box[:rank], swizzle))
        words[0] = address
        return 0

    def entry_point(name, wanted, _flags):
        assert wanted <= version
        function = {
            b"cuGraphAddDependencies": add_edge,
            b"cuEventElapsedTime": elapsed,
            b"cuGraphKernelNodeSetAttribute": note_attribute,
            b"cuTensorMapEncodeTiled": encode_tiled,
        }[name]
        return ok, ctypes.cast(function, ctypes.c_void_p).value, 0

    def answer(name, result):
        monkeypatch.setattr(cu, name, lambda *given: calls.append((name, *given)) or result)

    for name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuModuleLoadData"):
        answer(name, (ok, 7))
    for name in ("cuModuleGetFunction", "cuCtxSetCurrent", "cuFuncSetAttribute", "cuModuleUnload"):
        answer(name, (ok, 7))
    for name in ("Create", "Instantiate", "Upload", "Destroy"):
        answer(f"cuGraph{name}", (ok, 8))
    for name in ("cuEventCreate", "cuEventRecord", "cuEventDestroy", "cuStreamSynchronize"):
        answer(name, (ok, 9))
    for name in ("cuStreamCreate", "cuStreamBeginCapture", "cuStreamEndCapture", "cuStreamDestroy"):
        answer(name, (ok, 10))
    answer("cuCtxSynchronize", (ok,))
    answer("cuGetErrorString", (ok, b"a failure"))
    answer("cuCtxGetCurrent", (ok, ANOTHER_DEVICE))
    answer("cuInit", (getattr(cu.CUresult, status),))
    answer("cuDriverGetVersion", (ok, version))
    answer("cuDeviceGetCount", (ok, 1))
    answer("cuDeviceGetName", (ok, b"Test card\0  "))
    answer("cuMemAlloc", (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    answer("cuMemGetInfo", (ok, 3 << 20, 16 << 30))
    monkeypatch.setattr(cu, "cuDeviceGetAttribute", attribute)
    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(cu, "cuGraphAddKernelNode", add_node)
    monkeypatch.setattr(cu, "cuGraphAddMemcpyNode", add_node)
    monkeypatch.setattr(cu, "cuGraphAddMemsetNode", add_node)
    monkeypatch.setattr(cu, "cuGetProcAddress", entry_point)
    monkeypatch.setattr(discovery, "_has_only_amd", lambda: False)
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
        calls.append(("arguments", given[1], _arguments_at(given[9])))

    def add_kernel(address, _graph, _ahead, _count, node):
        # The offsets of gridDim and kernelParams in hipKernelNodeParams.
        blocks, pointers = (
            ctypes.c_uint.from_address(node + 32),
            ctypes.c_uint64.from_address(node + 48),
        )
        calls.append(("arguments", blocks.value, _arguments_at(pointers.value)))
        handle(address)

    def add_fill(address, _graph, _ahead, _count, node):
        # The offsets of dst, elementSize, height, value and width in hipMemsetParams.
        fields = (ctypes.c_uint.from_address(node + at).value for at in (0, 8, 16, 32, 40))
        calls.append(("fill", *fields))
        handle(address)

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
        "hipGraphAddKernelNode": add_kernel,
        "hipGraphAddMemcpyNode1D": handle,
        "hipGraphAddMemsetNode": add_fill,
        "hipGraphCreate": handle,
        **{name: handle for name in hip.SIGNATURES if name.endswith(("Flags", "Data", "Function"))},
    }

    def function(name):
        def call(*given):
            calls.append((name, *given))
            return effects.get(name, lambda *_: 0)(*given) or 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *hip.SIGNATURES[name])(call)

    library = SimpleNamespace(**{name: function(name) for name in hip.SIGNATURES})
    monkeypatch.setattr(hip, "_load_library", lambda: library)
    monkeypatch.setattr(discovery, "_has_only_amd", lambda: True)
    return calls
