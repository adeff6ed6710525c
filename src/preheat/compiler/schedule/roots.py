"""Finds the roots: values that are computed once. The rest are inlined wherever they are read."""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Graph, Op, Value
from preheat.compiler.ir.estimate import typical
from preheat.compiler.ir.heavy import tile_operands, tile_source
from preheat.compiler.schedule.operand_limit import MOST_OPERANDS, sets_an_error_flag

_DEEPEST_INLINING = 24
_TOLERATED_REPETITION = 1.5
_TYPICAL_ITERATIONS = 16


def is_stored_already(value: Value) -> bool:
    if isinstance(value.op, ir.Loop | ir.Carried | ir.Final | ir.Stacked):
        return True
    return isinstance(value.op, ir.Input | ir.Constant) and ir.uniform(value) is None


def find_roots(graph: Graph) -> set[Value]:
    roots = set(graph.outputs)
    for value in graph.values:
        combines = isinstance(value.op, ir.Reduce | ir.PartialReduce | ir.Heavy | ir.Result)
        if combines or value.applies(Op.COPY) or ir.joins_results(value):
            roots.add(value)
        sources = map(tile_source, tile_operands(value))
        roots.update(source for source in sources if not is_stored_already(source))
    roots |= _evaluated_repeatedly(graph, roots)

    depth: dict[Value, int] = {}
    for value in graph.values:
        depth[value] = 1 + max((depth[x] for x in value.inputs if x not in roots), default=0)
        if depth[value] > _DEEPEST_INLINING and not isinstance(value.op, ir.Reindex):
            roots.add(value)
    _bound_operands(graph, roots)
    return roots


def _bound_operands(graph: Graph, roots: set[Value]) -> None:
    """Add roots until no value needs too many operands, starting with its widest input."""
    needs: dict[Value, set[Value]] = {}

    def operands_of(value: Value) -> set[Value]:
        parts = ({x} if x in roots or is_stored_already(x) else needs[x] for x in value.inputs)
        return set([value] if sets_an_error_flag(value) else []).union(*parts)

    for value in graph.values:
        needs[value] = operands_of(value)
        if len(needs[value]) > MOST_OPERANDS and not is_stored_already(value):
            for x in sorted(value.inputs, key=lambda x: -len(needs[x])):
                if len(needs[value]) > MOST_OPERANDS and not is_stored_already(x):
                    roots.add(x)
                    needs[value] = operands_of(value)


def _evaluated_repeatedly(graph: Graph, roots: set[Value]) -> set[Value]:
    """The values that inlining would compute too often, and that are therefore stored."""
    reads_memory: set[Value] = set()
    for value in graph.values:
        if value in roots or is_stored_already(value) or not reads_memory.isdisjoint(value.inputs):
            reads_memory.add(value)
        if value.size == 1 and value.dtype.is_integer:
            # So a cache's length is never stored, nor is a hash of a seed and a position.
            reads_memory.discard(value)

    found: set[Value] = set()
    repeats: dict[Value, float] = {}
    enclosing = ir.enclosing_loops(graph)
    for value in reversed(graph.values):
        repeats[value] = sum(
            _reads_of_each_element(user, value)
            * (repeats[user] if _is_free(user) else min(repeats[user], 1))
            for user in graph.users[value]
        )
        if any(enclosing.get(user) is not enclosing.get(value) for user in graph.users[value]):
            repeats[value] *= _TYPICAL_ITERATIONS
        costly = value.inputs and value in reads_memory and not _is_free(value)
        if value in roots or is_stored_already(value):
            repeats[value] = 1
        elif costly and repeats[value] > _TOLERATED_REPETITION:
            found.add(value)
    return found


def _is_free(value: Value) -> bool:
    """Whether to recompute it always: a view, a widening, a vector's cast or a scaled constant."""
    if value.applies(Op.CAST):
        (source,) = value.inputs
        is_vector = value.size in (1, *value.shape) and is_stored_already(tile_source(source))
        return is_vector or value.dtype.itemsize > source.dtype.itemsize
    return isinstance(value.op, ir.Reindex) or _scales_a_constant(value)


def _scales_a_constant(value: Value) -> bool:
    if not value.applies(Op.MUL):
        return False
    one, many = sorted(map(tile_source, value.inputs), key=lambda x: x.size != 1)
    return one.size == 1 and many.size != 1 and isinstance(many.op, ir.Constant)


def _reads_of_each_element(user: Value, operand: Value) -> float:
    if not isinstance(user.op, ir.Reindex | ir.Gather):
        return 1
    # A few picks are computed apart. Slices count in full, so that their source has one kernel.
    share = typical(user.size) / typical(operand.size)
    return share if isinstance(user.op, ir.Gather) else max(1, share)


def reduced_count(value: Value) -> dims.Dim:
    assert isinstance(value.op, ir.Reduce)
    return dims.product(value.inputs[0].shape[axis] for axis in value.op.axes)


def is_row_reduction(value: Value) -> bool:
    """Whether lanes share the work of a reduction. A short one is unrolled in each lane."""
    if not isinstance(value.op, ir.Reduce):
        return False
    count = reduced_count(value)
    return not isinstance(count, int) or count > (49 if value.op.over_window else 4)
