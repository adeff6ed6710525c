"""Bounds the number of buffers that one kernel reads.

Each is a parameter, of which Pascal allows about 540, and the time to build a kernel grows faster
than their number.
"""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value

MOST_OPERANDS = 64
"""Buffers that a kernel reads, and error flags that it sets."""
_PARTS_IN_A_RUN = 32


def sets_an_error_flag(value: Value) -> bool:
    op = value.op
    return isinstance(op, ir.Gather) or (isinstance(op, ir.Elementwise) and op.check is not None)


def split_wide_concats(graph: Graph) -> Graph:
    """Join the parts of a very wide concat in runs, with a kernel for each, and then the runs."""
    if not any(map(_is_wide_concat, graph.values)):
        return graph
    new: dict[Value, Value] = {}
    for value in graph.values:
        joined = value.with_inputs([new[x] for x in value.inputs])
        while _is_wide_concat(joined):
            starts = range(0, len(joined.inputs), _PARTS_IN_A_RUN)
            joined = joined.with_inputs([_stored_run(joined, start) for start in starts])
        new[value] = joined
    return Graph(tuple(new[x] for x in graph.outputs))


def _is_wide_concat(value: Value) -> bool:
    return isinstance(value.op, ir.Concat) and len(value.inputs) > MOST_OPERANDS


def _stored_run(whole: Value, start: int) -> Value:
    assert isinstance(whole.op, ir.Concat)
    run = ir.concat(whole.inputs[start : start + _PARTS_IN_A_RUN], whole.op.axis)
    stored = ir.apply(Op.COPY, run)
    run.origins = stored.origins = whole.origins
    return stored
