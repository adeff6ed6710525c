"""Reading past the ends of a padded row, where a processor has no quick way to mask a load.

What lies there is nearly always the next row, so it can be loaded and then thrown away. Only the
first and last rows of a whole buffer need masks.
"""

from __future__ import annotations

from collections.abc import Iterator

from preheat import dims
from preheat.compiler.codegen.llvm.fused import LlvmFused
from preheat.compiler.codegen.llvm.template import leaves_its_axis
from preheat.compiler.schedule.group import Read
from preheat.dims import Dim, Shape


def with_and_without_room(fused: LlvmFused, columns: Shape) -> Iterator[None]:
    """Run the caller's code for the row that is bound: twice, if its loads may overrun."""
    reads = fused.group.reads
    padded = dict.fromkeys(read.value for read in reads if leaves_its_axis(read, columns))
    margins = [_margins(fused, read, columns) for read in reads if read.value in padded]
    if fused.has_masks or not margins or not all(margins):
        yield
        return
    has_room = fused.all_of(fused.test(margin) for pair in margins for margin in pair)
    with fused.overrunning(padded, has_room):
        yield
    with fused.fn.when(~has_room):
        yield


def _margins(fused: LlvmFused, read: Read, columns: Shape) -> Shape:
    """How much of the buffer lies before and after all that a row loads, if ever any does."""
    layout, along = fused.schedule.layout, dims.indices(*columns)
    first = layout.offset(*read) - layout.offset(read.value, (0,) * read.value.rank)
    span: Dim = 0
    taps = dims.indices(first) - dims.indices(*fused.group.loops)
    for index in (*along, *taps):
        slope, first = dims.split_linear(first, index)
        is_linear = not dims.indices(slope) and index not in dims.indices(first)
        if not is_linear or not dims.is_nonnegative(slope):
            return ()
        span += slope * (index.extent - 1 + fused.frame.lanes * (index in along))
    margins = first, read.value.size - 1 - first - span
    return () if any(dims.is_nonnegative(-1 - margin) for margin in margins) else margins
