"""The lowerings, one module for each family. Importing a module registers its operators."""

from preheat.compiler.frontend.onnx.operators import (
    activations,
    arithmetic,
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
    recurrent,
    reductions,
    reshaping,
    resizing,
    slicing,
)
from preheat.compiler.frontend.onnx.registry import LOWERINGS, find_lowering

__all__ = [
    "LOWERINGS",
    "activations",
    "arithmetic",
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
    "recurrent",
    "reductions",
    "reshaping",
    "resizing",
    "slicing",
]
