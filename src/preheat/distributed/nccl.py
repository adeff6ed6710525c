"""ctypes bindings for NVIDIA's NCCL. The names and numbers are those of `nccl.h`."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from preheat.dtypes import DType
from preheat.errors import EPFail, RuntimeException
from preheat.plan import CollectiveKind
from preheat.runtime.gpu.driver import Handle
from preheat.runtime.ranks import Message


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclAllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclCommAbort": (c_void_p,),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, c_void_p),
    "ncclCommInitRank": (c_void_p, c_int, UniqueId, c_int),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
    "ncclGetUniqueId": (c_void_p,),
    "ncclReduceScatter": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
}
TYPES = {DType.FLOAT16: 6, DType.FLOAT32: 7, DType.BFLOAT16: 9}
_SUM = 0
_IN_PROGRESS = 7


@cache
def library() -> Any:
    """Loads NCCL, or shares the copy that PyTorch has loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path or "libnccl.so.2")
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise EPFail(
            f"NCCL cannot be loaded ({reason}). On Linux, install preheat with its [distributed] "
            "extra, and with [nccl] unless PyTorch has brought one."
        ) from None
    for name, parameters in SIGNATURES.items():
        getattr(loaded, name).argtypes = parameters
    loaded.ncclGetErrorString.restype = loaded.ncclGetLastError.restype = c_char_p
    return loaded


def unique_id() -> bytes:
    """An `ncclUniqueId`, which one rank makes and all give to `Nccl`."""
    _check(library().ncclGetUniqueId(byref(made := UniqueId())))
    return bytes(made)


class Nccl:
    def __init__(self, unique: bytes, rank: int, ranks: int) -> None:
        """Makes a communicator on the current device. It blocks until every rank has joined."""
        self._nccl, self._comm, self._ranks = library(), c_void_p(), ranks
        shared = UniqueId.from_buffer_copy(unique)
        _check(self._nccl.ncclCommInitRank(byref(self._comm), ranks, shared, rank))

    def enqueue(self, message: Message, stream: Handle) -> None:
        kind, dtype, count, *buffers = message
        where = self._comm, int(stream)
        match kind:
            case CollectiveKind.ALL_REDUCE:
                _check(self._nccl.ncclAllReduce(*buffers, count, TYPES[dtype], _SUM, *where))
            case CollectiveKind.ALL_GATHER:
                _check(self._nccl.ncclAllGather(*buffers, count, TYPES[dtype], *where))
            case CollectiveKind.REDUCE_SCATTER:
                part = count // self._ranks
                _check(self._nccl.ncclReduceScatter(*buffers, part, TYPES[dtype], _SUM, *where))

    def trouble(self) -> str | None:
        """NCCL's asynchronous error, such as a lost connection, if there is one."""
        self._nccl.ncclCommGetAsyncError(self._comm, byref(status := c_int()))
        return None if status.value in (0, _IN_PROGRESS) else _described(status.value)

    def abort(self) -> None:
        """Ends its kernels. Like `close`, it then blocks for as long as a graph holds one."""
        self._release(self._nccl.ncclCommAbort)

    def close(self) -> None:
        self._release(self._nccl.ncclCommDestroy)

    def _release(self, function: Any) -> None:
        comm, self._comm = self._comm, c_void_p()
        function(comm)


def _check(status: int) -> None:
    if status:
        raise RuntimeException(f"{_described(status)}.")


def _described(status: int) -> str:
    meaning = library().ncclGetErrorString(status).decode()
    detail = (library().ncclGetLastError(None) or b"").decode(errors="replace").strip(". \n")
    return f"NCCL reports {meaning}{detail and f': {detail}'}"
