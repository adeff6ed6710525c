"""`Communicator`: all-reduce, all-gather and reduce-scatter among MPI ranks."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from preheat.api import dlpack
from preheat.api.values import OrtValue, described
from preheat.distributed.host import HostTransport
from preheat.distributed.process_group import DEFAULT_TIMEOUT, ProcessGroup
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind
from preheat.runtime import buffers, transfers
from preheat.runtime.buffers import Buffer, DeviceArray, address_of, ordinal_of
from preheat.runtime.gpu.driver import DEFAULT_STREAM
from preheat.runtime.ranks import Message


class Communicator:
    """Collectives among the processes that `mpiexec` started, on any DLPack tensor.

    Every rank makes the same calls in the same order, from one thread at a time. Each call gives
    `out` if there is one, and otherwise a new NumPy array, or on a GPU a new `OrtValue`.

    A call waits for its result, unless it is given the address of a CUDA `stream` to put its work
    on. It then needs `out`, and can be captured in a graph.
    """

    def __init__(self, comm: Any = None, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """`comm` is an mpi4py communicator, to use only its ranks. `timeout` is in seconds."""
        self._group = ProcessGroup(comm, timeout)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def local_rank(self) -> int:
        """This rank's number among those on its machine, which is the usual choice of GPU."""
        return self._group.world.local_rank

    def all_reduce(self, tensor: Any, out: Any = None, *, stream: int | None = None) -> Any:
        """The sum of the ranks' tensors. `out` may be `tensor`."""
        return self._run(CollectiveKind.ALL_REDUCE, tensor, out, stream)

    def all_gather(self, tensor: Any, out: Any = None, *, stream: int | None = None) -> Any:
        """The ranks' tensors, joined along the first axis."""
        return self._run(CollectiveKind.ALL_GATHER, tensor, out, stream)

    def reduce_scatter(self, tensor: Any, out: Any = None, *, stream: int | None = None) -> Any:
        """This rank's part of the sum, which is cut evenly along the first axis."""
        return self._run(CollectiveKind.REDUCE_SCATTER, tensor, out, stream)

    def synchronize(self, stream: int = 0) -> None:
        """Waits for a stream with collectives on it, and raises if one failed or is overdue."""
        self._group.wait(stream)

    def barrier(self) -> None:
        self._group.agree("barrier")

    def close(self) -> None:
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._group.close(error)

    def _run(self, kind: CollectiveKind, tensor: Any, out: Any, stream: int | None) -> Any:
        group = self._group
        with group.world.together():
            source = _source(tensor, stream or 0)
            ordinal, layout = ordinal_of(source), (self._shape(kind, source), source.dtype)
            if stream is not None and (ordinal is None or out is None):
                raise InvalidArgument("A call with a stream needs a tensor on a GPU, and out.")
            if ordinal is not None:
                group.check_gpu(ordinal)
            result = (
                transfers.empty(layout, ordinal) if out is None else dlpack.adopt(out, stream or 0)
            )
            _check_result(result, layout, source, may_be_source=kind is CollectiveKind.ALL_REDUCE)
        place = "the CPU" if ordinal is None else "a GPU"
        group.agree(f"{kind.name.lower()} of {described(source)} on {place}")
        dtype = DType[source.dtype.name.upper()]
        message = Message(kind, dtype, source.size, address_of(source), address_of(result))
        if ordinal is None:
            HostTransport(group.world).run(message)
            return result if out is None else out
        gpu = group.gpu(ordinal)
        gpu.check_kernels()
        gpu.driver.activate()
        queue = gpu.driver.foreign_stream(stream or DEFAULT_STREAM)
        gpu.driver.enqueue(gpu.commands(message), queue)
        if stream is None:
            gpu.wait(queue)
        return OrtValue(result) if out is None else out

    def _shape(self, kind: CollectiveKind, source: Buffer) -> tuple[int, ...]:
        if kind is CollectiveKind.ALL_REDUCE:
            return source.shape
        rows, *rest = source.shape or (1,)
        if kind is CollectiveKind.REDUCE_SCATTER and rows % self.size:
            raise InvalidArgument(
                f"reduce_scatter cuts the first axis into {self.size} equal parts, one for each "
                f"rank, but the shape is {source.shape}. Pad that axis."
            )
        return kind.result_count(rows, self.size), *rest


def _source(tensor: Any, stream: int) -> Buffer:
    source = dlpack.adopt(np.asarray(tensor) if isinstance(tensor, np.generic) else tensor, stream)
    if source.dtype.name not in map(str, COLLECTIVE_TYPES):
        raise InvalidArgument(
            f"The tensor is {source.dtype}, and must be float32, float16 or bfloat16."
        )
    if isinstance(source, DeviceArray):
        return source
    return np.asarray(source, source.dtype.newbyteorder("="), order="C")


def _check_result(
    result: Buffer, layout: buffers.Layout, source: Buffer, may_be_source: bool
) -> None:
    shape, dtype = layout
    if (result.shape, result.dtype) != layout:
        raise InvalidArgument(f"out is {described(result)}, and must be {dtype} of shape {shape}.")
    if ordinal_of(result) != ordinal_of(source):
        raise InvalidArgument("out must be on the same device as the tensor.")
    if isinstance(result, np.ndarray) and not (
        result.flags.c_contiguous and result.flags.writeable
    ):
        raise InvalidArgument("out must be contiguous and writable.")
    read, written = (range(address_of(x), address_of(x) + x.nbytes) for x in (source, result))
    if buffers.overlapping([read], [written], [(0, 0)] if may_be_source else []):
        raise InvalidArgument(
            "out must not overlap the tensor, unless it is that of an all_reduce."
        )
