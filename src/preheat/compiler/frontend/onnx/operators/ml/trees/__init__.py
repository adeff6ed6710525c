"""Tree ensembles, from the operators' attributes to the one primitive that walks them."""

from preheat.compiler.frontend.onnx.operators.ml.trees import lowerings

__all__ = ["lowerings"]
