"""The kernels of a plan, and how each is launched."""

from __future__ import annotations

import enum
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from preheat import dims
from preheat.dims import Dim
from preheat.dtypes import DType


@dataclass(frozen=True)
class Kernel:
    """Generated source. Equal kernels are built once, whichever layers or models use them."""

    name: str
    source: str = field(repr=False)
    parameters: tuple[str, ...]
    """The type of each parameter: pointers such as `*fp16`, then sizes (`i32` or `i64`)."""
    warps: int = 1
    stages: int = 1
    scratch_bytes: int = 0
    """Memory of its own that each CPU thread needs."""
    registers: int = 0
    """Unless it is 0, the most that a GPU thread may use."""
    takes_first_block: bool = False
    """Whether the driver fills its last parameter with an offset for the block's number.

    HIP launches fewer than 2^32 threads at once, so it takes a larger grid in several pieces.
    """


@dataclass(frozen=True)
class CollectiveKernel(Kernel):
    """A collective, which only a routine can run. It has no source, and its name is its kind.

    A launch has a block for each element that is sent, and two buffers: from, and to.
    """

    dtype: DType = DType.FLOAT32


@dataclass(frozen=True)
class Binary:
    """A kernel's machine code, and all that launching it needs."""

    image: bytes = field(repr=False)
    ptx: str = field(repr=False)
    threads: int
    shared_bytes: int
    hidden_pointers: int
    """Null pointers that follow the kernel's own parameters."""


class Space(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    WEIGHT = enum.auto()
    SCRATCH = enum.auto()
    ERROR_FLAG = enum.auto()
    """A word that a kernel sets when an index is out of range, or an integer divisor is 0."""


@dataclass(frozen=True)
class Buffer:
    """An entry of `Plan.inputs`, `outputs`, `weights`, `slots` or `faults`."""

    space: Space
    number: int


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: Dim
    """Independent pieces of work: thread blocks on a GPU, tasks on a CPU."""
    buffers: tuple[Buffer, ...]
    sizes: tuple[Dim, ...]
    summary: str
    """The problem and its tiling, for people."""
    cycles: Dim = 0
    """A rough time on one CPU core, to judge whether waking other threads will pay."""


class Call(NamedTuple):
    """A launch at known sizes."""

    kernel: Kernel
    blocks: int
    buffers: tuple[Buffer, ...]
    sizes: list[int]
    cycles: int
    step: int = 0
    """Its place in `Plan.steps`."""


def size_class(limits: Sequence[int], work: float) -> int:
    """Class `i` serves up to `limits[i]` of work, and one more class serves the rest."""
    return bisect_left(limits, work)


@dataclass(frozen=True)
class Step:
    """One kernel launch, with a version for each class of sizes."""

    kind: str
    """What its template calls it, such as pointwise, matmul or attention."""
    launches: tuple[Launch, ...]
    work: Dim
    limits: tuple[int, ...]
    """Those of `size_class`, which picks among the launches by `work`."""
    nodes: tuple[tuple[str, str], ...]
    """The operator type and name of each ONNX node that this step computes some of."""
    refusals: tuple[str, ...]
    """Why this step did not join an earlier one."""
    tuning_key: str = ""
    """What the tuner knows this step's problem by, if there is anything to tune."""
    tuned: str = ""
    """The stored result of tuning that this step was built with, if any."""

    def launch_for(self, sizes: Mapping[str, int]) -> Launch:
        return self.launches[size_class(self.limits, dims.evaluate(self.work, sizes))]


@dataclass(frozen=True)
class Repeat:
    """A run of steps that is launched `count` times, with the number of the turn as a size."""

    counter: str
    count: Dim
    steps: range
    inner: tuple[Repeat, ...]
