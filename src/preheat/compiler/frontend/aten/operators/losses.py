"""The negative log-likelihood loss. After a log-softmax, it is the cross-entropy.

Only the targets' entries are read, so a log-softmax that nothing else needs is never stored.
"""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.frontend.aten.graph import TensorType
from preheat.compiler.frontend.aten.operators.indexing import without_wraparound
from preheat.compiler.frontend.aten.operators.operands import broadcast_to, sum_over
from preheat.compiler.frontend.aten.registry import lowers, require
from preheat.compiler.ir import Value
from preheat.dims import Dim
from preheat.dtypes import DType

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
        return broadcast_to(each, out.shape, each.dtype), ir.constant(0, x.dtype)
    summed, total_weight = sum_over(each, [0]), sum_over(weight, [0])
    return summed / total_weight if reduction == _MEAN else summed, total_weight


@lowers("nll_loss_backward")
def loss_backward(
    grad: Value,
    x: Value,
    targets: Value,
    weights: Value | None,
    reduction: int,
    ignored: Dim,
    total_weight: Value,
) -> Value:
    counts, classes, weight = _rows(x, targets, weights, ignored)
    grad = grad.widened() / total_weight.widened() if reduction == _MEAN else grad.widened()
    each = ir.where(counts, -broadcast_to(grad, weight.shape, weight.dtype) * weight, 0)
    hits = ir.positions(x.shape, 1).equals(ir.unreduce(classes, x, [1]))
    return ir.where(hits, ir.unreduce(each, x, [1]), 0)


def _rows(
    x: Value, targets: Value, weights: Value | None, ignored: Dim
) -> tuple[Value, Value, Value]:
    """For each row of `x[N, C]`: whether it is not ignored, a class in range, and its weight."""
    require(x.rank == 2 and 0 not in x.shape)
    targets = broadcast_to(targets, x.shape[:1], DType.INT64)
    counts = ~targets.equals(broadcast_to(ignored, (), DType.INT64))
    classes = without_wraparound(ir.where(counts, targets, 0))
    if weights is None:
        return counts, classes, counts.cast(x.dtype.arithmetic)
    return counts, classes, ir.where(counts, ir.take(weights, classes, 0, _SITE).widened(), 0)
