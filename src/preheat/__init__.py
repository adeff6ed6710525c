"""Runs ONNX models behind ONNX Runtime's Python API, by compiling them.

The names below, and the exceptions in `preheat.errors`, are public. All else is internal.
"""

from preheat import errors
from preheat.api.descriptions import ModelMetadata, NodeArg
from preheat.api.providers import get_available_providers
from preheat.api.run_options import RunOptions
from preheat.api.session import InferenceSession
from preheat.api.session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    SessionOptions,
)

__version__ = "0.1.0.dev0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "errors",
    "get_available_providers",
]
