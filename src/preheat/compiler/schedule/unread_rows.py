"""A model that reads one token of its last layer computes that layer for one token.

This is trimming, held to where it is sure to pay. It starts at products that lose most of their
rows, and cuts no more of what follows them than it must. So weights stay whole, rows keep their
lengths, and the other kernels stay as they were. It comes after products are merged and attention
is recognised, since a cut would hide both.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from functools import partial

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Value
from preheat.compiler.passes import regions
from preheat.compiler.passes.regions import WHOLE, Region
from preheat.compiler.passes.slice_pushdown import keep, regions_read
from preheat.compiler.schedule.estimate import typical

_PRODUCTS = (ir.Matmul, ir.QuantizedMatmul, ir.Attention)
_LEAST_SAVING = 4
"""With less, a product might fill as many tiles as before."""
_LEAST_WORK = 1 << 20
"""In multiplications. Fewer take no longer than the launch that a cut can, rarely, add."""


def skip_unread_rows(graph: Graph) -> Graph:
    read = regions_read(graph, partial(_whole_rows, uncut=()))
    if not any(_pays(value, region) for value, region in read.items()):
        return graph
    if uncut := _would_skip_checks(graph, read):
        read = regions_read(graph, partial(_whole_rows, uncut=uncut))
    kept: dict[Value, Region] = {}
    for value in graph.values:
        region = read[value]
        kept[value] = region if _pays(value, region) else _widest(value, region, kept)
    return keep(graph, kept, {})


def _whole_rows(value: Value, wanted: Region, uncut: Container[Value]) -> Region:
    if not wanted or value in uncut or isinstance(value.op, ir.KVCacheUpdate | ir.CachedAttention):
        return WHOLE
    region = regions.box(regions.computable(value, wanted))
    return _without(region, value.rank - 1) if isinstance(value.op, _PRODUCTS) else region


def _pays(value: Value, region: Region) -> bool:
    if not (region and isinstance(value.op, _PRODUCTS)):
        return False
    part = dims.product(regions.shape_of(region, value.shape))
    is_large = typical(value.size * value.inputs[0].shape[-1]) >= _LEAST_WORK
    return is_large and typical(part) * _LEAST_SAVING <= typical(value.size)


def _widest(value: Value, region: Region, kept: Mapping[Value, Region]) -> Region:
    """As much as the operands allow, so that the value can still join their kernel."""
    for axis in list(region):
        wider = _without(region, axis)
        pairs = zip(value.inputs, regions.read_by(value, wider), strict=True)
        if all(regions.union(kept[x], read, x.shape) == kept[x] for x, read in pairs):
            region = wider
    return region


def _would_skip_checks(graph: Graph, read: Mapping[Value, Region]) -> set[Value]:
    """An index that is out of range fails the call, even in a row that nothing reads.

    So a gather stays whole, with all that computes it on the way to a product's operand.
    """
    found: set[Value] = set()
    for value in graph.values:
        is_fused = not (
            found.isdisjoint(value.inputs) or isinstance(value.op, ir.Reduce | ir.Matmul)
        )
        if read[value] and (is_fused or isinstance(value.op, ir.Gather)):
            found.add(value)
    return found


def _without(region: Region, axis: int) -> Region:
    return {other: runs for other, runs in region.items() if other != axis}
