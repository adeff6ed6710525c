"""Type rules for the primitive that joins the graphs of several ranks."""

from __future__ import annotations

from collections.abc import Sequence

from preheat.compiler.ir.primitives import Collective
from preheat.compiler.ir.value import Value, apply
from preheat.compiler.ir.views import move_axis, reshape
from preheat.plan import COLLECTIVE_TYPES, CollectiveKind
from preheat.reference.elementwise import Op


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
