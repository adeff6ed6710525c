"""A roofline model. A call's floor is its operations or bytes over the device's peak rate."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from benchmarks.harness.processes import TIMEOUT, Failure, isolated
from benchmarks.harness.tables import show

_BURSTS, _CALLS = 8, 5


@dataclass(frozen=True)
class Demand:
    """The work that one call needs, on any device."""

    operations: Mapping[str, int]
    """FLOPs in matmuls, by the type of their operands. A multiply and an add are two."""
    memory_bytes: int
    """Each weight and input read once, and each output written once."""
    bus_bytes: int
    """Copied between host and device, in the busier direction."""


@dataclass(frozen=True)
class Ceilings:
    """A device's measured peak rates, per second."""

    operations: Mapping[str, float]
    memory_bytes: float
    bus_bytes: float

    def show(self) -> None:
        """As a GPU's rates."""
        half, single = (f"{self.operations[name] / 1e12:.0f}" for name in ("float16", "float32"))
        rates = [half, single, f"{self.memory_bytes / 1e12:.2f}", f"{self.bus_bytes / 1e9:.0f}"]
        show(["float16, TFLOP/s", "TF32, TFLOP/s", "Memory, TB/s", "Bus, GB/s"], [rates])


@dataclass(frozen=True)
class Floor:
    demand: Demand
    ms: float
    bound: str
    """The limiting resource: compute, memory or bus. The other two could overlap with it."""

    @classmethod
    def of(cls, demand: Demand, ceilings: Ceilings) -> Floor:
        seconds = {
            "compute": sum(n / ceilings.operations[kind] for kind, n in demand.operations.items()),
            "memory": demand.memory_bytes / ceilings.memory_bytes,
            "bus": demand.bus_bytes / ceilings.bus_bytes,
        }
        bound = max(seconds, key=seconds.__getitem__)
        return cls(demand, seconds[bound] * 1e3, bound)


def show_floors(cases: Iterable[tuple[str, Floor, float]]) -> None:
    """Each case comes with its floor and preheat's time in ms."""
    header = ["Case", "GFLOP", "Memory, MB", "Bus, MB", "Bound by", "Floor, ms", "Taken, ms"]
    rows = (
        [
            case,
            f"{sum(floor.demand.operations.values()) / 1e9:.1f}",
            f"{floor.demand.memory_bytes / 1e6:.0f}",
            f"{floor.demand.bus_bytes / 1e6:.1f}",
            floor.bound,
            f"{floor.ms:.3f}",
            f"{taken:.3f}",
            f"{floor.ms / taken:.0%}",
        ]
        for case, floor, taken in cases
    )
    show([*header, "Share"], rows)


def measure_ceilings(device: str) -> Ceilings:
    """Measures and prints the peak rates. PyTorch keeps its memory, so it gets its own process."""
    if isinstance(ceilings := isolated(partial(_measure, device), TIMEOUT), Failure):
        sys.exit(f"The peak rates could not be measured: {ceilings.reason}")
    ceilings.show()
    return ceilings


def _measure(device: str) -> Ceilings:
    import torch

    on_gpu = device == "cuda"
    side, size = (8192, 2**30) if on_gpu else (128, 2**22)
    torch.set_float32_matmul_precision("high")

    def rate(amount: int, work: Callable[[], object]) -> float:
        """The rate in the best of a few bursts, which are too short for thermal throttling."""
        stamps = []
        for _ in range(_BURSTS + 1):
            for _ in range(_CALLS):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            stamps.append(time.perf_counter())
        return amount * _CALLS / min(after - before for before, after in pairwise(stamps))

    def matmul_rate(dtype: str) -> float:
        # Zeros would draw less power, and run faster than real data can.
        a, b, c = torch.randn(3, side, side, dtype=getattr(torch, dtype), device=device)
        return rate(2 * side**3, lambda: torch.mm(a, b.T, out=c))

    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    host = torch.empty(size // 16, dtype=torch.uint8, pin_memory=on_gpu).fill_(1)
    return Ceilings(
        {dtype: matmul_rate(dtype) for dtype in ("float16", "float32")},
        rate(2 * size, lambda: target.copy_(source)),
        rate(len(host), lambda: target[: len(host)].copy_(host, non_blocking=True)),
    )
