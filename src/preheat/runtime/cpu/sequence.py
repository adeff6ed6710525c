"""A plan's calls at one set of sizes, in the form that `pool.ll` walks."""

from __future__ import annotations

import array
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from preheat.plan import Call, CollectiveKernel, Kernel, Space
from preheat.runtime.cpu.pool import Pool
from preheat.runtime.ranks import Message

CYCLES_PER_THREAD = 12_000
"""A smaller share takes longer to hand over, with the cache lines it needs, than to compute."""
_MOST_SHARED_TASKS = 2**32 - 1
LEG_CYCLES = 500_000_000
"""Python regains control about this often, which is when it acts on Ctrl-C."""

_WORD = 8
_ARRAY_DATA_OFFSET = object.__basicsize__
"""NumPy's ABI puts an array's data pointer first. Python takes a microsecond to ask for it."""


class Memory(NamedTuple):
    """Where a sequence finds its buffers."""

    fixed: Mapping[Space, list[int]]
    """The addresses that are the same in every run."""
    first_array: Mapping[Space, int]
    """Where the inputs and the outputs start, in the list of arrays that each run brings."""
    thread_scratch: int
    thread_stride: int


class Sequence:
    """To run it, pass `address`, the arrays and each of `legs` in turn to the pool."""

    def __init__(
        self,
        calls: Iterable[Call],
        functions: Mapping[Kernel, int],
        memory: Memory,
        pool: Pool,
        leg_cycles: int,
    ) -> None:
        words: list[int] = []
        patches: list[tuple[int, int]] = []
        legs, elapsed = [0], 0
        messages: dict[int, Message] = {}
        self.needs_workers = False
        for call in calls:
            is_exchange = isinstance(call.kernel, CollectiveKernel)
            if is_exchange or (words and elapsed >= leg_cycles):
                words.append(0)
                legs.append(len(words))
                elapsed = 0
            if is_exchange:
                addresses = [memory.fixed[x.space][x.number] for x in call.buffers]
                messages[legs[-1]] = Message.of(call, addresses)
                continue
            threads = _threads_for(call, pool.threads)
            self.needs_workers |= threads > 1
            elapsed += call.cycles // threads
            count = len(call.buffers) + len(call.sizes)
            words += functions[call.kernel], call.blocks, threads, count
            for buffer in call.buffers:
                if fixed := memory.fixed.get(buffer.space):
                    words.append(fixed[buffer.number])
                else:
                    patches.append((len(words), memory.first_array[buffer.space] + buffer.number))
                    words.append(0)
            words += call.sizes

        self._steps = array.array("q", [*words, 0])
        start, _ = self._steps.buffer_info()
        self.legs = [start + _WORD * word for word in legs]
        self.messages = {start + _WORD * word: message for word, message in messages.items()}
        """The collectives, each by the leg that must wait for it."""
        self._header = array.array("q", [pool.address, memory.thread_scratch, memory.thread_stride])
        self._header.extend((_ARRAY_DATA_OFFSET, len(patches)))
        for word, which in patches:
            self._header.extend((start + _WORD * word, which))
        self.address, _ = self._header.buffer_info()


def _threads_for(call: Call, available: int) -> int:
    if call.cycles < 2 * CYCLES_PER_THREAD or call.blocks > _MOST_SHARED_TASKS:
        return 1
    return min(available, call.blocks, call.cycles // CYCLES_PER_THREAD)
