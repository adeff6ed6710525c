"""The base of the GPU's templates, and their configurations."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import Emitted, Template
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Source, Term
from preheat.compiler.schedule.group import Read
from preheat.dims import Dim
from preheat.dtypes import FLOAT8, DType
from preheat.plan import GpuTarget, Kernel

REGISTERS_PER_SM = 1 << 16
_LONGEST_FLOAT8_SUM = 128
"""How many products Hopper's tensor cores may add up, before their sum is added in float32."""


@dataclass(frozen=True)
class Tile:
    """The work of one thread block. For a matmul, `rows`, `columns` and `depth` are M, N and K."""

    rows: int
    columns: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    """The depth of the software pipeline: how many iterations have their loads in flight."""

    @property
    def slices(self) -> int:
        """How many accumulators each result has, until the main loop ends."""
        return 1

    def __str__(self) -> str:
        shape = [self.rows, self.columns, *([self.depth] if self.depth > 1 else [])]
        stages = f", {self.stages} stages" if self.stages > 1 else ""
        return f"tiles of {'x'.join(map(str, shape))}, {self.warps} warps{stages}"


@dataclass(frozen=True)
class SlicedK(Tile):
    """Sliced-K: each warp takes the whole tile through a slice of K, and their sums are added.

    A small tile that warps shared would leave each with one long chain of dependent `mma`s.
    """

    @property
    def slices(self) -> int:
        return self.warps

    def __str__(self) -> str:
        return f"sliced {super().__str__()}"


@dataclass(frozen=True)
class PersistentTile(Tile):
    """A warp-specialised block's. `warps` counts only those of its first partition."""

    def __str__(self) -> str:
        return f"warp-specialised {super().__str__()}"


@dataclass(frozen=True)
class StreamK(PersistentTile):
    """Stream-K: blocks share the last tiles evenly along K, in place of a thin last wave."""

    def __str__(self) -> str:
        return f"stream-K, {super().__str__()}"


class TritonTemplate(Template[GpuTarget, Tile]):
    source_type: ClassVar[type[Source]] = Source

    @abstractmethod
    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        """Write the kernel's body, and return the number of blocks to launch."""

    def most_registers(self, tile: Tile) -> int:
        """The register limit of a thread. With 0, ptxas chooses."""
        return 0

    def cluster_size(self, tile: Tile) -> int:
        """How many thread blocks share each tile. More than 1 needs sm_90 or later."""
        return 1

    def is_cooperative(self, tile: Tile) -> bool:
        """Whether blocks wait for each other. Then launch at most one for each SM."""
        return False

    def emit(self, choice: Tile) -> Emitted:
        source = self.source_type(self.target, wide_offsets=self.schedule.wide_offsets)
        fused = TritonFused(self.schedule, self.group, self.target, source)
        blocks, name = self.write(choice, fused), self.kind
        types, registers = source.parameter_types, self.most_registers(choice)
        kernel = Kernel(
            name,
            source.text(name),
            types,
            choice.warps,
            choice.stages,
            registers=registers,
            takes_first_block=self.target.is_amd,
            cluster=self.cluster_size(choice),
            cooperative=self.is_cooperative(choice),
        )
        return Emitted(
            kernel,
            blocks,
            source.pointers,
            source.sizes,
            fused.computed,
            int32_formulas=frozenset(source.int32_formulas),
        )

    def reads_that_fit(
        self, spare_bytes: int, each: int, columns: int, *, with_rows: bool = True
    ) -> list[Read]:
        """The epilogue's reads to prefetch, for a thread with `each` results in `columns`."""
        along_columns, prefetched = dims.indices(self.group.loops[-1]), []
        for read in dict.fromkeys(self.group.reads):
            varies_with = dims.indices(*read.position)
            if varies_with <= (dims.indices(*self.group.loops) if with_rows else along_columns):
                count = min(each, columns) if varies_with <= along_columns else each
                if (need := count * read.value.dtype.itemsize) <= spare_bytes:
                    spare_bytes -= need
                    prefetched.append(read)
        return prefetched

    def uses_tensor_cores(self, operands: DType) -> bool:
        """If not, a matmul is scalar arithmetic, on operands that are widened to 32 bits."""
        allowed = operands is not DType.FLOAT32 or self.schedule.use_tf32
        return allowed and self.target.has_tensor_cores(operands)

    @property
    def promotes_sums(self) -> bool:
        """Whether FP8 tensor cores sum only a run of K, so each result has two accumulators."""
        anchor = self.group.anchor
        return anchor.op == ir.Matmul(fast_accumulation=False) and anchor.inputs[0].dtype in FLOAT8

    def multiply_add(self, left: Term, right: Term, total: str, operands: DType) -> str:
        """The expression `left @ right + total`, of blocks."""
        if operands in FLOAT8:
            if not self.promotes_sums:
                return f"tl.dot({left}, {right}, {total})"
            # With this argument, Triton does not fold the addition back into the tensor cores.
            run = f"min({left}.shape[-1], {_LONGEST_FLOAT8_SUM})"
            return f"{total} + tl.dot({left}, {right}, max_num_imprecise_acc={run})"
        if operands is DType.FLOAT32 or self.uses_tensor_cores(operands):
            how = f"'{self.dot_precision}'" if operands.is_float else "out_dtype=tl.int32"
            return f"tl.dot({left}, {right}, {total}, {how})"
        widened = f"{left}.to(tl.float32), {right}.to(tl.float32)"
        if operands.is_float:
            return f"tl.dot({widened}, {total}, 'ieee')"
        # float32 holds a sum of up to 1024 products of bytes exactly.
        return f"{total} + tl.dot({widened}, None, 'ieee').to(tl.int32)"

    @property
    def dot_precision(self) -> str:
        return "tf32" if self.schedule.use_tf32 else "ieee"
