"""One rank's custom collective kernels, and the symmetric buffer that they communicate through."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from preheat.distributed import region
from preheat.distributed.algorithms import Algorithm, Choice
from preheat.distributed.kernels import kernel_for
from preheat.distributed.region import VECTOR, Wait
from preheat.dtypes import DType
from preheat.plan import Binary, CollectiveKind, Kernel
from preheat.runtime.gpu.commands import Command, Copy, Fill, KernelLaunch
from preheat.runtime.gpu.driver import Driver, Handle
from preheat.runtime.ranks import Message

_CAUSES = {
    Wait.LATE: "sent nothing in time",
    Wait.PEER_FAILED: "had already failed",
    Wait.OTHER_CALL: "called with another size, type or algorithm",
}


class Peers:
    """Launches the custom kernels. Call `connect` before the first launch, and after a failure."""

    def __init__(self, driver: Driver, rank: int, ranks: int) -> None:
        self._driver, self._rank, self._ranks = driver, rank, ranks
        self.address = driver.allocate(region.size_for(ranks))
        self._report = driver.allocate_pinned(4)
        self._functions: dict[Kernel, Handle] = {}
        self._variants: dict[tuple[Algorithm, int, DType], Kernel] = {}

    def connect(self, addresses: Sequence[int], stream: Handle) -> None:
        """Clears the buffer and records the peers' addresses. All must return before a launch."""
        distances = np.array([(x - self.address) // VECTOR for x in addresses], np.int64)
        self._driver.enqueue([Fill(self.address, 0, region.size_for(self._ranks))], stream)
        self._driver.copy_in(self.address + region.DISTANCES, distances, stream)
        self._driver.synchronize(stream)
        self._report.fill(0)

    def kernel(self, choice: Choice, dtype: DType) -> Kernel:
        if (key := (choice.algorithm, choice.threads, dtype)) not in self._variants:
            self._variants[key] = kernel_for(*key, self._ranks)
        return self._variants[key]

    def has(self, kernel: Kernel) -> bool:
        return kernel in self._functions

    def load(self, kernel: Kernel, binary: Binary) -> None:
        self._functions[kernel] = self._driver.load(kernel, binary)

    def commands(self, choice: Choice, message: Message, seconds: float) -> Iterator[Command]:
        """A launch for each piece that fits the region. None waits for longer than `seconds`."""
        function = self._functions[self.kernel(choice, message.dtype)]
        identity = f"{choice.algorithm} {message.dtype} {message.length}"
        flag = zlib.crc32(identity.encode()) >> 1 or 1
        fixed = [self.address, self._report.ctypes.data, self._rank, flag]
        fixed.append(round(min(1000 * seconds, 2**31 - 1)))

        def launch(source: int, result: int, size: int, stride: int) -> KernelLaunch:
            arguments = [source, result, *fixed, size // VECTOR, stride // VECTOR]
            return KernelLaunch(function, choice.blocks, arguments)

        sources = self._ranks if message.kind is CollectiveKind.REDUCE_SCATTER else 1
        results = self._ranks if message.kind is CollectiveKind.ALL_GATHER else 1
        row, capacity = message.nbytes // sources, self._capacity(choice.algorithm)
        for start in range(0, row, capacity):
            source, result = message.source + start, message.destination + start
            size = min(capacity, row - start)
            if not (source | result | row) % VECTOR:
                yield launch(source, result, size, row)
                continue
            # Whether a rank's buffers are aligned must not change what its peers see.
            padded = size + -size % VECTOR
            staged = self.address + region.STAGED_SOURCE, self.address + region.STAGED_RESULT
            for n in range(sources):
                yield Copy(staged[0] + n * padded, source + n * row, size)
            yield launch(*staged, padded, padded)
            for n in range(results):
                yield Copy(result + n * row, staged[1] + n * padded, size)

    def failure(self) -> str | None:
        """What went wrong in the launches that have finished."""
        if not (state := int(self._report.view(np.int32)[0])):
            return None
        return f"rank {state & 0xFF} {_CAUSES[Wait(state & ~0xFF)]}"

    def close(self) -> None:
        for function in self._functions.values():
            self._driver.unload(function)
        self._driver.free(self.address)
        self._driver.free_pinned(self._report)

    def _capacity(self, algorithm: Algorithm) -> int:
        if algorithm is Algorithm.TWO_SHOT_PLAIN:
            return region.AREA - region.AREA % (VECTOR * self._ranks)
        return region.SLOT_DATA * (self._ranks if algorithm.is_two_shot else 1)
