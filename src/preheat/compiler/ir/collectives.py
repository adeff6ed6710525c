"""All-reduce and all-gather, which join the graphs of several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from preheat.compiler.ir.elementwise import Op
from preheat.compiler.ir.heavy import Heavy
from preheat.compiler.ir.value import Value, apply
from preheat.compiler.ir.views import move_axis, reshape
from preheat.dtypes import Array
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind


@dataclass(frozen=True)
class Collective(Heavy):
    """The sum of every rank's operand, or all of them along a new first axis.

    Each rank has a graph of its own, and their collectives pair off in order. To keep any schedule
    to one order, further operands are values that must be ready first.
    """

    kind: CollectiveKind

    is_extern = True

    def evaluate(self, operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
        raise AssertionError("One rank's graph does not determine a collective's result.")


def all_reduce(x: Value, after: Sequence[Value] = ()) -> Value:
    """The sum of every rank's `x`."""
    return Value(Collective(CollectiveKind.ALL_REDUCE), (_stored(x), *after), x.dtype, x.shape)


def all_gather(x: Value, axis: int, ranks: int, after: Sequence[Value] = ()) -> Value:
    """Every rank's `x`, joined along `axis`."""
    operands = _stored(x), *after
    stacked = Value(Collective(CollectiveKind.ALL_GATHER), operands, x.dtype, (ranks, *x.shape))
    joined = (*x.shape[:axis], ranks * x.shape[axis], *x.shape[axis + 1 :])
    return reshape(move_axis(stacked, 0, axis), joined)


def _stored(x: Value) -> Value:
    assert x.dtype in COLLECTIVE_TYPES
    return apply(Op.COPY, x)
