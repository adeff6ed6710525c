"""The operators of `ai.onnx.ml` that are arithmetic on numbers."""

from preheat.compiler.frontend.onnx.operators.ml import features, linear, svm

__all__ = ["features", "linear", "svm"]
