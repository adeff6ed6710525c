"""MatMul and Gemm."""

from __future__ import annotations

from preheat import errors
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import (
    check,
    check_rank,
)
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Value


@lowers("MatMul")
def matmul(context: Context, a: Value, b: Value) -> Value:
    check_rank(a, 1)
    check_rank(b, 1)
    if b.rank == 1:
        column = matmul(context, a, ir.insert_axes(b, [1]))
        return ir.reshape(column, column.shape[:-1])
    k = context.unify(a.shape[-1], b.shape[-2], "it multiplies rows of {} by columns of {}")
    batch = context.common_shape(a.shape[:-2], b.shape[:-2]) if b.rank > 2 else ()
    rows = a.shape[-2:-1] if batch else a.shape[:-1]
    return ir.matmul(
        context.broadcast_to(a, (*batch, *rows, k)),
        context.broadcast_to(b, (*batch, k, b.shape[-1])),
    )


def biased(context: Context, x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + context.broadcast_to(bias, x.shape)


@lowers("Gemm")
def gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803 - attributes keep their ONNX names
    transB: int = 0,  # noqa: N803
) -> Value:
    check(b.rank == 2, f"its second input has rank {b.rank}, not 2")
    if a.dtype.is_integer and not (alpha.is_integer() and beta.is_integer()):
        raise errors.NotImplemented("a fractional alpha or beta on integers")
    a = ir.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    b = ir.transpose(b, [1, 0]) if transB else b
    product = matmul(context, a, b) * alpha
    if c is None or beta == 0:
        return product
    return product + context.broadcast_to(c * beta, product.shape)
