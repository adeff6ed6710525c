"""A lowering for each operator, by family. Importing this registers them."""

from preheat.compiler.frontend.aten.operators import (
    activations,
    arithmetic,
    creation,
    indexing,
    losses,
    matmuls,
    normalization,
    reductions,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "creation",
    "indexing",
    "losses",
    "matmuls",
    "normalization",
    "reductions",
    "views",
]
