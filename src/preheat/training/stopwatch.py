"""Times the stages of a call without making a GPU wait."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch


class Stopwatch:
    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self._gpu is None:
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(event := torch.cuda.Event(enable_timing=True))
            event.record(torch.cuda.current_stream(self._gpu))

    def laps(self) -> list[float]:
        """The seconds from each mark to the next."""
        pairs = itertools.pairwise(self._marks)
        if self._gpu is None:
            return [stop - start for start, stop in pairs]
        self._marks[-1].synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in pairs]
