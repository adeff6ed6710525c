"""The GPU memory that this process uses, as NVML reports it."""

from __future__ import annotations

import contextlib
import os


class DeviceMemory:
    """Make it before the process starts CUDA, so that the context is counted too.

    In some containers NVML does not list processes by their own ids. The rise in the whole card's
    memory then stands in, which is right only if nothing else uses the card.
    """

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml, self._card = pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)
        self._idle_bytes = self._card_bytes()

    @property
    def is_listed(self) -> bool:
        return bool(self._own_bytes())

    def used_bytes(self) -> int:
        return self._own_bytes() or self._card_bytes() - self._idle_bytes

    def _card_bytes(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._card).used)

    def _own_bytes(self) -> int:
        with contextlib.suppress(self._nvml.NVMLError):
            listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._card)
            return sum(x.usedGpuMemory or 0 for x in listed if x.pid == os.getpid())
        return 0
