"""Finds where to cut a backward graph, so that gradients take the memory of saved activations.

A segment holds all its inputs until it ends, and all its outputs from its start. As one segment, a
backward pass would need the activations and the gradients at once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from preheat import dims
from preheat.compiler.frontend.aten.graph import AtenGraph, Operation, references
from preheat.compiler.frontend.aten.registry import is_view
from preheat.dtypes import Array

LEAST_SAVING = 256 << 20
"""Fewer bytes are not worth another segment's time on the host."""
_TOLERATED_SHARE = 0.03
_MATMULS = {f"aten.{name}.default" for name in ("mm", "bmm", "addmm", "baddbmm")}


def segment_starts(graph: AtenGraph) -> set[Operation]:
    """Few cuts, with which the peak is near to what it would be with every possible one."""
    if not graph.saved:
        return set()
    places = [0, *_before_matmuls(graph.operations), len(graph.operations)]
    is_live, sizes, is_temporary = _liveness(graph, places)
    crossing = is_live @ (sizes * is_temporary)

    def peak(start: int, stop: int) -> int:
        return int(((is_live[start] | is_live[start:stop] | is_live[stop]) @ sizes).max())

    end = len(places) - 1
    least = max(peak(n, n + 1) for n in range(end))
    budget = least + max(LEAST_SAVING, least * _TOLERATED_SHARE)
    starts, start = set(), 0
    while peak(start, end) > budget:
        stop = start + 1
        while peak(start, stop + 1) <= budget:
            stop += 1
        # Where least crosses, as between two layers, no fusion is lost.
        start = min(range(stop, (start + stop) // 2, -1), key=crossing.__getitem__)
        starts.add(graph.operations[places[start]])
    return starts


def _before_matmuls(operations: Sequence[Operation]) -> list[int]:
    """Where each run of matmuls starts. Their operands are stored in any case."""
    computing = [(n, x.operator in _MATMULS) for n, x in enumerate(operations) if not is_view(x)]
    pairs = zip(computing[1:], computing, strict=False)
    return [n for (n, is_matmul), (_, follows_one) in pairs if is_matmul and not follows_one]


def _liveness(graph: AtenGraph, places: Sequence[int]) -> tuple[Array, Array, Array]:
    """Which buffers are live at each place, their bytes, and which the graph makes and drops."""
    base = {number: number for number in graph.saved}
    born = dict.fromkeys(graph.saved, -1)
    last_use: dict[int, int] = {}
    for now, operation in enumerate(graph.operations):
        read = [base[number] for number in operation.reads if number in base]
        if is_view(operation):
            base |= {result: source for result in operation.results for source in read}
        elif operation.reads:
            last_use |= dict.fromkeys(read, now)
            base |= {result: result for result in operation.results}
            born |= dict.fromkeys(operation.results, now)
    end = len(graph.operations)
    last_use |= {base[number]: end for number in references(graph.outputs) if number in base}
    kinds = {number: kind for number in last_use if (kind := graph.types[number])}
    first, last = (np.array([times[number] for number in kinds]) for times in (born, last_use))
    sizes = [dims.evaluate(kind.span, graph.hints) * kind.dtype.itemsize for kind in kinds.values()]
    at = np.array(places)[:, None]
    is_live = (first < at) & (at <= last)
    kept = is_live.any(0)
    return is_live[:, kept], np.array(sizes, float)[kept], ((first >= 0) & (last < end))[kept]
