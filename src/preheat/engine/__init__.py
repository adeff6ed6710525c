"""Joins the compiler to the runtime: a model's variants, and which of them serves a call.

The compiler is imported only inside the functions that compile, so `import preheat` stays quick.
"""

from preheat.engine.backends import Backend, CpuBackend, GpuBackend
from preheat.engine.compilable import Compilable, IrFunction
from preheat.engine.engine import Engine
from preheat.engine.onnx_file import OnnxFile
from preheat.engine.onnx_model import OnnxModel

__all__ = [
    "Backend",
    "Compilable",
    "CpuBackend",
    "Engine",
    "GpuBackend",
    "IrFunction",
    "OnnxFile",
    "OnnxModel",
]
