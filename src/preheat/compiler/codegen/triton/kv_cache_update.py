"""Writes new tokens to a KV cache. The past is copied only if the result is in other memory."""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.codegen.template import SizeClasses, covering_width, implements
from preheat.compiler.codegen.triton.fused import TritonFused
from preheat.compiler.codegen.triton.source import Term
from preheat.compiler.codegen.triton.template import Tile, TritonTemplate
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim, Shape
from preheat.dtypes import DType
from preheat.plan import GpuTarget


@implements(ir.KVCacheUpdate, on=GpuTarget)
class KVCacheUpdate(TritonTemplate):
    """A tile's rows are tokens and its columns are channels."""

    @property
    def kind(self) -> str:
        return "kv_cache_update"

    @property
    def problem(self) -> str:
        return " x ".join(map(str, (len(self.group.siblings), *self.group.anchor.inputs[1].shape)))

    def size_classes(self) -> SizeClasses[Tile]:
        *_, tokens, head_size = self.group.anchor.inputs[1].shape
        rows = covering_width(tokens, 1, 16)
        return SizeClasses((Tile(rows, covering_width(head_size, 1, 512), warps=min(rows, 4)),))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor, caches = fused.source, self.group.anchor, self.group.siblings
        assert isinstance(anchor.op, ir.KVCacheUpdate)
        _, new, starts = anchor.inputs
        (batch, heads, tokens, head_size), length = new.shape, anchor.shape[2]
        tiles = dims.maximum(dims.ceildiv(tokens, tile.rows), 1)
        counts = batch, heads, tiles, dims.ceildiv(head_size, tile.columns)
        *head, share, panel = source.block(*counts)
        channel = source.tile_axis("channel", 1, tile.columns, panel, head_size).expr
        token = source.tile_axis("token", 0, tile.rows, share, tokens).expr
        given = fused.element(starts, (head[0],))
        rows = [fused.element(cache.inputs[1], (*head, token, channel)) for cache in caches]
        start, fits = fused.checked_index(given, length - tokens + 1, anchor.op.site)
        for cache, row in zip(caches, rows, strict=True):
            fused.put(cache, (*head, start + token, channel), row, (fits,))

        # A head's blocks share the copying of the past, and skip the rows that any of them adds.
        moved = " | ".join(has_moved(fused, cache) for cache in caches)
        with source.loop("copy", dims.ceildiv(length, 16 * tiles), needed=moved) as step:
            old = source.tile_axis("old", 0, 16, step * tiles + share, length).expr
            earlier, later = (fused.test(x) for x in (start - 1 - old, old - start - tokens))
            wanted = (
                fused.operation(Op.OR, DType.BOOL, earlier, later),
                fused.test(length - 1 - old),
            )
            for cache in caches:
                past, position = cache.inputs[0], (*head, old, channel)
                kept = fused.test(past.shape[2] - 1 - old)
                element = fused.element(past, position, (kept,))
                element = fused.operation(
                    Op.WHERE, cache.dtype, kept, element, fused.number(0, cache.dtype)
                )
                fused.put(cache, position, element, wanted)
        return dims.product(counts)


@implements(ir.PagedKVCacheUpdate, on=GpuTarget)
class PagedKVCacheUpdate(KVCacheUpdate):
    """A tile's rows are the tokens of the whole batch."""

    def size_classes(self) -> SizeClasses[Tile]:
        _, new, slots = self.group.anchor.inputs
        # In decoding only latency counts, and it is least with a row for each warp.
        rows = covering_width(slots.size, 1, 4 if self.schedule.is_decoding else 16)
        return SizeClasses((Tile(rows, covering_width(new.shape[3], 1, 512), warps=min(rows, 4)),))

    def write(self, tile: Tile, fused: TritonFused) -> Dim:
        source, anchor, caches = fused.source, self.group.anchor, self.group.siblings
        assert isinstance(anchor.op, ir.PagedKVCacheUpdate)
        slots, (pages, heads, page_size, head_size) = anchor.inputs[2], anchor.shape
        tiles, length = dims.maximum(dims.ceildiv(slots.size, tile.rows), 1), pages * page_size
        counts = heads, tiles, dims.ceildiv(head_size, tile.columns)
        head, share, panel = source.block(*counts)
        channel = source.tile_axis("channel", 1, tile.columns, panel, head_size).expr

        def position(slot: Dim) -> Shape:
            page, place = dims.unflatten(slot, (pages, page_size))
            return page, head, place, channel

        flat = source.tile_axis("token", 0, tile.rows, share, slots.size).expr
        row, token = dims.unflatten(flat, slots.shape)
        given, zero = fused.element(slots, (row, token)), fused.number(0, DType.INT32)
        rows = [fused.element(cache.inputs[1], (row, head, token, channel)) for cache in caches]
        is_kept = fused.operation(Op.LESS_EQUAL, DType.INT32, zero, given)
        clamped = fused.operation(Op.MAX, DType.INT32, given, zero)
        slot, fits = fused.checked_index(clamped, length, anchor.op.site)
        for cache, elements in zip(caches, rows, strict=True):
            fused.put(cache, position(slot), elements, (is_kept, fits))

        # A head's blocks share the copying of the past, and skip the slots that any of them fills.
        moved = " | ".join(has_moved(fused, cache) for cache in caches)
        with source.loop("copy", dims.ceildiv(length, 16 * tiles), needed=moved) as step:
            old = source.tile_axis("old", 0, 16, step * tiles + share, length)
            source.line(f"is_old = old < {source.formula(length)}")
            with source.loop("other", slots.size) as other:
                filled = fused.element(slots, dims.unflatten(other, slots.shape))
                source.line(f"is_old &= old != {filled}")
            is_old, at = (Term("is_old", frozenset([old])),), position(old.expr)
            for cache in caches:
                fused.put(cache, at, fused.element(cache.inputs[0], at, is_old), is_old)
        return dims.product(counts)


def has_moved(fused: TritonFused, cache: Value) -> str:
    """Whether the kernel that adds to `cache` also has to copy its past."""
    past, source = cache.inputs[0], fused.source
    if not isinstance(past.op, ir.Input):
        return "(block >= 0)"
    old, new = (source.pointer(x, x.dtype) for x in (past, cache))
    growth = source.formula(cache.shape[2] - past.shape[2])
    return f"({old}.to(tl.int64) != {new}.to(tl.int64)) | ({growth} > 0)"
