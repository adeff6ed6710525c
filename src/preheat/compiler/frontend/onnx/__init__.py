"""The ONNX front end: `read_model` checks a file once, and `lower` makes each variant's IR."""

from preheat.compiler.frontend.lowered import Lowered, NeedsExample
from preheat.compiler.frontend.onnx.lowering import NeedsHost, lower
from preheat.compiler.frontend.onnx.model import ParsedModel
from preheat.compiler.frontend.onnx.partition import cut
from preheat.compiler.frontend.onnx.reader import read_model

__all__ = [
    "Lowered",
    "NeedsExample",
    "NeedsHost",
    "ParsedModel",
    "cut",
    "lower",
    "read_model",
]
