"""Constant folding of whole subgraphs: the tables that a model builds from no input at all.

Position embeddings, relative indices and shifted masks are the usual ones. Each grows from a small
seed, which is just what the simplifier declines to fold, as it sees only one operation at a time.
"""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value, oracle
from preheat.compiler.passes import simplify

_LARGEST_TABLE = 2**21
_MOST_WORK = 2**26
"""In elements, over all the values that are worked out."""
_CHEAP = (ir.Constant, ir.Iota, ir.Reindex, ir.Elementwise, ir.Concat)
_COSTLY = (ir.Gather, ir.Scatter, ir.Scan, ir.Reduce, ir.Matmul)
_SLOW = (Op.POW, Op.EXP, Op.LOG, Op.TANH, Op.SIN, Op.COS)


def precompute_tables(graph: Graph) -> Graph:
    """A formula that is cheap stays one: a causal mask costs less to compute than to load."""
    is_costly: dict[Value, bool] = {}
    work = 0
    for value in graph.values:
        if _can_precompute(value) and all(x in is_costly for x in value.inputs):
            work += dims.evaluate(value.size, {}) if value.inputs else 0
            if work > _MOST_WORK:
                break
            own = isinstance(value.op, _COSTLY) or value.applies(*_SLOW)
            is_costly[value] = own or any(is_costly[x] for x in value.inputs)

    needed = [x for value in graph.values if value not in is_costly for x in value.inputs]
    ends = (x for x in (*needed, *graph.outputs) if is_costly.get(x))
    tables = tuple(dict.fromkeys(x.inputs[0] if isinstance(x.op, ir.Reindex) else x for x in ends))
    arrays = oracle.run(Graph(tables), {}, {})
    return simplify.replace(graph, dict(zip(tables, map(ir.constant, arrays), strict=True)))


def _can_precompute(value: Value) -> bool:
    if not isinstance(value.op, _CHEAP + _COSTLY) or ir.symbols_of(value):
        return False
    are_codes = value.dtype.is_integer and value.dtype.bits <= 8  # Weights stay quantised.
    return not are_codes and dims.evaluate(value.size, {}) <= _LARGEST_TABLE
