"""Top-k with a max-heap in the output's buffer. Most keys cost one comparison with its root."""

from __future__ import annotations

from dataclasses import dataclass, replace

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.llvm.dsl import Val
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.pointer import Pointer
from preheat.compiler.codegen.llvm.template import LlvmTemplate, ParallelWork, Tile
from preheat.compiler.codegen.template import SizeClasses, implements
from preheat.plan import CpuTarget


@implements(ir.TopK, on=CpuTarget)
class TopK(LlvmTemplate[Tile]):
    @property
    def kind(self) -> str:
        return "selection"

    @property
    def problem(self) -> str:
        *rows, count = self.group.anchor.shape
        return f"{count} from {dims.product(rows)} rows of {self.group.anchor.inputs[0].shape[-1]}"

    def size_classes(self) -> SizeClasses[Tile]:
        return SizeClasses((Tile(1, 1),))

    def write(self, tile: Tile, fused: LlvmFused) -> ParallelWork:
        builder, fn, anchor, heap = fused.builder, fused.fn, self.group.anchor, _Heap(fused)
        (keys,), rows = anchor.inputs, dims.product(anchor.shape[:-1])
        count, first = builder.formula(anchor.shape[-1]), fn.constant(0)
        fused.computed.add(anchor)
        with builder.tasks(rows) as (row,):
            fused.bind(self.group.loops[:-1], row)
            with fn.loop(0, count) as step:
                place = count - 1 - step
                heap.sink(place, place, count)
            worst = fn.variable(heap.key(heap.slot(first).load()))
            with fn.loop(count, builder.formula(keys.shape[-1])) as candidate:  # noqa: SIM117
                with fn.when(heap.key(candidate) < worst.get()):
                    heap.sink(candidate, first, count)
                    worst.set(heap.key(heap.slot(first).load()))
            with fn.loop(1, count) as step:
                size = count - step
                last = heap.slot(size).load()
                heap.slot(size).store(heap.slot(first).load())
                heap.sink(last, first, size)
        return ParallelWork(rows, 2 * keys.size + 200 * anchor.size)


@dataclass(frozen=True)
class _Heap:
    """A binary max-heap of positions in one row, ordered by key and then by position."""

    fused: LlvmFused

    def key(self, position: Val) -> Val:
        fused, (keys,) = self.fused, self.fused.group.anchor.inputs
        along = fused.builder.index(position, keys.shape[-1])
        return fused.element(keys, (*fused.group.loops[:-1], along))

    def slot(self, place: Val) -> Pointer:
        fused, anchor = self.fused, self.fused.group.anchor
        along = fused.builder.index(place, anchor.shape[-1])
        offset = fused.schedule.layout.offset(anchor, (*fused.group.loops[:-1], along))
        return fused.builder.address(
            replace(fused.buffer(anchor), changes=True), fused.bound(offset)
        )

    def sink(self, entry: Val, start: Val, size: Val) -> None:
        """Sift `entry` down from `start`, in a heap of `size` entries."""
        fn = self.fused.fn
        self.slot(start).store(entry)
        hole = fn.variable(start)
        with fn.loop(0, _leading_zeros(start + 1) - _leading_zeros(size)):
            at = hole.get()
            with fn.when(at * 2 + 1 < size):
                left = at * 2 + 1
                right = (left + 1).at_most(size - 1)
                a, b = self.slot(left).load(), self.slot(right).load()
                takes_right = self._sorts_before(a, b)
                child, later = takes_right.select(right, left), takes_right.select(b, a)
                with fn.when(self._sorts_before(entry, later)):
                    self.slot(at).store(later)
                    self.slot(child).store(entry)
                    hole.set(child)

    def _sorts_before(self, a: Val, b: Val) -> Val:
        key_a, key_b = self.key(a), self.key(b)
        return (key_a < key_b) | key_a.equals(key_b) & (a < b)


def _leading_zeros(x: Val) -> Val:
    return x.fn.pure(x.type, f"call {x.type} @llvm.ctlz({x}, i1 false)", x)
