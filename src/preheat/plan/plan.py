"""A compiled model, as plain data. The compiler makes it and the runtime runs it."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from preheat import dims
from preheat.dims import Dim, Shape
from preheat.dtypes import Array, DType
from preheat.plan.signature import Signature
from preheat.plan.target import Target

DRAW = "\0draw"
"""The hidden input of random operators: two int64s, some entropy and the number of the call."""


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


@dataclass(frozen=True)
class Exchange(Kernel):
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
    FAULT = enum.auto()
    """A word that a kernel sets when an index from data is out of range."""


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


@dataclass(frozen=True)
class Step:
    """One kernel launch, with a version for each class of sizes."""

    kind: str
    """pointwise, reduction, matmul, convolution, attention or collective."""
    launches: tuple[Launch, ...]
    work: Dim
    limits: tuple[int, ...]
    """`launches[i]` serves up to `limits[i]` of `work`, and the last one serves the rest."""
    nodes: tuple[tuple[str, str], ...]
    """The operator type and name of each ONNX node that this step computes some of."""
    refusals: tuple[str, ...]
    """Why this step did not join an earlier one."""
    tuning_key: str = ""
    """What the tuner knows this step's problem by, if there is anything to tune."""
    tuned: str = ""
    """The stored result of tuning that this step was built with, if any."""

    def launch_for(self, sizes: Mapping[str, int]) -> Launch:
        work = dims.evaluate(self.work, sizes)
        return self.launches[sum(work > limit for limit in self.limits)]


@dataclass(frozen=True)
class Repeat:
    """A run of steps that is launched `count` times, with the number of the turn as a size."""

    counter: str
    count: Dim
    steps: range
    inner: tuple[Repeat, ...]


@dataclass(frozen=True)
class Tensor:
    """An input or output, in row-major order."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Plan:
    target: Target
    signature: Signature
    inputs: tuple[Tensor, ...]
    """The inputs that some kernel reads."""
    outputs: tuple[Tensor, ...]
    weights: Sequence[Array] = field(repr=False)
    slots: tuple[tuple[Dim, ...], ...]
    """For each scratch slot, the bytes of every value that lives in it at some time."""
    faults: tuple[str, ...]
    """The node that each fault word blames."""
    steps: tuple[Step, ...]
    repeats: tuple[Repeat, ...] = ()
    """The outermost loops, in order."""
    in_place: tuple[tuple[int, int], ...] = ()
    """Pairs of an input and an output that may be the very same memory, such as a cache's."""
    weight_keys: tuple[str, ...] = ()
    """Once the weights are packed, a digest of each that is large, by which variants share it."""

    @property
    def kernels(self) -> list[Kernel]:
        """Those that must be built."""
        distinct = dict.fromkeys(launch.kernel for step in self.steps for launch in step.launches)
        return [kernel for kernel in distinct if not isinstance(kernel, Exchange)]

    def calls(self, sizes: Mapping[str, int]) -> Iterator[Call]:
        """What to run, in order, with loops unrolled. Launches with no work are left out."""
        prepared = [_prepare(n, step.launch_for(sizes), sizes) for n, step in enumerate(self.steps)]
        return _unroll(prepared, range(len(prepared)), self.repeats, dict(sizes))

    def slot_bytes(self, sizes: Mapping[str, int]) -> list[int]:
        return [max(dims.evaluate(need, sizes) for need in slot) for slot in self.slots]


class Compiled(NamedTuple):
    """A plan with its machine code: all that a device needs to run it."""

    plan: Plan
    binaries: Mapping[Kernel, Any]
    """A `Binary` for each kernel of a GPU's plan, and an object file for each of a CPU's."""


class _Prepared(NamedTuple):
    """A call that lacks only the sizes that change from turn to turn."""

    call: Call
    pending: dict[int, Dim]

    def complete(self, sizes: Mapping[str, int]) -> Call:
        if not self.pending:
            return self.call
        kernel, blocks, buffers, values, cycles, step = self.call
        values = values.copy()
        for position, size in self.pending.items():
            values[position] = dims.evaluate(size, sizes)
        return Call(kernel, blocks, buffers, values, cycles, step)


def _prepare(step: int, launch: Launch, sizes: Mapping[str, int]) -> _Prepared:
    pending = {
        position: size
        for position, size in enumerate(launch.sizes)
        if any(variable.name not in sizes for variable in dims.variables(size))
    }
    values = [0 if n in pending else dims.evaluate(x, sizes) for n, x in enumerate(launch.sizes)]
    blocks, cycles = dims.evaluate(launch.blocks, sizes), dims.evaluate(launch.cycles, sizes)
    return _Prepared(Call(launch.kernel, blocks, launch.buffers, values, cycles, step), pending)


def _unroll(
    prepared: Sequence[_Prepared], steps: range, repeats: Sequence[Repeat], sizes: dict[str, int]
) -> Iterator[Call]:
    def straight(start: int, stop: int) -> list[Call]:
        return [step.complete(sizes) for step in prepared[start:stop] if step.call.blocks]

    done = steps.start
    for repeat in repeats:
        yield from straight(done, repeat.steps.start)
        for turn in range(dims.evaluate(repeat.count, sizes)):
            sizes[repeat.counter] = turn
            yield from _unroll(prepared, repeat.steps, repeat.inner, sizes)
        done = repeat.steps.stop
    yield from straight(done, steps.stop)
