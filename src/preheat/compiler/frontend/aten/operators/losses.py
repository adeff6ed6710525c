"""The negative log-likelihood, which with a log-softmax before it is the cross-entropy.

Only the targets' entries are read, so a log-softmax that nothing else needs is never stored.
"""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.frontend.aten.operators.indexing import unwrapped
from preheat.compiler.frontend.aten.operators.operands import spread, total
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import DType
from preheat.plan import TensorType

_NONE, _MEAN = 0, 1
_SITE = "nll_loss"


@lowers("nll_loss_forward")
def loss(
    out: TensorType, x: Value, targets: Value, weights: Value | None, reduction: int, ignored: Dim
) -> tuple[Value, Value]:
    counts, classes, weight = _rows(x, targets, weights, ignored)
    picked = ir.gather(x, [ir.positions(classes.shape, 0), classes], _SITE).widened()
    each = ir.where(counts, -picked * weight, 0)
    if reduction == _NONE:
        return spread(each, out.shape, each.dtype), ir.constant(0, x.dtype)
    summed, mass = total(each, [0]), total(weight, [0])
    return summed / mass if reduction == _MEAN else summed, mass


@lowers("nll_loss_backward")
def loss_backward(
    grad: Value,
    x: Value,
    targets: Value,
    weights: Value | None,
    reduction: int,
    ignored: Dim,
    mass: Value,
) -> Value:
    counts, classes, weight = _rows(x, targets, weights, ignored)
    grad = grad.widened() / mass.widened() if reduction == _MEAN else grad.widened()
    each = ir.where(counts, -spread(grad, weight.shape, weight.dtype) * weight, 0)
    hits = ir.positions(x.shape, 1).equals(ir.unreduce(classes, x, [1]))
    return ir.where(hits, ir.unreduce(each, x, [1]), 0)


def _rows(
    x: Value, targets: Value, weights: Value | None, ignored: Dim
) -> tuple[Value, Value, Value]:
    """For each row: whether it counts, a class that may be read, and its weight."""
    require(x.rank == 2 and 0 not in x.shape)
    targets = spread(targets, x.shape[:1], DType.INT64)
    counts = ~targets.equals(spread(ignored, (), DType.INT64))
    classes = unwrapped(ir.where(counts, targets, 0))
    if weights is None:
        return counts, classes, counts.cast(x.dtype.arithmetic)
    return counts, classes, ir.where(counts, ir.take(weights, classes, 0, _SITE).widened(), 0)
