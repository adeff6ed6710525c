"""The operators of `ai.onnx.ml` that are arithmetic on numbers."""

from preheat.compiler.frontend.onnx.operators.ml import features, linear, svm, trees

__all__ = ["features", "linear", "svm", "trees"]
