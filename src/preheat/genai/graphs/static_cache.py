"""Runs a decoder that concatenates to its KV cache at every step on a static cache instead.

It is shown the cache as a left-padded text, which every such decoder understands, and only the rows
that it adds are written back. Its attention covers the whole capacity.
"""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import DType

_SITE = "the cache"


def padded_past(cache: Value, ids: Value, last: Value) -> Value:
    rows = _cached_rows(cache, ids, last, cache.shape[2])
    rows = ir.broadcast(rows, cache.shape, [0, 2])
    places = [rows.at_least(0) if n == 2 else ir.positions(cache.shape, n) for n in range(4)]
    return ir.where(rows < 0, 0, ir.gather(cache, places, _SITE))


def padded_mask(cache: Value, ids: Value, last: Value, *, dtype: DType) -> Value:
    return (_cached_rows(cache, ids, last, cache.shape[2] + ids.shape[1]) >= 0).cast(dtype)


def updated_cache(cache: Value, ids: Value, last: Value, present: Value) -> Value:
    capacity = cache.shape[2]
    new = ir.narrow(present, 2, capacity, ids.shape[1])
    return ir.update_kv_cache(cache, new, _starts(ids, last), capacity, _SITE)


def _starts(ids: Value, last: Value) -> Value:
    return last - ir.sizes([ids.shape[1] - 1], [], DType.INT32)


def _cached_rows(cache: Value, ids: Value, last: Value, width: Dim) -> Value:
    """`[rows, width]`: the KV cache index of each left-padded position, negative for padding."""
    shape = (cache.shape[0], width)
    starts = ir.broadcast(_starts(ids, last).cast(DType.INT64), shape, [0])
    return starts + ir.iota(shape, ir.axes(shape)[1] - cache.shape[2])
