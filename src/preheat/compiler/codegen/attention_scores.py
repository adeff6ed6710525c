"""Attention's score functions, in the terms of either back end."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.codegen.fused import Fused
from preheat.compiler.codegen.terms import T
from preheat.compiler.ir import Op
from preheat.dims import Shape
from preheat.dtypes import DType


def adjust_scores(fused: Fused[T], scores: T, position: Shape) -> T:
    """Apply the steps of the attention that anchors the group."""
    anchor = fused.group.anchor
    assert isinstance(anchor.op, ir.Attention)
    extras = (fused.element(extra, position) for extra in anchor.inputs[3:])
    for step in anchor.op.steps:
        operands = [scores if i == step.position else next(extras) for i in range(step.arity)]
        if step.op is Op.DIV and step.position == 0:
            # The softmax hides the last bit of a quotient, and a product is much cheaper.
            inverse = fused.operation(Op.RECIPROCAL, DType.FLOAT32, operands[1])
            scores = fused.operation(Op.MUL, DType.FLOAT32, scores, inverse)
        else:
            scores = fused.operation(step.op, DType.FLOAT32, *operands)
    return scores


def cached_scores(fused: Fused[T], products: T, position: Shape) -> T:
    """Scale, cap and bias the products of the cached attention that anchors the group."""
    op, bias, real = fused.group.anchor.op, fused.group.anchor.inputs[4], DType.FLOAT32
    assert isinstance(op, ir.CachedAttention)
    scores = fused.operation(Op.MUL, real, products, fused.number(op.scale / (op.cap or 1), real))
    if op.cap:
        squashed = fused.operation(Op.TANH, real, scores)
        scores = fused.operation(Op.MUL, real, squashed, fused.number(op.cap, real))
    if ir.uniform(bias) != 0:
        scores = fused.operation(Op.ADD, real, scores, fused.element(bias, position))
    return scores
