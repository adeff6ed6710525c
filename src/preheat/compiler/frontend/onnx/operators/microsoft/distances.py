"""CDist, which scikit-learn's converter emits for neighbours and Gaussian processes."""

from __future__ import annotations

from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import check_choice, check_exact_rank
from preheat.compiler.frontend.onnx.operators.reductions import total
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value


@lowers("com.microsoft.CDist", types="T T")
def distances(context: Context, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    """Pairwise distances, from differences. The matmul form cancels between near neighbours."""
    check_choice("metric", metric, "sqeuclidean", "euclidean")
    for operand in (a, b):
        check_exact_rank("an input", operand, 2)
    b = context.conform(b, (b.shape[0], a.shape[1]), "its second input")
    gaps = ir.insert_axes(a, [1]) - b
    squares = total(gaps * gaps, [2])
    return ir.apply(Op.SQRT, squares) if metric == "euclidean" else squares
