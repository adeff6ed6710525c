"""A plan that runs one launch at a time, so that each step can be tried on its real operands."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from preheat import dims
from preheat.compiler.codegen.assemble import Buffers
from preheat.dtypes import Array
from preheat.plan import Buffer, Call, Kernel, Plan, Space, TensorSpec
from preheat.runtime.benchmarker import Benchmarker
from preheat.runtime.work import ERROR_FLAG_BYTES


class Replay:
    """Each buffer has an allocation of its own.

    Args:
        buffers: Those that the plan was assembled with. Candidates may add weights to them.
        code_of: Waits for a kernel's machine code, and raises `Fail` if it has none.
    """

    def __init__(
        self,
        bench: Benchmarker,
        plan: Plan,
        buffers: Buffers,
        feeds: Mapping[str, Array],
        sizes: Mapping[str, int],
        code_of: Callable[[Kernel], Any],
    ) -> None:
        self.bench, self.buffers, self.code_of = bench, buffers, code_of
        self.first_iteration: Mapping[str, int] = defaultdict(int, sizes)
        """The sizes, with every loop's counter at 0."""
        self._weights: dict[Buffer, Array] = {}
        self._sizes = {
            Space.INPUT: [_bytes_of(tensor, sizes) for tensor in plan.inputs],
            Space.OUTPUT: [_bytes_of(tensor, sizes) for tensor in plan.outputs],
            Space.SCRATCH: plan.slot_bytes(sizes),
            Space.ERROR_FLAG: [ERROR_FLAG_BYTES] * len(plan.error_sites),
        }
        self._addresses = {
            space: list(map(bench.allocate, needs)) for space, needs in self._sizes.items()
        }
        for tensor, address in zip(plan.inputs, self._addresses[Space.INPUT], strict=True):
            # The seed of random operators is not among the feeds, and any will do.
            if (feed := feeds.get(tensor.name)) is not None and feed.size:
                bench.write(address, _noise(feed) if _is_blank(tensor, feed) else feed)

    def address_of(self, buffer: Buffer) -> int:
        return self._addresses[buffer.space][buffer.number]

    def size_of(self, buffer: Buffer) -> int:
        if buffer.space is Space.WEIGHT:
            return self.weight(buffer).nbytes
        return self._sizes[buffer.space][buffer.number]

    def weight(self, buffer: Buffer) -> Array:
        if buffer not in self._weights:
            self._weights[buffer] = self.buffers.weights[buffer.number]()
        return self._weights[buffer]

    def advance(self, call: Call) -> None:
        """Run the plan's next call. Its weights are on the device only for that long."""
        self.bench.load(call.kernel, self.code_of(call.kernel))
        with self.bench.scope():
            pointers = [self._place(buffer, call) for buffer in call.buffers]
            launch = self.bench.launch(call.kernel, call.blocks, pointers, call.sizes, call.cycles)
            self.bench.device.run([launch])
        self._weights.clear()

    def _place(self, buffer: Buffer, call: Call) -> int:
        if buffer.space is Space.WORKSPACE:
            return self.bench.allocate(call.workspace)  # A new allocation is zero.
        if buffer.space is Space.WEIGHT:
            return self.bench.upload(self.weight(buffer))
        return self.address_of(buffer)


def _bytes_of(tensor: TensorSpec, sizes: Mapping[str, int]) -> int:
    return int(math.prod(dims.evaluate(n, sizes) for n in tensor.shape) * tensor.dtype.itemsize)


def _is_blank(tensor: TensorSpec, feed: Array) -> bool:
    """First calls are often made on zeros, which hide wrong indices and run too fast."""
    return tensor.dtype.is_float and not feed.any()


def _noise(like: Array) -> Array:
    return np.random.default_rng(0).random(like.shape, np.float32).astype(like.dtype)
