"""The lowerings, one module for each family. Importing a module registers its operators."""

from preheat.compiler.frontend.onnx.operators import (
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    creation,
    einsum,
    gathering,
    logic,
    normalization,
    padding,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    reshaping,
    resizing,
    rotary,
    slicing,
)
from preheat.compiler.frontend.onnx.operators.bodies import lowering_by_body
from preheat.compiler.frontend.onnx.registry import LOWERINGS, Lowering, registered

__all__ = [
    "LOWERINGS",
    "activations",
    "arithmetic",
    "attention",
    "control",
    "convolution",
    "creation",
    "einsum",
    "find_lowering",
    "gathering",
    "logic",
    "normalization",
    "padding",
    "pooling",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "reshaping",
    "resizing",
    "rotary",
    "slicing",
]


def find_lowering(operator: str, opset: int) -> Lowering | None:
    return registered(operator, opset) or lowering_by_body(operator, opset)
