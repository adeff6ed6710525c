"""A generated kernel: its source, the types of its parameters, and its machine code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeAlias

from preheat.dtypes import DType


@dataclass(frozen=True)
class PointerType:
    """The address of a buffer, which is a multiple of 16."""

    element: DType


@dataclass(frozen=True)
class IntegerType:
    bits: int


@dataclass(frozen=True)
class DescriptorType:
    """A tensor descriptor, by which the Tensor Memory Accelerator (TMA) copies tiles of `block`.

    The driver encodes it on the host and passes it by value. Outside the tensor's shape, loads
    give zeros and stores do nothing.
    """

    element: DType
    block: tuple[int, ...]


ParameterType: TypeAlias = PointerType | IntegerType | DescriptorType


class TensorView(NamedTuple):
    """The argument for a `DescriptorType`. Strides are in elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """Generated source. Equal kernels are built once, whichever layers or models use them."""

    name: str
    source: str = field(repr=False)
    parameters: tuple[ParameterType, ...]
    """Pointers and descriptors come before integers."""
    warps: int = 1
    stages: int = 1
    scratch_bytes: int = 0
    """Private memory for each CPU thread."""
    registers: int = 0
    """The register limit of a GPU thread, or 0 for none."""
    takes_first_block: bool = False
    """Whether the driver fills the last parameter with an offset for the block's number.

    HIP launches fewer than 2^32 threads at once, so it takes a larger grid in several pieces.
    """
    cluster: int = 1
    """Thread blocks in a cluster. They run one Triton program, and a launch counts programs."""
    cooperative: bool = False
    """Whether all blocks must be resident at once, as a grid barrier needs."""

    def __hash__(self) -> int:
        # Binding a plan looks up each launch's kernel, and a string caches its hash.
        return hash((self.source, self.warps, self.stages))

    def typed_arguments(self, arguments: Sequence[int]) -> Iterator[int | TensorView]:
        """One value for each parameter.

        Args:
            arguments: An address for each pointer and descriptor; then each descriptor's offset
                in elements, shape and strides; then the integers.
        """
        count = sum(not isinstance(kind, IntegerType) for kind in self.parameters)
        numbers = iter(arguments[count:])
        for kind, address in zip(self.parameters, arguments[:count], strict=False):
            if isinstance(kind, DescriptorType):
                start = address + next(numbers) * kind.element.itemsize
                shape, strides = (tuple(islice(numbers, len(kind.block))) for _ in range(2))
                yield TensorView(start, shape, strides)
            else:
                yield address
        yield from numbers


class TensorMapLayout(NamedTuple):
    """How the compiler laid out a descriptor's tiles in shared memory."""

    box: tuple[int, ...]
    """The shape of one TMA copy, which may be a part of the block."""
    swizzle: int
    """A `CUtensorMapSwizzle`."""


@dataclass(frozen=True)
class Binary:
    """A GPU kernel's machine code, and all that launching it needs."""

    image: bytes = field(repr=False)
    ptx: str = field(repr=False)
    threads: int
    shared_bytes: int
    hidden_pointers: int
    """Null pointers that follow the kernel's own parameters."""
    tensor_maps: tuple[TensorMapLayout, ...] = ()
    """One for each descriptor among the parameters."""
